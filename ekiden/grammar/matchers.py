"""Where each reply stands in its grammar, and which tokens may come next."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from ekiden.core.errors import EkidenError
from ekiden.core.request import Request, Tokens
from ekiden.grammar.compile import GrammarError, compile_grammar, load_vocabulary
from ekiden.models.source import fetch

# Compiled grammars that are kept: how many, and how much source, which is the best guide to their size.
_MAX_GRAMMARS = 64
_MAX_GRAMMAR_CHARS = 4 << 20


class Matcher:
    """One reply's."""

    def __init__(self, start: LLMatcher, request: Request, vocabulary: LLTokenizer) -> None:
        self._start, self.inner = start, start.deep_copy()
        self.problem = ""  # why llguidance has given up, if it can say more than that no token fits
        self._consumed = self._guessed = 0
        self._stops = [token for token in request.stop_tokens if 0 <= token < vocabulary.vocab_size]
        # llguidance has its own guess at what ends a reply.
        self._withheld = [*vocabulary.eos_tokens, *self._stops]
        if not self._stops:
            raise GrammarError("a request with a grammar needs a stop token")

    def catch_up(self, generated: Tokens) -> None:
        """A token that does not fit leaves it in error, for good."""
        if self._guessed and self.inner.is_error():  # llguidance cannot back out of a guess's dead end
            self.inner, self._consumed, self.problem = self._start.deep_copy(), 0, ""
        else:
            self.inner.rollback(self._guessed)
        self.inner.consume_tokens(generated[self._consumed :].tolist())
        self._consumed, self._guessed = len(generated), 0

    def follow_guess(self, token: int, mask: NDArray[np.uint32]) -> bool:
        """Go on past a guess, if it can be drawn and another draw would follow. `catch_up` takes it back."""
        allowed = bool(int(mask[token // 32]) >> token % 32 & 1) and token not in self._stops
        if allowed:
            self.inner.consume_token(token)
            self._guessed += 1
        return allowed

    def amend(self, mask: NDArray[np.uint32]) -> None:
        """Allow the stop tokens exactly if the grammar accepts, and nothing after an error."""
        if self.inner.is_error():
            problem = self.inner.get_error().partition("\n")[0]
            self.problem = "" if problem.startswith("NoExtension") else problem  # that is, no token fits
            mask[:] = 0
            return
        for token in self._withheld:
            mask[token // 32] &= 0xFFFFFFFF ^ (1 << token % 32)
        if self.inner.is_accepting():
            for token in self._stops:
                mask[token // 32] |= 1 << token % 32


class Reply(NamedTuple):
    matcher: Matcher | None  # None if it has ended
    generated: Tokens
    guesses: Sequence[int] = ()


class Matchers:
    """Makes them for one tokenizer, which is loaded for the first: most workers never see a grammar."""

    def __init__(self, tokenizer: str, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._compiled: dict[tuple[bytes, str], LLMatcher] = {}  # least recently used first

    def start(self, request: Request) -> Future[Matcher]:
        """Compile, and replay what other workers have generated. It may fail with `GrammarError`."""
        return self._thread.submit(self._start, request)

    def masks(self, replies: Sequence[Reply]) -> list[bytes]:
        """As `Runner.constrain` takes them. A draw that cannot count gets an empty one."""
        firsts = [0, *accumulate(1 + len(reply.guesses) for reply in replies)]
        masks = np.zeros((firsts[-1], -(-self._vocab_size // 32)), np.uint32)
        live = []  # a matcher, the row for its next mask, and the guesses still to come
        for (matcher, generated, guesses), first in zip(replies, firsts, strict=False):
            if matcher:
                matcher.catch_up(generated)
                live.append((matcher, first, guesses))
        while live:
            inner = [(matcher.inner, row) for matcher, row, _ in live]
            fill_next_token_bitmask_par(self._executor, inner, masks.view(np.int32))
            for matcher, row, _ in live:
                matcher.amend(masks[row])
            live = [
                (matcher, row + 1, guesses[1:])
                for matcher, row, guesses in live
                if guesses and matcher.follow_guess(guesses[0], masks[row])
            ]
        return [masks[first:end].tobytes() for first, end in pairwise(firsts)]

    def _start(self, request: Request) -> Matcher:
        matcher = Matcher(self._compile(request), request, self._vocabulary)
        matcher.catch_up(request.tokens[len(request.tokens) - request.pace.generated :])
        return matcher

    def _compile(self, request: Request) -> LLMatcher:
        """Each tenant has its own, or the time to a first token would tell what others have used."""
        kept, key = self._compiled, (request.hash_seed, request.grammar)
        kept[key] = start = kept.pop(key, None) or compile_grammar(self._vocabulary, request.grammar)
        while len(kept) > _MAX_GRAMMARS or sum(len(grammar) for _, grammar in kept) > _MAX_GRAMMAR_CHARS:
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
