"""From a plan to the int32 arrays that its programs read, and back to named fields on the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ekiden.core.runner import RunnerInfo
from ekiden.core.step import Limits, Span, StepPlan, StepShape, smallest_shape
from ekiden.ops.batch import Batch

Ints: TypeAlias = NDArray[np.int32]
Buffer = TypeVar("Buffer", Ints, jax.Array)


class PackedStep(NamedTuple):
    """All that a process needs to run one step. Each array has a row for each rank, in the rank's own ids."""

    shape: StepShape
    batch: Ints
    rows: Sequence[int]  # of the logits, for each of the plan's spans
    restores: Sequence[Ints] = ()  # orders for `SnapshotPrograms`
    saves: Sequence[Ints] = ()


def batch_words(shape: StepShape, table_pages: int) -> int:
    return sum(_field_sizes(shape)) + shape.sequences * table_pages


def unpack_batch(
    words: jax.Array, shape: StepShape, limits: Limits, last_tokens: jax.Array
) -> tuple[jax.Array, Batch]:
    tokens, positions, kv_lens, slots, cu_q_lens, (decodes, spans), page_table = _fields(words, shape)
    tokens = jnp.where(tokens < 0, last_tokens[~tokens], tokens)
    if shape.decodes_only(limits):
        spans = decodes
    return tokens, Batch(positions, kv_lens, cu_q_lens, page_table, decodes, spans, slots)


