"""From a checkpoint to arrays on the devices. A host holds its own shares of one weight at a time."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from operator import call, itemgetter
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import NDArray

from ekiden.config.sizes import FP8
from ekiden.models.checkpoint import Checkpoint
from ekiden.models.sharding import total_bytes, whole_shape
from ekiden.models.split import Split
from ekiden.models.weight import SCALES_SUFFIX, Tensor, Weight
from ekiden.models.weights import Model

_Array: TypeAlias = NDArray[Any]

_LARGEST = {"int8": 127, FP8: 448}
_MOST_THREADS = 32
_PIECE_ELEMENTS = 1 << 22
_STRIP_ROWS = 32  # NumPy transposes so few rows five times as fast as a whole matrix


def bytes_per_device(model: Model[Weight], split: Split, dtype: str) -> int:
    return total_bytes([weight.local(split, dtype) for weight in set(jax.tree.leaves(model))])


def load_weights(
    checkpoint: Checkpoint, model: Model[Weight], split: Split, dtype: str, mesh: Mesh
) -> Model[jax.Array]:
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        loader = _Loader(checkpoint, split, dtype, mesh, threads)
        loaded: Model[jax.Array] = jax.tree.map(cache(loader.load), model)
    return loaded


class _Piece(NamedTuple):
    """Some rows and columns of one matrix in the checkpoint. A vector is a matrix of one column."""

    tensor: Tensor
    expert: int
    rows: range
    columns: range


@dataclass(frozen=True, slots=True, eq=False)
class _Loader:
    checkpoint: Checkpoint
    split: Split
    dtype: str
    mesh: Mesh
    threads: Executor

    def load(self, weight: Weight) -> Any:
        local = weight.local(self.split, self.dtype)
        devices = {device: index for index, device in enumerate(self.mesh.devices.flat)}
        copies: list[Callable[[], None]] = []
        shards, own = {}, []
        for device in self.mesh.local_devices:
            shares = weight.shares(self.split, devices[device])
            if shares not in shards:
                shards[shares] = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), local)
                copies += self._copies(weight, devices[device], jax.tree.leaves(shards[shares]))
            own.append(shards[shares])
        list(self.threads.map(call, copies))

        def place(*arrays: _Array) -> jax.Array:
            sharding = NamedSharding(self.mesh, weight.partition)
            shape = whole_shape(arrays[0].shape, sharding)
            placed = jax.device_put(list(arrays), self.mesh.local_devices)
            return jax.make_array_from_single_device_arrays(shape, sharding, placed)

        return jax.block_until_ready(jax.tree.map(place, *own))  # which lets go of the host's copy

    def _copies(self, weight: Weight, device: int, shard: list[_Array]) -> Iterator[Callable[[], None]]:
        """The jobs that fill a device's values, and its scales if it has them."""
        first, split = weight.tensors[0], self.split
        columns = split.share(first.columns or "one", device)
        experts = split.share("experts", device) if first.of_experts else range(1)
        # Seen as the checkpoint has them: [experts, rows, columns].
        if weight.transposed:
            targets = [array.reshape(len(experts), *array.shape[-2:]).swapaxes(1, 2) for array in shard]
        else:
            targets = [array.reshape(1, len(array), -1) for array in shard]
        for tensor, rows, row in self._runs(weight, device):
            for index, expert in enumerate(experts):
                parts = map(itemgetter((index, slice(row, row + len(rows)))), targets)
                yield partial(self._copy, weight, _Piece(tensor, expert, rows, columns), *parts)

    def _runs(self, weight: Weight, device: int) -> Iterator[tuple[Tensor, range, int]]:
        """Short runs of the checkpoint's rows, and where each starts among the device's."""
        split, row = self.split, 0
        height = max(1, _PIECE_ELEMENTS // split.size(weight.tensors[0].columns or "one"))
        for tensor in weight.tensors:
            first = 0
            for axis in tensor.rows:
                share = split.share(axis, device)
                stored = range(first + share.start, first + min(share.stop, split.size(axis)))
                for start in range(0, len(stored), height):
                    yield tensor, stored[start : start + height], row + start
                first, row = first + split.size(axis), row + len(share)

    def _copy(self, weight: Weight, piece: _Piece, values: _Array, scales: _Array | None = None) -> None:
        rows, columns = piece.rows, piece.columns
        whole_rows = self._matrix(piece)[rows.start : rows.stop]
        source = whole_rows[:, columns.start : columns.stop]
        if scales is not None and weight.scale_block:
            height, width = weight.scale_block
            starts = columns[:: len(columns) // scales.shape[1]]
            blocks = np.ix_(np.arange(rows.start, rows.stop) // height, np.array(starts) // width)
            scales[...] = self._matrix(piece, SCALES_SUFFIX).astype(np.float32)[blocks]
        elif scales is not None:
            source, scales[...] = _quantise(whole_rows, source, values.dtype)
        elif weight.offset:
            source = source.astype(np.float32) + weight.offset
        height = _STRIP_ROWS if weight.transposed else len(rows)
        for start in range(0, len(rows), height):
            values[start : start + height] = source[start : start + height].astype(values.dtype, copy=False)

    def _matrix(self, piece: _Piece, suffix: str = "") -> _Array:
        stored = self.checkpoint.view(piece.tensor.name.format(piece.expert) + suffix)
        matrix: _Array = stored[piece.expert] if piece.tensor.stacked else stored
        return matrix.reshape(len(matrix), -1)


def _quantise(whole_rows: _Array, part: _Array, dtype: np.dtype[Any]) -> tuple[_Array, _Array]:
    """Each output's scale comes from all its inputs, so the numbers are the same however they are divided."""
    largest = np.abs(whole_rows.astype(np.float32)).max(axis=1, keepdims=True)
    scales = np.where(largest == 0, 1, largest / _LARGEST[dtype.name])
    scaled = part.astype(np.float32) / scales
    return np.rint(scaled) if dtype == np.int8 else scaled, scales
