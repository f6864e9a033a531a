"""What one device computes, which decides the forms of its ops. Needs no weights."""

import math
from dataclasses import replace

from ekiden.config.sizes import FP8
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import Quantization
from ekiden.models.split import Split
from ekiden.models.weight import EIGHT_BIT_DTYPES
from ekiden.ops.choice import OpSizes
from ekiden.ops.experts import ExpertSizes


def op_sizes(
    split: Split, layout: CacheLayout, dtype: str, quantization: Quantization, expert_dtype: str | None = None
) -> OpSizes:
    """`layout` is the whole model's, and `dtype` the activations'."""
    spec, state, sizes = split.spec, layout.state, None
    if state:
        state = replace(
            state, key_heads=state.key_heads // split.tensor, value_heads=state.value_heads // split.tensor
        )
    if spec.experts:
        width = len(split.share("expert_ffn"))
        sizes = ExpertSizes(
            total=spec.experts.total,
            local=len(split.share("experts")),
            per_token=spec.experts.per_token,
            hidden=spec.hidden,
            width=width,
            dtype=FP8 if spec.scale_block else EIGHT_BIT_DTYPES.get(quantization, expert_dtype or dtype),
            block_rows=math.gcd(spec.scale_block[1], spec.hidden, width) if spec.scale_block else None,
        )
    local = replace(layout, kv_heads=split.local_kv_heads, state=state)
    return OpSizes(local, spec.heads // split.tensor, dtype, sizes)
