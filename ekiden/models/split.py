"""The logical axes of a model's tensors, and how tensor parallelism divides them. Imports no JAX."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from ekiden.core.errors import EkidenError
from ekiden.models.spec import ModelSpec

Axis: TypeAlias = Literal["hidden", "head_dim", "heads", "kv_heads", "ffn", "vocab"]
DIVIDED_AXES: frozenset[Axis] = frozenset({"heads", "kv_heads", "ffn", "vocab"})


@dataclass(frozen=True, slots=True)
class Split:
    """A model divided among devices. With more devices than KV heads, neighbours share a head."""

    spec: ModelSpec
    devices: int

    def __post_init__(self) -> None:
        if obstacle := _obstacle(self.spec, self.devices):
            sizes = [size for size in range(1, self.spec.heads + 1) if not _obstacle(self.spec, size)]
            raise EkidenError(
                f"tensor_parallel: {self.devices} is impossible for this model, because {obstacle}. "
                f"It can be {', '.join(map(str, sizes))}."
            )

    @property
    def local_kv_heads(self) -> int:
        return max(1, self.spec.kv_heads // self.devices)

    @property
    def kv_copies(self) -> int:
        """How many devices hold each KV head."""
        return max(1, self.devices // self.spec.kv_heads)

    def size(self, axis: Axis) -> int:
        """The axis's length in the checkpoint."""
        spec = self.spec
        return {
            "hidden": spec.hidden,
            "head_dim": spec.head_dim,
            "heads": spec.heads * spec.head_dim,
            "kv_heads": spec.kv_heads * spec.head_dim,
            "ffn": spec.ffn,
            "vocab": spec.vocab_size,
        }[axis]

    def share(self, axis: Axis, device: int = 0) -> range:
        """The part of the axis that a device holds. The vocabulary's last may run past the end."""
        if axis not in DIVIDED_AXES:
            return range(self.size(axis))
        copies = self.kv_copies if axis == "kv_heads" else 1
        length = -(-self.size(axis) * copies // self.devices)
        start = device // copies * length
        return range(start, start + length)


def _obstacle(spec: ModelSpec, devices: int) -> str | None:
    if spec.heads % devices:
        return f"its {spec.heads} attention heads do not divide by {devices}"
    if spec.kv_heads % devices and devices % spec.kv_heads:
        return f"its {spec.kv_heads} key-value heads neither divide by {devices} nor divide it"
    if spec.ffn % devices:
        return f"its feed-forward width of {spec.ffn} does not divide by {devices}"
    return None
