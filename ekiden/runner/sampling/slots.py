"""What sampling keeps for each slot, on the host and on the device, and the launches that use it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from ekiden.core.request import Sampling
from ekiden.core.step import History
from ekiden.ops.steering import count_history
from ekiden.runner.packing import Ints, check_ids
from ekiden.runner.sampling.packing import ROW, ROW_WORDS, pack_biases, pack_row
from ekiden.runner.sampling.programs import SamplingExecutables


class Draw(NamedTuple):
    """One row of a launch."""

    slot: int
    position: int
    depth: int = 0  # how many guesses come before it in its span
    guess: int = 0  # the last of them


class Slots:
    def __init__(self, size: int, vocab_size: int, executables: SamplingExecutables) -> None:
        self.idle = size  # the slot of a row that draws nothing
        self.sampling: list[Sampling | None] = [None] * size
        self.steered = [False] * size
        self.last_tokens: jax.Array
        self.last_tokens, (self._counts, self._no_biases, self._no_masks) = executables.allocate()
        self.kept = self.last_tokens  # draws, of each slot's span in the last plan with guesses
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
        check_ids("token", history.tokens, range(self._vocab_size))
        row = count_history(np.array(history.tokens, np.int32), history.prompt_length, self._vocab_size)
        self._counts = self._run.store_counts(self._counts, np.int32(slot), row)

    def split_masks(self, masks: bytes, draws: int) -> Ints:
        size = 4 * self._no_masks.shape[1]
        if len(masks) != draws * size:
            raise ValueError(
                f"A mask for {self._vocab_size} tokens has {size} bytes, and each draw needs one."
            )
        return np.frombuffer(masks, np.int32).reshape(draws, -1)

    def draw_plain(self, logits: jax.Array, slots: list[int], positions: list[int]) -> jax.Array:
        """The common step, for which a `Draw` for each row would take too long."""
        packed = self._rows.take(slots)
        packed["position"] = positions
        return self._draw_plain(logits, packed)

    def draw_and_judge(self, logits: jax.Array, draws: Sequence[Draw]) -> jax.Array:
        words = _words(packed := self._pack(draws)).copy()
        packed["slot"] = self.idle  # which of a span's draws is its last is not yet known
        tokens = self._draw_plain(logits, packed)
        self.last_tokens, self.kept = self._run.judge[len(logits)](tokens, words, self.last_tokens, self.kept)
        return tokens

    def draw_steered(
        self, logits: jax.Array, taken: Sequence[int], draws: Sequence[Draw], masks: Mapping[int, Ints]
    ) -> jax.Array:
        packed, slots = self._pack(draws), [draw.slot for draw in draws]
        own = {draw.slot: masks[draw.slot][draw.depth] for draw in draws if draw.slot in masks}
        packed["constrained"] = [slot in own for slot in slots]
        outcomes: jax.Array
        outcomes, self.last_tokens, self.kept, self._counts = self._run.draw_steered(
            self._run.take_block[len(logits)](logits, np.array(taken, np.int32)),
            _words(packed),
            self.last_tokens,
            self.kept,
            self._counts,
            _block(self._biases, slots, self._no_biases),
            _block(own, slots, self._no_masks),
        )
        outcomes.copy_to_host_async()
        return outcomes

    def _draw_plain(self, logits: jax.Array, packed: NDArray[np.void]) -> jax.Array:
        tokens: jax.Array
        tokens, self.last_tokens = self._run.draw_plain[len(logits)](logits, _words(packed), self.last_tokens)
        tokens.copy_to_host_async()
        return tokens

    def _pack(self, draws: Sequence[Draw]) -> NDArray[np.void]:
        slots, positions, depths, guesses = zip(*draws, strict=True)
        packed: NDArray[np.void] = self._rows.take(slots)
        packed["position"], packed["depth"], packed["guess"] = positions, depths, guesses
        return packed


def _words(packed: NDArray[np.void]) -> Ints:
    return packed.view(np.int32).reshape(-1, ROW_WORDS)


def _block(by_slot: Mapping[int, Ints], slots: list[int], blank: jax.Array) -> Ints | jax.Array:
    """The blank is on the device already, so a block that needs nothing sends nothing."""
    if by_slot.keys().isdisjoint(slots):
        return blank
    block = np.zeros(blank.shape, np.int32)
    for row, slot in enumerate(slots):
        block[row] = by_slot.get(slot, 0)
    return block