@dataclass(frozen=True, slots=True)
class Packer:
    """JAX clamps a bad index without a word, so every id is checked here, before anything runs."""

    info: RunnerInfo
    shapes: Sequence[StepShape]  # smallest first

    def pack(self, plan: StepPlan) -> list[PackedStep]:
        spans, limits = plan.spans, self.info.limits
        if not spans or plan.steps < 1:
            raise ValueError("A plan needs a span and a step.")
        if plan.steps > 1 and any(span.length != 1 or span.sampling is None for span in spans):
            raise ValueError("In a plan of several steps, every span must sample and be one token long.")
        _check_ids("slot", [span.slot for span in spans], range(limits.max_sequences))
        shape, slots = smallest_shape(self.shapes, limits, spans), limits.rank_sequences
        ranks: list[list[Span]] = [[] for _ in range(limits.ranks)]
        rows = []
        for span in spans:
            rank = span.slot // slots
            rows.append(rank * shape.sequences + len(ranks[rank]))
            ranks[rank].append(span)

        steps: list[PackedStep] = []
        for _ in range(plan.steps):
            if steps:
                ranks = [[span._replace(start=span.start + 1, tokens=None) for span in own] for own in ranks]
            steps.append(PackedStep(shape, self._padding(shape), rows))
            for rank, own in enumerate(ranks):
                if own:
                    self._fill(_fields(steps[-1].batch[rank], shape), own, rank)
        steps[0] = steps[0]._replace(restores=self._orders((s.slot, s.restore) for s in spans if s.restore))
        steps[-1] = steps[-1]._replace(saves=self._orders((s.slot, s.save) for s in spans if s.save))
        return steps

    def idle(self, shape: StepShape) -> PackedStep:
        """A step that launches every program that one can, and changes nothing."""
        orders = [self._no_orders()] if self.info.identity.layout.state else []
        return PackedStep(shape, self._padding(shape), (), orders, orders)

    def page_ids(self, pages: Sequence[int]) -> Ints:
        if len(pages) not in (sizes := self.info.identity.layout.frame_sizes):
            raise ValueError(f"A frame has one of {sizes} pages, not {len(pages)}.")
        _check_ids("page", pages, range(self.info.pages))
        return np.array(pages, np.int32)

    def _padding(self, shape: StepShape) -> Ints:
        table_pages = self.info.identity.layout.pages_for(self.info.limits.max_context)
        return np.zeros((self.info.limits.ranks, batch_words(shape, table_pages)), np.int32)

    def _fill(self, fields: Sequence[Ints], spans: Sequence[Span], rank: int) -> None:
        layout, limits, own_pages = self.info.identity.layout, self.info.limits, self._pages_of(rank)
        tokens, positions, kv_lens, slots, cu_q_lens, counts, page_table = fields
        lengths = [span.length for span in spans]
        ends = [span.start + span.length for span in spans]
        row_ends = list(accumulate(lengths))
        if min(lengths) < 1 or min(span.start for span in spans) < 0 or max(ends) > limits.max_context:
            raise ValueError(
                f"A span must cover some of the positions 0 to {limits.max_context - 1}, and no others."
            )

        tokens[: row_ends[-1]] = self._tokens(spans)
        positions[: row_ends[-1]] = np.repeat(np.subtract(ends, row_ends), lengths) + np.arange(row_ends[-1])
        kv_lens[: len(spans)] = ends
        slots[: len(spans)] = [span.slot - rank * limits.rank_sequences for span in spans]
        cu_q_lens[1:] = row_ends + row_ends[-1:] * (len(kv_lens) - len(spans))
        counts[:] = next((row for row, length in enumerate(lengths) if length > 1), len(spans)), len(spans)
        table = page_table[: len(spans)]
        table[:] = own_pages.start
        for row, span, end in zip(table, spans, ends, strict=True):
            used = layout.pages_for(end)
            if len(span.pages) < used:
                raise ValueError(f"{end} tokens need {used} pages, but the span has {len(span.pages)}.")
            try:
                row[:used] = span.pages[:used]
            except OverflowError as error:
                raise ValueError(f"A page id is out of range: {error}") from error
        table -= own_pages.start
        if table.view(np.uint32).max() >= len(own_pages):
            raise _out_of_range("page", own_pages)

    def _tokens(self, spans: Sequence[Span]) -> list[int]:
        """A token that is still on the device travels as the complement of its slot."""
        tokens: list[int] = []
        for span in spans:
            if span.length != (1 if span.tokens is None else len(span.tokens)):
                raise ValueError(f"A span of length {span.length} has another number of tokens.")
            if span.tokens is None:
                tokens.append(~span.slot)
            else:
                _check_ids("token", span.tokens, range(self.info.identity.vocab_size))
                tokens.extend(span.tokens)
        return tokens

    def _orders(self, snapshots: Iterable[tuple[int, Sequence[int]]]) -> list[Ints]:
        """One launch serves a slot of each rank."""
        launches: list[Ints] = []
        taken, wanted = [0] * self.info.limits.ranks, self.info.identity.layout.snapshot_pages
        for slot, pages in snapshots:
            rank, own_slot = divmod(slot, self.info.limits.rank_sequences)
            if len(pages) != wanted:
                raise ValueError(f"A snapshot has {wanted} pages, not {len(pages)}.")
            _check_ids("page", pages, own_pages := self._pages_of(rank))
            if taken[rank] == len(launches):
                launches.append(self._no_orders())
            launches[taken[rank]][rank] = own_slot, *(page - own_pages.start for page in pages)
            taken[rank] += 1
        return launches

    def _no_orders(self) -> Ints:
        orders = np.zeros((self.info.limits.ranks, 1 + self.info.identity.layout.snapshot_pages), np.int32)
        orders[:, 0] = self.info.limits.rank_sequences
        return orders

    def _pages_of(self, rank: int) -> range:
        return range(rank * self.info.rank_pages, (rank + 1) * self.info.rank_pages)


def _field_sizes(shape: StepShape) -> Iterable[int]:
    return shape.tokens, shape.tokens, shape.sequences, shape.sequences, shape.sequences + 1, 2


def _fields(words: Buffer, shape: StepShape) -> list[Buffer]:
    """Views of the tokens, positions, kv_lens, slots, cu_q_lens, the two counts, and the page table."""
    edges: list[int] = [0, *accumulate(_field_sizes(shape))]
    fields: list[Buffer] = [words[start:end] for start, end in pairwise(edges)]
    fields.append(words[edges[-1] :].reshape(shape.sequences, -1))
    return fields


def _check_ids(kind: str, ids: Sequence[int], allowed: range) -> None:
    if min(ids) < allowed.start or max(ids) >= allowed.stop:
        raise _out_of_range(kind, allowed)


def _out_of_range(kind: str, allowed: range) -> ValueError:
    return ValueError(f"A {kind} id is not between {allowed.start} and {allowed.stop - 1}.")
