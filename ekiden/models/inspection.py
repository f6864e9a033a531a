"""What is learnt from a checkpoint before it is loaded: how it is stored, that it is whole, and a digest."""

import hashlib
import math
from dataclasses import replace

import jax
import numpy as np

from ekiden.core.errors import EkidenError
from ekiden.core.settings import Quantization
from ekiden.models.checkpoint import FLOAT_TYPES, FP8_TYPE, Checkpoint
from ekiden.models.spec import ModelSpec
from ekiden.models.split import Split
from ekiden.models.weight import SCALES_SUFFIX
from ekiden.models.weights import Storage, describe

_NESTED_PREFIX = "model.language_model"  # beside a vision tower
_DIGEST_WHOLE_ELEMENTS = 1 << 16
_DIGEST_ROWS = 16


def find_storage(checkpoint: Checkpoint, spec: ModelSpec, quantization: Quantization) -> Storage:
    if spec.quantized and quantization == "int8":
        raise EkidenError(
            "quantization is int8, but the checkpoint is FP8 already. Set `quantization: auto`."
        )
    prefix = _NESTED_PREFIX if f"{_NESTED_PREFIX}.embed_tokens.weight" in checkpoint else "model"
    return Storage(prefix, checkpoint.modules_with("gate_up_proj"), checkpoint.fp8_names, quantization)


def check_and_digest(checkpoint: Checkpoint, spec: ModelSpec, storage: Storage, dtype: str) -> str:
    """Refuse a checkpoint that does not match its config; else name the arithmetic that it gives."""
    quantization = "auto" if spec.quantized else storage.quantization
    digest = hashlib.sha256(f"{replace(spec, stop_tokens=frozenset())} {dtype} {quantization}".encode())
    split = Split(spec)
    for weight in jax.tree.leaves(describe(spec, replace(storage, narrow="none"))):
        for tensor in weight.tensors:
            names, shape = tensor.names(split), tensor.shape(split)
            groups = [(names, shape, (FP8_TYPE,) if weight.scale_block else FLOAT_TYPES)]
            if weight.scale_block:
                blocks = (-(-size // side) for size, side in zip(shape[-2:], weight.scale_block, strict=True))
                groups.append(([name + SCALES_SUFFIX for name in names], (*shape[:-2], *blocks), FLOAT_TYPES))
            for names, shape, kinds in groups:
                for name in names:
                    checkpoint.require(name, shape, kinds)
                digest.update(_sample(checkpoint, names, shape))
    return digest.hexdigest()


def _sample(checkpoint: Checkpoint, names: list[str], shape: tuple[int, ...]) -> bytes:
    """A few rows of what is large, since a worker should read no more of it than its own shards."""
    rows = math.prod(shape[:-1])
    if len(names) * math.prod(shape) <= _DIGEST_WHOLE_ELEMENTS:
        samples = [checkpoint.view(name) for name in names]
    else:
        places = np.linspace(0, len(names) * rows - 1, _DIGEST_ROWS, dtype=int)
        samples = [
            checkpoint.view(names[index]).reshape(rows, -1)[places[places // rows == index] % rows]
            for index in np.unique(places // rows)
        ]
    return np.concatenate(samples).astype(np.float32).tobytes()
