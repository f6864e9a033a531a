"""The request fields that mean the same in every API."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field

from ekiden.core.request import MAX_BIASED_TOKENS
from router.api.body import Fields, JsonObject, invalid
from router.api.limits import MAX_STOP_CHARS, MAX_STOPS
from router.api.query import Query, Source

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop: TypeAlias = Annotated[str, Field(max_length=MAX_STOP_CHARS)]
Stops: TypeAlias = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_TokenId: TypeAlias = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias: TypeAlias = Annotated[float, Field(ge=-100, le=100)]

_WITH_MODEL_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class Options(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        # Other servers' extensions, which their clients send here too.
        "add_special_tokens": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "chat_template": (),
        "documents": ([],),
        "ebnf": (),
        "enable_thinking": (),
        "grammar": ("",),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "json_schema": (),
        "length_penalty": (1,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "regex": (),
        "repeat_penalty": (1,),
        "skip_special_tokens": (True,),
        "stop_token_ids": ([],),
        "structured_outputs": ({},),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
        # One API's fields, which a client that was moved to another may still send.
        "instructions": ("",),
        "logprobs": (False,),
        "max_completion_tokens": (),
        "max_output_tokens": (),
        "max_tokens": (),
        "n": (1,),
        "response_format": ({"type": "text"},),
        "stop": ("", []),
        "stop_sequences": ([],),
        "system": ("", []),
        "tools": ([],),
    }

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # servers differ on whether 0 or -1 keeps every token
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[_TokenId, _Bias] = Field({}, max_length=MAX_BIASED_TOKENS, fail_fast=True)
    seed: int | None = None
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    chat_template_kwargs: JsonObject = Field({})

    def template_arguments(self, effort: Effort | None, thinks: bool | None = None) -> JsonObject:
        """With neither an effort nor a word on thinking, the template's own default holds."""
        arguments: JsonObject = {}
        if thinks is not None or effort:
            arguments["enable_thinking"] = effort != "none" if thinks is None else thinks
        if effort and effort != "none":
            arguments["reasoning_effort"] = effort
        given = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        return arguments | given

    def query(
        self,
        sources: Sequence[Source],
        max_tokens: int | None,
        *,
        stops: Sequence[str] = (),
        samples: int = 1,
        top_logprobs: int | None = None,
    ) -> Query:
        if max_tokens and self.min_tokens > max_tokens:
            raise invalid("min_tokens", "Input should be at most the reply's limit of tokens")
        return Query(
            model=self.model or None,
            sources=sources,
            samples=samples,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            sampling={
                name: value for name in _WITH_MODEL_DEFAULTS if (value := getattr(self, name)) is not None
            },
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            top_logprobs=top_logprobs,
            stops=stops,
            ignore_eos=self.ignore_eos,
            stream=self.stream,
        )
