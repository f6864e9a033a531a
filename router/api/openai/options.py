"""The request fields that chat and text completions share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from pydantic import Field, ValidationInfo, field_validator

from router.api.body import Fields
from router.api.limits import MAX_SAMPLES, MAX_STOP_CHARS, MAX_STOPS
from router.api.query import Prompt, Query


class StreamOptions(Fields):
    include_usage: bool = False


class Options(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        # OpenAI's own
        "audio": (),
        "echo": (False,),
        "frequency_penalty": (0,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logit_bias": ({},),
        "logprobs": (False,),
        "modalities": (["text"],),
        "presence_penalty": (0,),
        "reasoning_effort": (),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
        "verbosity": ("medium",),
        "web_search_options": (),
        # Other servers' extensions, which their clients send here too
        "add_generation_prompt": (True,),
        "add_special_tokens": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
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
        "min_p": (0,),
        "min_tokens": (0,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "regex": (),
        "repeat_penalty": (1,),
        "repetition_penalty": (1,),
        "skip_special_tokens": (True,),
        "stop_token_ids": ([],),
        "structured_outputs": ({},),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # servers differ on whether 0 or -1 keeps every token
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    best_of: int = Field(1, ge=1)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("best_of")
    @classmethod
    def _discards_nothing(cls, best_of: int, checked: ValidationInfo) -> int:
        if best_of > checked.data.get("n", 1):
            raise ValueError("Picking the best of more than `n` samples is not supported")
        return best_of

    def query(self, prompts: Sequence[Prompt], default_max_tokens: int | None) -> Query:
        return Query(
            model=self.model or None,
            prompts=prompts,
            samples=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens or default_max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=self.seed,
            stops=self.stop,
            ignore_eos=self.ignore_eos,
            stream=self.stream,
        )
