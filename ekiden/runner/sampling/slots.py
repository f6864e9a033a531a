"""What sampling keeps for each slot, on the host and on the device, and the launches that use it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ekiden.core.request import Sampling
from ekiden.core.step import History
from ekiden.ops.steering import count_history
from ekiden.runner.sampling.packing import ROW, ROW_WORDS, Ints, pack_biases, pack_row
from ekiden.runner.sampling.programs import SamplingExecutables


class Rows(NamedTuple):
    """What one launch draws: for each row, whose token it is and at which position."""

    slots: list[int]
    positions: list[int]


class Slots:
    def __init__(self, size: int, vocab_size: int, executables: SamplingExecutables) -> None:
        self.idle = size  # the slot of a row that draws nothing
        self.sampling: list[Sampling | None] = [None] * size
        self.steered = [False] * size
        self.last_tokens: jax.Array
        self.last_tokens, (self._counts, self._no_biases, self._no_masks) = executables.allocate()
        self.block_rows = len(self._no_masks)
        self._rows = np.array([pack_row(self.idle, Sampling(), vocab_size)] * (size + 1), ROW)
        self._biases: dict[int, Ints] = {}
        self._vocab_size = vocab_size
        self._run = executables

    def adopt(self, slot: int, sampling: Sampling) -> None:
        row = pack_row(slot, sampling, self._vocab_size)
        if sampling.logit_bias:
            self._biases[slot] = pack_biases(sampling, self._vocab_size)
        else:
            self._biases.pop(slot, None)
        self._rows[slot], self.sampling[slot] = row, sampling
        self.steered[slot] = sampling.penalises or slot in self._biases or sampling.top_logprobs is not None

    def count(self, slot: int, history: History) -> None:
        """From here on the device counts, since a step is launched before the host has the last token."""
        tokens = np.array(history.tokens, np.int32)
        if tokens.view(np.uint32).max(initial=0) >= self._vocab_size:
            raise ValueError(f"A token id is not between 0 and {self._vocab_size - 1}.")
        row = count_history(tokens, history.prompt_length, self._vocab_size)
        self._counts = self._run.store_counts(self._counts, np.int32(slot), row)

    def check_masks(self, masks: Mapping[int, bytes]) -> None:
        size = 4 * self._no_masks.shape[1]
        if any(len(mask) != size for mask in masks.values()):
            raise ValueError(f"A mask for {self._vocab_size} tokens has {size} bytes.")

    def draw_plain(self, logits: jax.Array, rows: Rows) -> jax.Array:
        tokens: jax.Array
        draw = self._run.draw_plain[len(logits)]
        tokens, self.last_tokens = draw(logits, self._pack(rows), self.last_tokens)
        tokens.copy_to_host_async()
        return tokens

    def draw_steered(
        self, logits: jax.Array, taken: Sequence[int], rows: Rows, masks: Mapping[int, bytes]
    ) -> jax.Array:
        own = {slot: np.frombuffer(masks[slot], np.int32) for slot in rows.slots if slot in masks}
        outcomes: jax.Array
        outcomes, self.last_tokens, self._counts = self._run.draw_steered(
            self._run.take_block[len(logits)](logits, np.array(taken, np.int32)),
            self._pack(rows, [slot in own for slot in rows.slots]),
            self.last_tokens,
            self._counts,
            _block(self._biases, rows.slots, self._no_biases),
            _block(own, rows.slots, self._no_masks),
        )
        outcomes.copy_to_host_async()
        return outcomes

    def _pack(self, rows: Rows, constrained: list[bool] | bool = False) -> Ints:
        packed = self._rows.take(rows.slots)
        packed["position"] = rows.positions
        packed["constrained"] = constrained
        return packed.view(np.int32).reshape(-1, ROW_WORDS)


def _block(by_slot: Mapping[int, Ints], slots: list[int], blank: jax.Array) -> Ints | jax.Array:
    """The blank is on the device already, so a block that needs nothing sends nothing."""
    if by_slot.keys().isdisjoint(slots):
        return blank
    block = np.zeros(blank.shape, np.int32)
    for row, slot in enumerate(slots):
        block[row] = by_slot.get(slot, 0)
    return block
