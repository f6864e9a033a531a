"""`/v1/completions`."""

from typing import Annotated

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from router.api.body import parse_body
from router.api.choice import Delta
from router.api.dialect import Dialect, Writer
from router.api.errors import ApiError
from router.api.limits import MAX_CHOICES
from router.api.openai.errors import error_response
from router.api.openai.options import Options
from router.api.openai.writer import CompletionWriter, choice_fields
from router.api.query import Query

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class TextRequest(Options):
    prompt: list[str | Annotated[list[int], Field(fail_fast=True)]] = Field(fail_fast=True)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _as_batch(cls, prompt: object, validate: ValidatorFunctionWrapHandler) -> object:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        try:
            return validate(prompt if several else [prompt])
        except ValidationError:
            raise ValueError("Input should be a string, a list of token ids, or a list of either") from None


class TextWriter(CompletionWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_choice(self, choice: Delta) -> dict[str, object]:
        return choice_fields(choice, "text", choice.text)

    def _chunk_choice(self, delta: Delta) -> dict[str, object] | None:
        return choice_fields(delta, "text", delta.text) if delta.text or delta.finish else None


def _read(body: bytes, model_name: str) -> tuple[Query, Writer]:
    request = parse_body(body, TextRequest)
    if (choices := len(request.prompt) * request.n) > MAX_CHOICES:
        message = f"The number of prompts times `n` is {choices}, over the limit of {MAX_CHOICES}."
        raise ApiError(400, "invalid_value", message, "prompt")
    query = request.query(request.prompt, _DEFAULT_MAX_TOKENS)
    return query, TextWriter(model_name, request.stream_options.include_usage)


COMPLETIONS = Dialect("completions", _read, error_response)
