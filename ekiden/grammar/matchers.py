"""Where each reply stands in its grammar, and which tokens may come next."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from ekiden.core.errors import EkidenError
from ekiden.core.request import Request, Tokens
from ekiden.grammar.compile import GrammarError, compile_grammar, load_vocabulary
from ekiden.models.source import fetch

log = logging.getLogger(__name__)

# Compiled grammars that are kept: how many, and how much source, which is the best guide to their size.
_MAX_GRAMMARS = 64
_MAX_GRAMMAR_CHARS = 1 << 20


class Matcher:
    """One reply's."""

    def __init__(self, start: LLMatcher, request: Request, vocabulary: LLTokenizer) -> None:
        self.inner = start.deep_copy()
        self._id = request.id
        self._consumed = 0
        self._stops = [token for token in request.stop_tokens if 0 <= token < vocabulary.vocab_size]
        # llguidance has its own guess at what ends a reply.
        self._withheld = [*vocabulary.eos_tokens, *self._stops]
        if not self._stops:
            raise GrammarError("a request with a grammar needs a stop token")

    def catch_up(self, generated: Tokens) -> None:
        """A token that does not fit leaves it in error, for good."""
        self.inner.consume_tokens(generated[self._consumed :].tolist())
        self._consumed = len(generated)

    def amend(self, mask: NDArray[np.uint32]) -> None:
        """Allow the stop tokens exactly if the grammar accepts, and nothing after an error."""
        if self.inner.is_error():
            log.warning(
                "%s cannot follow its grammar: %s", self._id, self.inner.get_error().partition("\n")[0]
            )
            mask[:] = 0
            return
        for token in self._withheld:
            mask[token // 32] &= 0xFFFFFFFF ^ (1 << token % 32)
        if self.inner.is_accepting():
            for token in self._stops:
                mask[token // 32] |= 1 << token % 32


class Matchers:
    """Makes them for one tokenizer, which is loaded for the first: most workers never see a grammar."""

    def __init__(self, tokenizer: str, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._compiled: dict[str, LLMatcher] = {}  # least recently used first; only that thread's

    def start(self, request: Request) -> Future[Matcher]:
        """Compile, and replay what other workers have generated. It may fail with `GrammarError`."""
        return self._thread.submit(self._start, request)

    def masks(self, replies: Sequence[tuple[Matcher, Tokens] | None]) -> list[bytes]:
        """For the token after each reply so far, as `Runner.constrain` takes them. None gets an empty one."""
        masks = np.zeros((len(replies), -(-self._vocab_size // 32)), np.uint32)
        live = {row: reply for row, reply in enumerate(replies) if reply}
        for matcher, generated in live.values():
            matcher.catch_up(generated)
        if live:
            inner = [(matcher.inner, row) for row, (matcher, _) in live.items()]
            fill_next_token_bitmask_par(self._executor, inner, masks.view(np.int32))
        for row, (matcher, _) in live.items():
            matcher.amend(masks[row])
        return [mask.tobytes() for mask in masks]

    def _start(self, request: Request) -> Matcher:
        matcher = Matcher(self._compile(request.grammar), request, self._vocabulary)
        matcher.catch_up(request.tokens[len(request.tokens) - request.pace.generated :])
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        kept = self._compiled
        kept[grammar] = start = kept.pop(grammar, None) or compile_grammar(self._vocabulary, grammar)
        while len(kept) > _MAX_GRAMMARS or sum(map(len, kept)) > _MAX_GRAMMAR_CHARS:
            del kept[next(iter(kept))]
        return start

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        try:
            return load_vocabulary(fetch(self._tokenizer, weights=False), self._vocab_size)
        except EkidenError as error:
            raise GrammarError(f"the worker cannot load the model's tokenizer: {error}") from error

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()


@cache
def shared_matchers(tokenizer: str, vocab_size: int) -> Matchers:
    """The workers of one process hold one copy of the tokenizer and of each grammar."""
    return Matchers(tokenizer, vocab_size)
