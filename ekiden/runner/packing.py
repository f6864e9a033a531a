"""From a plan to the int32 arrays that its programs read, and back to named fields on the device."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ekiden.core.runner import RunnerInfo
from ekiden.core.step import MAX_MIDWAYS, Limits, Span, StepPlan, StepShape, by_rank, smallest_shape
from ekiden.ops.batch import Batch

Ints: TypeAlias = NDArray[np.int32]
Buffer = TypeVar("Buffer", Ints, jax.Array)


class PackedStep(NamedTuple):
    """All that a process needs to run one step. Each array has a row for each rank, in the rank's own ids."""

    shape: StepShape
    batch: Ints
    rows: Sequence[int]  # of the logits, for each of the plan's spans; the first, if the shape verifies
    restores: Sequence[Ints] = ()  # orders for `SnapshotPrograms`
    saves: Sequence[Ints] = ()


def state_slots(limits: Limits) -> int:
    """Of a rank. After its sequences' come spare ones, which catch the state in the middle of a span."""
    return limits.rank_sequences + MAX_MIDWAYS


def batch_words(shape: StepShape, table_pages: int) -> int:
    return 2 * shape.tokens + (5 + table_pages) * shape.sequences + 3


def unpack_batch(
    words: jax.Array, shape: StepShape, limits: Limits, last_tokens: jax.Array
) -> tuple[jax.Array, Batch]:
    tokens, positions, kv_lens, cu_q_lens, (decodes, spans), page_table, *of_state = _fields(words, shape)
    tokens = jnp.where(tokens < 0, last_tokens[~tokens], tokens)
    if shape.decodes_only(limits):
        spans = decodes
    return tokens, Batch(positions, kv_lens, cu_q_lens, page_table, decodes, spans, *of_state)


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
        if plan.head_guesses and (
            not 0 < plan.head_guesses <= limits.head_guesses
            or plan.steps > 1
            or not all(s.sampling for s in spans)
        ):
            raise ValueError(
                f"A head makes up to {limits.head_guesses} guesses, after one step where every span samples."
            )
        check_ids("slot", [span.slot for span in spans], range(limits.max_sequences))
        shape, slots = smallest_shape(self.shapes, limits, spans), limits.rank_sequences
        if shape.verifies and any(
            s.length != 1 + s.guesses or not s.sampling or s.save or s.midway for s in spans
        ):
            raise ValueError(
                "In a plan with guesses, every span samples after one token of its own, and none saves."
            )
        ranks = by_rank(spans, limits)
        firsts = [_first_rows(own, rank, shape) for rank, own in enumerate(ranks)]
        rows = [next(firsts[span.slot // slots]) for span in spans]

        steps: list[PackedStep] = []
        for _ in range(plan.steps):
            if steps:
                ranks = [[replace(span, start=span.start + 1, tokens=None) for span in own] for own in ranks]
            steps.append(PackedStep(shape, self._batch(ranks, shape, plan.head_reach), rows))
        restores = ([(s.slot % slots, s.restore) for s in own if s.restore] for own in ranks)
        saves = (
            [(s.slot % slots, s.save) for s in own if s.save]
            + list(enumerate((s.midway.pages for s in own if s.midway), start=slots))
            for own in ranks
        )
        steps[0] = steps[0]._replace(restores=self._orders(restores))
        steps[-1] = steps[-1]._replace(saves=self._orders(saves))
        return steps

    def idle(self, shape: StepShape) -> PackedStep:
        """A step that launches every program that one can, and changes nothing."""
        orders = [self._no_orders()] if self.info.identity.layout.state else []
        return PackedStep(shape, self._batch([[]] * self.info.limits.ranks, shape), (), orders, orders)

    def page_ids(self, pages: Sequence[int]) -> Ints:
        if len(pages) not in (sizes := self.info.identity.layout.frame_sizes):
            raise ValueError(f"A frame has one of {sizes} pages, not {len(pages)}.")
        check_ids("page", pages, range(self.info.pages))
        return np.array(pages, np.int32)

    def _batch(self, ranks: Sequence[Sequence[Span]], shape: StepShape, reach: int = 0) -> Ints:
        layout, limits = self.info.identity.layout, self.info.limits
        words = np.zeros((len(ranks), batch_words(shape, layout.pages_for(limits.max_context))), np.int32)
        for rank, spans in enumerate(ranks):
            *fields, slots, cuts, spare_slots = _fields(words[rank], shape)
            if spans:
                self._fill(fields, spans, rank, reach)
            if layout.state:
                self._fill_state(spans, slots, cuts, spare_slots)
        return words

    def _fill(self, fields: Sequence[Ints], spans: Sequence[Span], rank: int, reach: int) -> None:
        """The page table covers `reach` positions past each span."""
        limits = self.info.limits
        tokens, positions, kv_lens, cu_q_lens, counts, page_table = fields
        starts = np.array([span.start for span in spans])
        lengths = np.array([span.length for span in spans])
        ends, row_ends = starts + lengths, lengths.cumsum()
        if lengths.min() < 1 or starts.min() < 0 or ends.max() + reach > limits.max_context:
            raise ValueError(
                f"A span must cover some of the positions 0 to {limits.max_context - 1}, and no others."
            )

        tokens[: row_ends[-1]] = self._tokens(spans)
        positions[: row_ends[-1]] = np.repeat(ends - row_ends, lengths) + np.arange(row_ends[-1])
        kv_lens[: len(spans)] = ends
        cu_q_lens[1 : len(spans)], cu_q_lens[len(spans) :] = row_ends[:-1], row_ends[-1]
        counts[:] = np.append(lengths > 1, True).argmax(), len(spans)
        page_counts = -(-(ends + reach) // self.info.identity.layout.page_size)
        _fill_pages(page_table, spans, page_counts.tolist(), self._pages_of(rank))

    def _fill_state(self, spans: Sequence[Span], slots: Ints, cuts: Ints, spare_slots: Ints) -> None:
        limits = self.info.limits
        slots[: len(spans)] = [span.slot for span in spans]
        slots %= limits.rank_sequences
        slots[len(spans) :] = state_slots(limits)
        midways = [(row, span.midway.length - span.start) for row, span in enumerate(spans) if span.midway]
        if len(midways) > MAX_MIDWAYS or not all(0 < cut < spans[row].length for row, cut in midways):
            raise ValueError(
                f"A rank's step takes up to {MAX_MIDWAYS} midway snapshots, each inside its span."
            )
        for spare_slot, (row, cut) in enumerate(midways, start=limits.rank_sequences):
            cuts[row], spare_slots[row] = cut, spare_slot

    def _tokens(self, spans: Sequence[Span]) -> list[int]:
        """A token that is still on the device travels as the complement of its slot."""
        tokens: list[int] = []
        known = [token for span in spans if span.tokens for token in span.tokens]
        check_ids("token", known, range(self.info.identity.vocab_size))
        for span in spans:
            if span.length != (1 if span.tokens is None else len(span.tokens)):
                raise ValueError(f"A span of length {span.length} has another number of tokens.")
            if span.tokens is None:
                tokens.append(~span.slot)
            else:
                tokens.extend(span.tokens)
        return tokens

    def _orders(self, by_rank: Iterable[list[tuple[int, Sequence[int]]]]) -> list[Ints]:
        """From each rank's slots and their snapshots' pages. One launch serves a slot of every rank."""
        launches: list[Ints] = []
        wanted = self.info.identity.layout.snapshot_pages
        for rank, snapshots in enumerate(by_rank):
            launches += [self._no_orders() for _ in range(len(snapshots) - len(launches))]
            for orders, (slot, pages) in zip(launches, snapshots, strict=False):
                if len(pages) != wanted:
                    raise ValueError(f"A snapshot has {wanted} pages, not {len(pages)}.")
                check_ids("page", pages, own_pages := self._pages_of(rank))
                orders[rank] = slot, *(page - own_pages.start for page in pages)
        return launches

    def _no_orders(self) -> Ints:
        orders = np.zeros((self.info.limits.ranks, 1 + self.info.identity.layout.snapshot_pages), np.int32)
        orders[:, 0] = state_slots(self.info.limits)
        return orders

    def _pages_of(self, rank: int) -> range:
        return range(rank * self.info.rank_pages, (rank + 1) * self.info.rank_pages)


def _first_rows(spans: Sequence[Span], rank: int, shape: StepShape) -> Iterator[int]:
    """Of the logits, for each of a rank's spans."""
    if shape.verifies:
        return accumulate((span.length for span in spans), initial=rank * shape.tokens)
    return count(rank * shape.sequences)


def _fill_pages(page_table: Ints, spans: Sequence[Span], counts: list[int], own_pages: range) -> None:
    """A step can have 100,000 of these. A memoryview copies a row with a third of NumPy's overhead."""
    used, flat = page_table[: len(spans), : max(counts)], page_table.reshape(-1).data
    if own_pages.start:
        used[:] = own_pages.start
    try:
        for first, span, needed in zip(count(0, page_table.shape[1]), spans, counts, strict=False):
            pages = span.pages
            if len(pages) != needed or type(pages) is not array:
                if len(pages) < needed:
                    raise ValueError(f"A span's tokens need {needed} pages, but it has {len(pages)}.")
                pages = array("i", pages[:needed])
            flat[first : first + needed] = pages
    except OverflowError as error:
        raise ValueError(f"A page id is out of range: {error}") from error
    if own_pages.start:
        used -= own_pages.start
    if used.view(np.uint32).max() >= len(own_pages):
        raise _out_of_range("page", own_pages)


def _fields(words: Buffer, shape: StepShape) -> list[Buffer]:
    """Views of the tokens, and then of `Batch`'s fields, but with its two counts as one."""
    tokens, spans = shape.tokens, shape.sequences
    table_words = len(words) - batch_words(shape, 0)
    sizes: list[int] = [tokens, tokens, spans, spans + 1, 2, table_words, spans, spans, spans]
    fields: list[Buffer] = [words[start:end] for start, end in pairwise([0, *accumulate(sizes)])]
    fields[5] = fields[5].reshape(spans, -1)
    return fields


def check_ids(kind: str, ids: Sequence[int], allowed: range) -> None:
    numbers = np.asarray(ids)
    if numbers.size and (numbers.min() < allowed.start or numbers.max() >= allowed.stop):
        raise _out_of_range(kind, allowed)


def _out_of_range(kind: str, allowed: range) -> ValueError:
    return ValueError(f"A {kind} id is not between {allowed.start} and {allowed.stop - 1}.")
