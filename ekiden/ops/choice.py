"""The form of each hot op, chosen once: a kernel where the chip has one, and plain XLA elsewhere."""

import re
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

_LANES = 128  # the delta rule's kernel takes heads in whole lanes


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

    @property
    def plain(self) -> bool:
        """Whether the model has only attention and dense products."""
        return not (self.experts or self.delta_rule)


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
        from ekiden.ops.tpu_delta_rule import TpuDeltaRule
        from ekiden.ops.tpu_experts import TpuExperts
    except ImportError as error:
        raise EkidenError(
            f"The TPU kernels could not be imported ({error}). "
            "Install `ekiden[tpu]` on Python 3.12 or later, or set `kernels: xla`."
        ) from error
    plain, state = xla_ops(sizes), sizes.layout.state
    delta_rule = plain.delta_rule
    if state and state.key_dim % _LANES == state.value_dim % _LANES == 0 and _generation(device_kind) >= 6:
        delta_rule = TpuDeltaRule(state)
    experts = TpuExperts(sizes.experts) if sizes.experts else None
    return Ops(sizes, TpuAttention(sizes.layout), delta_rule, experts)


def _generation(device_kind: str) -> int:
    """JAX's names run "TPU v5 lite", "TPU v6 lite", "TPU7x"."""
    return int(re.findall(r"\d+", device_kind)[0])
