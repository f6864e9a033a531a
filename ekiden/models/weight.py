"""One array on the devices: where it comes from in a checkpoint, its type, and each device's share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from ekiden.config.sizes import FP8
from ekiden.core.settings import Quantization
from ekiden.models.sharding import ALL_AXES, MESH_AXIS, RANK_AXIS
from ekiden.models.split import WHOLE_AXES, Axis, Split
from ekiden.ops.matmul import Scaled, ScaledRows

EIGHT_BIT_DTYPES: Mapping[Quantization, str] = {"fp8": FP8, "int8": "int8"}
SCALES_SUFFIX = "_scale_inv"  # despite the name, they multiply


class Tensor(NamedTuple):
    """An entry of the checkpoint, or one for each expert if its name has `{}` for the expert's number."""

    name: str
    rows: tuple[Axis, ...]  # end to end, and each divided by itself
    columns: Axis | None = None
    stacked: bool = False  # it has a leading axis of experts

    @property
    def of_experts(self) -> bool:
        return self.stacked or "{}" in self.name

    def names(self, split: Split) -> list[str]:
        return [
            self.name.format(expert) for expert in range(split.size("experts") if "{}" in self.name else 1)
        ]

    def shape(self, split: Split) -> tuple[int, ...]:
        experts = [split.size("experts")] if self.stacked else []
        columns = [split.size(self.columns)] if self.columns else []
        inputs = [1] if self.columns == "window" else []  # of each channel of a convolution
        return (*experts, sum(map(split.size, self.rows)), *inputs, *columns)


@dataclass(frozen=True, slots=True)
class Weight:
    """Each device holds its shares of `tensors`, joined along their rows. In 8 bits it has scales too."""

    tensors: tuple[Tensor, ...]
    transposed: bool = False
    dtype: str | None = None  # if not the engine's
    offset: float = 0  # added to every element
    scale_block: tuple[int, ...] = ()  # as in `ModelSpec`, if the checkpoint has it in 8 bits already

    @property
    def is_scaled(self) -> bool:
        return self.dtype in EIGHT_BIT_DTYPES.values()

    @property
    def partition(self) -> PartitionSpec:
        """The devices' shares of experts are simply stacked, whichever way they are divided."""
        first = self.tensors[0]
        if first.of_experts:
            return PartitionSpec(ALL_AXES, None, None)
        names = [
            None if axis in WHOLE_AXES else (MESH_AXIS, RANK_AXIS) if axis == "vocab" else MESH_AXIS
            for axis in filter(None, (first.rows[0], first.columns))
        ]
        return PartitionSpec(*(names[::-1] if self.transposed else names))

    def shares(self, split: Split, device: int) -> tuple[range, ...]:
        """Devices for which these are equal hold the same numbers."""
        first = self.tensors[0]
        axes: list[Axis | None] = [axis for tensor in self.tensors for axis in tensor.rows]
        axes += [first.columns, "experts" if first.of_experts else None]
        return tuple(split.share(axis, device) for axis in axes if axis)

    def local(self, split: Split, dtype: str) -> Any:
        """The shape, or the shapes of values and scales, that one device holds. `dtype` is the engine's."""
        first = self.tensors[0]
        rows = sum(len(split.share(axis)) for tensor in self.tensors for axis in tensor.rows)
        columns = [len(split.share(first.columns))] if first.columns else []
        experts = [len(split.share("experts"))] if first.of_experts else []
        matrix = (*columns, rows) if self.transposed else (rows, *columns)
        values = jax.ShapeDtypeStruct((*experts, *matrix), self.dtype or dtype)
        if not self.is_scaled:
            return values
        # Where a device's share cuts the checkpoint's blocks, it has smaller ones that repeat the scales.
        blocks = columns[0] // math.gcd(columns[0], self.scale_block[1]) if self.scale_block else 1
        if self.transposed:
            return Scaled(values, jax.ShapeDtypeStruct((*experts, blocks, rows), "float32"))
        return ScaledRows(values, jax.ShapeDtypeStruct((rows, blocks), "float32"))
