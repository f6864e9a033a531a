"""The logical axes of a model's tensors, and how a worker's devices divide them. Imports no JAX."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ekiden.core.errors import EkidenError
from ekiden.models.spec import Experts, ModelSpec, Recurrence

Axis: TypeAlias = Literal[
    # Whole on every device.
    "one", "hidden", "hidden_pair", "head_dim", "state_dim", "window", "choices",
    # Divided within a rank. Every rank has a copy.
    "queries", "heads", "kv_heads", "state_keys", "state_values", "state_heads", "ffn", "shared_ffn",
    # Divided among all devices.
    "vocab", "experts", "expert_ffn",
]  # fmt: skip
WHOLE_AXES: frozenset[Axis] = frozenset(
    {"one", "hidden", "hidden_pair", "head_dim", "state_dim", "window", "choices"}
)

_NO_RECURRENCE = Recurrence((), 0, 0, 0, 0, 0)
_NO_EXPERTS = Experts((), 0, 0, 0, 0, normalised=False)


@dataclass(frozen=True, slots=True)
class Split:
    """A model divided among `ranks` runs of `tensor` devices.

    Each rank attends for its own sequences. With more devices than KV heads, neighbours in a rank
    share a head. The experts serve all ranks: they form groups, whose devices divide each one's width.
    """

    spec: ModelSpec
    tensor: int = 1
    ranks: int = 1
    expert_parallel: int | None = None

    def __post_init__(self) -> None:
        for obstacle in _tensor_obstacles(self.spec, self.tensor):
            sizes = range(1, self.spec.heads + 1)
            possible = [size for size in sizes if not any(_tensor_obstacles(self.spec, size))]
            raise _impossible("tensor_parallel", self.tensor, obstacle, possible)
        for obstacle in self._expert_obstacles(self.expert_groups):
            sizes = range(1, self.devices + 1)
            possible = [size for size in sizes if not any(self._expert_obstacles(size))]
            raise _impossible("expert_parallel", self.expert_groups, obstacle, possible)

    @property
    def devices(self) -> int:
        return self.tensor * self.ranks

    @property
    def expert_groups(self) -> int:
        experts = self.spec.experts
        return self.expert_parallel or math.gcd(self.devices, experts.total if experts else 1)

    @property
    def local_kv_heads(self) -> int:
        return max(1, self.spec.kv_heads // self.tensor)

    @property
    def kv_copies(self) -> int:
        """How many devices of a rank hold each KV head."""
        return max(1, self.tensor // self.spec.kv_heads)

    def size(self, axis: Axis) -> int:
        """The axis's length in the checkpoint."""
        spec = self.spec
        state, experts = spec.recurrence or _NO_RECURRENCE, spec.experts or _NO_EXPERTS
        return {
            "one": 1,
            "hidden": spec.hidden,
            "hidden_pair": 2 * spec.hidden,
            "head_dim": spec.head_dim,
            "state_dim": state.value_dim,
            "window": state.window,
            "choices": experts.total,
            "queries": spec.heads * spec.head_dim * (1 + spec.gated_attention),
            "heads": spec.heads * spec.head_dim,
            "kv_heads": spec.kv_heads * spec.head_dim,
            "state_keys": state.key_heads * state.key_dim,
            "state_values": state.value_heads * state.value_dim,
            "state_heads": state.value_heads,
            "ffn": spec.ffn,
            "shared_ffn": experts.shared_width,
            "vocab": spec.vocab_size,
            "experts": experts.total,
            "expert_ffn": experts.width,
        }[axis]

    def share(self, axis: Axis, device: int = 0) -> range:
        """The part of the axis that a device holds. The vocabulary's last may run past the end."""
        rank, place = divmod(device, self.tensor)
        group_devices = self.devices // self.expert_groups
        match axis:
            case "kv_heads":
                part, parts = place // self.kv_copies, self.tensor // self.kv_copies
            case "vocab":
                part, parts = place * self.ranks + rank, self.devices
            case "experts":
                part, parts = device // group_devices, self.expert_groups
            case "expert_ffn":
                part, parts = device % group_devices, group_devices
            case _:
                part, parts = (0, 1) if axis in WHOLE_AXES else (place, self.tensor)
        length = -(-self.size(axis) // parts)
        return range(part * length, (part + 1) * length)

    def _expert_obstacles(self, groups: int) -> Iterator[str]:
        if (experts := self.spec.experts) is None:
            if groups > 1:
                yield "it has no experts"
        elif experts.total % groups or self.devices % groups:
            yield f"its {experts.total} experts and the {self.devices} devices must both divide by {groups}"
        elif experts.width % (self.devices // groups):
            yield f"its experts' width of {experts.width} does not divide by {self.devices // groups}"


def _tensor_obstacles(spec: ModelSpec, devices: int) -> Iterator[str]:
    if spec.heads % devices:
        yield f"its {spec.heads} attention heads do not divide by {devices}"
    if spec.kv_heads % devices and devices % spec.kv_heads:
        yield f"its {spec.kv_heads} key-value heads neither divide by {devices} nor divide it"
    if spec.recurrence and spec.recurrence.key_heads % devices:
        yield f"its {spec.recurrence.key_heads} linear-attention key heads do not divide by {devices}"
    for width in (spec.ffn, spec.experts.shared_width if spec.experts else 0):
        if width % devices:
            yield f"its feed-forward width of {width} does not divide by {devices}"


def _impossible(key: str, value: int, obstacle: str, possible: list[int]) -> EkidenError:
    advice = f"It can be {', '.join(map(str, possible))}" if possible else "Use another number of devices"
    return EkidenError(f"{key}: {value} is impossible for this model, because {obstacle}. {advice}.")
