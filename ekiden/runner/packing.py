"""From a plan to the int32 array that a forward pass reads, and back to named fields on the device."""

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
    """All that a process needs to run one step."""

    shape: StepShape
    batch: Ints
    rows: Sequence[int]  # of the logits, for each of the plan's spans


def batch_words(shape: StepShape, table_pages: int) -> int:
    return sum(_field_sizes(shape)) + shape.sequences * table_pages


def unpack_batch(
    words: jax.Array, shape: StepShape, limits: Limits, last_tokens: jax.Array
) -> tuple[jax.Array, Batch]:
    tokens, positions, kv_lens, cu_q_lens, (decodes, spans), page_table = _fields(words, shape)
    tokens = jnp.where(tokens < 0, last_tokens[~tokens], tokens)
    if shape.decodes_only(limits):
        spans = decodes
    return tokens, Batch(positions, kv_lens, cu_q_lens, page_table, decodes, spans)


@dataclass(frozen=True, slots=True)
class Packer:
    """JAX clamps a bad index without a word, so every id is checked here, before anything runs."""

    info: RunnerInfo
    shapes: Sequence[StepShape]  # smallest first

    def pack(self, plan: StepPlan) -> list[PackedStep]:
        spans = plan.spans
        if not spans or plan.steps < 1:
            raise ValueError("A plan needs a span and a step.")
        if plan.steps > 1 and any(span.length != 1 or span.sampling is None for span in spans):
            raise ValueError("In a plan of several steps, every span must sample and be one token long.")
        _check_ids("slot", [span.slot for span in spans], self.info.limits.max_sequences)
        shape = smallest_shape(self.shapes, self.info.limits, spans)
        steps: list[PackedStep] = []
        for _ in range(plan.steps):
            if steps:
                spans = [span._replace(start=span.start + 1, tokens=None) for span in spans]
            steps.append(PackedStep(shape, self._batch(spans, shape), range(len(spans))))
        return steps

    def idle(self, shape: StepShape) -> PackedStep:
        """A step that is all padding."""
        return PackedStep(shape, self._padding(shape), ())

    def page_ids(self, pages: Sequence[int]) -> Ints:
        if len(pages) not in (sizes := self.info.identity.layout.frame_sizes):
            raise ValueError(f"A frame has one of {sizes} pages, not {len(pages)}.")
        _check_ids("page", pages, self.info.pages)
        return np.array(pages, np.int32)

    def _padding(self, shape: StepShape) -> Ints:
        table_pages = self.info.identity.layout.pages_for(self.info.limits.max_context)
        return np.zeros(batch_words(shape, table_pages), np.int32)

    def _batch(self, spans: Sequence[Span], shape: StepShape) -> Ints:
        layout, max_context = self.info.identity.layout, self.info.limits.max_context
        words = self._padding(shape)
        tokens, positions, kv_lens, cu_q_lens, counts, page_table = _fields(words, shape)
        lengths = [span.length for span in spans]
        ends = [span.start + span.length for span in spans]
        row_ends = list(accumulate(lengths))
        if min(lengths) < 1 or min(span.start for span in spans) < 0 or max(ends) > max_context:
            raise ValueError(
                f"A span must cover some of the positions 0 to {max_context - 1}, and no others."
            )

        tokens[: row_ends[-1]] = self._tokens(spans)
        positions[: row_ends[-1]] = np.repeat(np.subtract(ends, row_ends), lengths) + np.arange(row_ends[-1])
        kv_lens[: len(spans)] = ends
        cu_q_lens[1:] = row_ends + row_ends[-1:] * (shape.sequences - len(spans))
        counts[:] = next((row for row, length in enumerate(lengths) if length > 1), len(spans)), len(spans)
        for row, span, end in zip(page_table, spans, ends, strict=False):
            used = layout.pages_for(end)
            if len(span.pages) < used:
                raise ValueError(f"{end} tokens need {used} pages, but the span has {len(span.pages)}.")
            try:
                row[:used] = span.pages[:used]
            except OverflowError as error:
                raise ValueError(f"A page id is out of range: {error}") from error
        if page_table.view(np.uint32).max() >= self.info.pages:
            raise ValueError(f"A page id is not between 0 and {self.info.pages - 1}.")
        return words

    def _tokens(self, spans: Sequence[Span]) -> list[int]:
        """A token that is still on the device travels as the complement of its slot."""
        tokens: list[int] = []
        for span in spans:
            if span.length != (1 if span.tokens is None else len(span.tokens)):
                raise ValueError(f"A span of length {span.length} has another number of tokens.")
            if span.tokens is None:
                tokens.append(~span.slot)
            else:
                _check_ids("token", span.tokens, self.info.identity.vocab_size)
                tokens.extend(span.tokens)
        return tokens


def _field_sizes(shape: StepShape) -> Iterable[int]:
    return shape.tokens, shape.tokens, shape.sequences, shape.sequences + 1, 2


def _fields(words: Buffer, shape: StepShape) -> list[Buffer]:
    """Views of the tokens, positions, kv_lens, cu_q_lens, the two counts, and the page table."""
    edges: list[int] = [0, *accumulate(_field_sizes(shape))]
    fields: list[Buffer] = [words[start:end] for start, end in pairwise(edges)]
    fields.append(words[edges[-1] :].reshape(shape.sequences, -1))
    return fields


def _check_ids(kind: str, ids: Sequence[int], count: int) -> None:
    if min(ids) < 0 or max(ids) >= count:
        raise ValueError(f"A {kind} id is not between 0 and {count - 1}.")
