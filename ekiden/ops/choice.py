"""The form of each hot op, chosen once: a kernel where the chip has one, and plain XLA elsewhere."""

from dataclasses import dataclass
from typing import Any

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import Kernels
from ekiden.ops.attention import Attention
from ekiden.ops.delta_rule import DeltaRule
from ekiden.ops.experts import Experts, ExpertSizes
from ekiden.ops.xla_attention import XlaAttention
from ekiden.ops.xla_delta_rule import XlaDeltaRule
from ekiden.ops.xla_experts import XlaExperts


@dataclass(frozen=True, slots=True)
class OpSizes:
    """What one device computes."""

    layout: CacheLayout  # with its own KV heads, and its own heads of the state
    heads: int  # of queries
    dtype: str  # of activations
    experts: ExpertSizes | None = None


@dataclass(frozen=True, slots=True)
class Ops:
    sizes: OpSizes
    attention: Attention[Any]
    delta_rule: DeltaRule | None
    experts: Experts | None


def xla_ops(sizes: OpSizes) -> Ops:
    state, experts = sizes.layout.state, sizes.experts
    return Ops(
        sizes,
        XlaAttention(sizes.layout),
        XlaDeltaRule(state) if state else None,
        XlaExperts(experts) if experts else None,
    )


def choose_ops(device_kind: str, kernels: Kernels, sizes: OpSizes) -> Ops:
    """`device_kind` is JAX's name for the chip."""
    if kernels == "xla" or not device_kind.startswith("TPU"):
        return xla_ops(sizes)
    try:
        from ekiden.ops.tpu_attention import TpuAttention
    except ImportError as error:
        raise EkidenError(
            f"The TPU kernels could not be imported ({error}). "
            "Install `ekiden[tpu]` on Python 3.12 or later, or set `kernels: xla`."
        ) from error
    plain = xla_ops(sizes)
    return Ops(sizes, TpuAttention(sizes.layout), plain.delta_rule, plain.experts)
