"""The request fields that chat and text completions share."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from router.api.body import Fields, invalid
from router.api.limits import MAX_SAMPLES
from router.api.options import Options, Stop, Stops
from router.api.query import Query, Source


class StreamOptions(Fields):
    include_usage: bool = False


class CompletionOptions(Options):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Options.unsupported,
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "suffix": ("",),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    best_of: int = Field(1, ge=1)
    stop: Stop | Stops = ""
    stream_options: StreamOptions = StreamOptions()

    def completion_query(
        self, sources: Sequence[Source], top_logprobs: int | None, default_max_tokens: int | None = None
    ) -> Query:
        if self.best_of > self.n:
            raise invalid("best_of", "Picking the best of more than `n` samples is not supported")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens is None and default_max_tokens:
            max_tokens = max(default_max_tokens, self.min_tokens)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return self.query(sources, max_tokens, stops=stops, samples=self.n, top_logprobs=top_logprobs)
