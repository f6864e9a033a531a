"""The one request that every API is translated to, and the jobs that it becomes."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ekiden.core.request import Sampling, Tokens
from router.generation import Job
from router.text.conversation import Conversation
from router.text.model_text import ModelText

_SEED_BITS = 64
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd and large: the samples of seed 1 are not those of seed 0
_MIN_TEMPERATURE = 1e-5  # dividing float32 logits by less can overflow


Prompt: TypeAlias = Conversation | str | list[int]


@dataclass(frozen=True, slots=True)
class Query:
    model: str | None  # None takes the served one
    prompts: Sequence[Prompt] = field(repr=False)
    samples: int  # of each prompt
    max_tokens: int | None  # None runs to the end of the context
    temperature: float
    top_p: float
    top_k: int  # 0 keeps every token
    seed: int | None
    stops: Sequence[str] = field(repr=False)
    ignore_eos: bool
    stream: bool

    @property
    def continues_text(self) -> bool:
        return not isinstance(self.prompts[0], Conversation)


def make_jobs(query: Query, text: ModelText, max_context: int, tenant: str) -> list[Job]:
    """One job a choice, the samples of each prompt side by side. Raises `PromptError`."""
    stop_tokens = frozenset() if query.ignore_eos else text.stop_tokens
    jobs = []
    for prompt in query.prompts:
        tokens = _tokenize(prompt, text, max_context, tenant)
        max_tokens = min(query.max_tokens or max_context, max_context - len(tokens))
        for sample in range(query.samples):
            jobs.append(
                Job(tokens, max_tokens, _sampling(query, sample, text.vocab_size), stop_tokens, tenant)
            )
    return jobs


def _tokenize(prompt: Prompt, text: ModelText, max_context: int, tenant: str) -> Tokens:
    if isinstance(prompt, Conversation):
        return text.chat_prompt(prompt, max_context, tenant).tokens
    if isinstance(prompt, str):
        return text.text_prompt(prompt, max_context).tokens
    return text.token_prompt(prompt, max_context).tokens


def _sampling(query: Query, sample: int, vocab_size: int) -> Sampling:
    if query.temperature < _MIN_TEMPERATURE or query.top_p == 0:
        return Sampling(temperature=0.0)
    seed = secrets.randbits(_SEED_BITS) if query.seed is None else query.seed
    return Sampling(
        temperature=query.temperature,
        top_p=query.top_p,
        top_k=query.top_k if query.top_k < vocab_size else 0,
        seed=(seed + sample * _SEED_STRIDE) % 2**_SEED_BITS,
    )
