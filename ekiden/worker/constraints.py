"""The worker loop's side of constrained output: a matcher for each request that has a grammar."""

import asyncio
from collections.abc import Callable, Mapping

from ekiden.core.request import Request
from ekiden.grammar.compile import GrammarError
from ekiden.grammar.matchers import Matcher, Reply, shared_matchers
from ekiden.scheduler.scheduler import Scheduler


class Constraints:
    def __init__(self, scheduler: Scheduler, tokenizer: str, wake: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._source = shared_matchers(tokenizer, scheduler.info.identity.vocab_size)
        self._wake = wake
        self._compiling: dict[str, tuple[Request, asyncio.Future[Matcher]]] = {}
        self._matchers: dict[str, tuple[Request, Matcher]] = {}

    def update(self) -> None:
        """Start on new grammars, release requests whose grammars are ready, and forget those that ended."""
        scheduler = self._scheduler
        for request in scheduler.take_grammars():
            self._forget(request.id)  # it has been here before
            compiled = asyncio.wrap_future(self._source.start(request))
            compiled.add_done_callback(lambda _: self._wake())
            self._compiling[request.id] = request, compiled
        for request_id in [*self._compiling, *self._matchers]:
            if not scheduler.holds(request_id):
                self._forget(request_id)
        for request, compiled in [pair for pair in self._compiling.values() if pair[1].done()]:
            del self._compiling[request.id]
            try:
                self._matchers[request.id] = request, compiled.result()
                scheduler.grammar_ready(request.id)
            except GrammarError as error:
                scheduler.grammar_ready(request.id, str(error))

    def take_masks(self) -> Callable[[], Mapping[int, bytes]] | None:
        """If the newest plan's masks can now be made: the work of making them, for another thread."""
        if not (draws := self._scheduler.take_constrained()):
            return None
        replies = []
        for draw in draws:
            request, matcher = self._matchers.get(draw.request.id, (None, None))
            # The draw of a sequence that has ended must not disturb a later one with the same id.
            replies.append(Reply(matcher if request is draw.request else None, draw.generated, draw.guesses))
        return lambda: dict(zip((draw.slot for draw in draws), self._source.masks(replies), strict=True))

    def tell_problems(self) -> None:
        """Call before a step's result is applied."""
        for request, matcher in self._matchers.values():
            self._scheduler.grammar_stuck(request.id, matcher.problem)

    def _forget(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)
        if compiling := self._compiling.pop(request_id, None):
            compiling[1].cancel()
