"""`/v1/completions`."""

from collections import Counter
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from ekiden.core.request import MAX_TOP_LOGPROBS
from router.api.body import invalid, parse_body
from router.api.choice import Delta
from router.api.dialect import Dialect, Writer
from router.api.limits import MAX_CHOICES
from router.api.openai.options import CompletionOptions
from router.api.openai.shapes import TextChoice, TextLogprobs
from router.api.openai.writer import CompletionWriter
from router.api.query import Query

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI

_Prompt: TypeAlias = str | Annotated[list[int], Field(fail_fast=True)]


class TextRequest(CompletionOptions):
    prompt: list[_Prompt] = Field(fail_fast=True)
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | Literal[False] = False

    @field_validator("prompt", mode="wrap", json_schema_input_type=_Prompt | list[_Prompt])
    @classmethod
    def _as_batch(cls, prompt: object, validate: ValidatorFunctionWrapHandler) -> object:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        try:
            return validate(prompt if several else [prompt])
        except ValidationError:
            raise ValueError("Input should be a string, a list of token ids, or a list of either") from None


class TextWriter(CompletionWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model_name: str, *, include_usage: bool, scored: bool) -> None:
        super().__init__(model_name, include_usage=include_usage, scored=scored)
        self._scored_chars: Counter[int] = Counter()  # by choice

    def event(self, delta: Delta) -> bytes:
        return self._chunk(self._whole_choice(delta)) if delta.pieces or delta.finish else b""

    def _whole_choice(self, choice: Delta) -> TextChoice:
        return {
            "index": choice.index,
            "text": choice.pieces[0][1] if choice.pieces else "",  # all is content, so it is one piece
            "logprobs": self._logprobs(choice) if self._scored else None,
            "finish_reason": choice.finish,
        }

    def _logprobs(self, choice: Delta) -> TextLogprobs:
        offsets = []
        for chosen, _ in choice.logprobs:
            offsets.append(self._scored_chars[choice.index])
            # A character counts where it begins: at a byte that does not continue one.
            self._scored_chars[choice.index] += sum(byte & 0xC0 != 0x80 for byte in chosen.spelling)
        return {
            "tokens": [chosen.text for chosen, _ in choice.logprobs],
            "token_logprobs": [chosen.logprob for chosen, _ in choice.logprobs],
            "top_logprobs": [
                {one.text: one.logprob for one in (*top, chosen)} for chosen, top in choice.logprobs
            ],
            "text_offset": offsets,
        }


def _read(body: bytes, model_name: str) -> tuple[Query, Writer]:
    request = parse_body(body, TextRequest)
    if (choices := len(request.prompt) * request.n) > MAX_CHOICES:
        raise invalid("prompt", f"Their number times `n` is {choices}, over the limit of {MAX_CHOICES}")
    top_logprobs = None if request.logprobs is False else request.logprobs
    query = request.completion_query(request.prompt, top_logprobs, _DEFAULT_MAX_TOKENS)
    include_usage = request.stream_options.include_usage
    return query, TextWriter(model_name, include_usage=include_usage, scored=top_logprobs is not None)


COMPLETIONS = Dialect("completions", _read)
