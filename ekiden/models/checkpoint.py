"""The tensors in a folder of safetensors."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and FP8)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ekiden.core.errors import EkidenError
from ekiden.models.source import listed_shards

FLOAT_TYPES = ("F32", "F16", "BF16")
FP8_TYPE = "F8_E4M3"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", FP8_TYPE: "float8_e4m3fn"}
_LENGTH_BYTES = 8  # a file starts with the length of its header


class _Entry(NamedTuple):
    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int


class Checkpoint:
    """Each header is read once. safetensors would parse it for every tensor, and there can be 200,000."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = {name: entry for path in _weight_files(folder) for name, entry in _entries(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def modules_with(self, tensor: str) -> frozenset[str]:
        return frozenset(name.rpartition(".")[0] for name in self._entries if name.endswith(f".{tensor}"))

    @property
    def is_bfloat16(self) -> bool:
        return all(entry.kind == "BF16" for entry in self._entries.values() if len(entry.shape) > 1)

    @property
    def fp8_names(self) -> frozenset[str]:
        return frozenset(name for name, entry in self._entries.items() if entry.kind == FP8_TYPE)

    def require(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...]) -> None:
        if (entry := self._entries.get(name)) is None:
            raise EkidenError(f"The checkpoint in {self._folder} lacks the tensor {name}.")
        if entry.kind not in kinds:
            raise EkidenError(
                f"The tensor {name} in {entry.path} is {entry.kind}. Here Ekiden reads {', '.join(kinds)}."
            )
        if entry.shape != shape:
            raise EkidenError(
                f"The tensor {name} in {entry.path} has the shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}."
            )

    def view(self, name: str) -> NDArray[Any]:
        """Mapped only for as long as the array lives, so none of it stays in the resident set."""
        path, kind, shape, offset = self._entries[name]
        try:
            return np.asarray(np.memmap(str(path), _DTYPES[kind], "r", offset, shape))
        except (OSError, ValueError) as error:
            raise EkidenError(f"Cannot read {path}: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    if (shards := listed_shards(folder)) is not None:
        return [folder / name for name in shards]
    single = folder / "model.safetensors"
    return [single] if single.is_file() else sorted(folder.glob("*.safetensors"))


def _entries(path: Path) -> list[tuple[str, _Entry]]:
    try:
        # Opening checks the header against the file, but the library tells no offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise EkidenError(f"Cannot read {path}: {error}") from error
    header.pop("__metadata__", None)
    return [
        (name, _Entry(path, fields["dtype"], tuple(fields["shape"]), start + fields["data_offsets"][0]))
        for name, fields in header.items()
    ]
