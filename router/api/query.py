"""The one request that every API is translated to, and the jobs that it becomes."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ekiden.core.request import Sampling
from router.api.body import invalid
from router.api.limits import MAX_LOGPROBS
from router.generation import Job
from router.text.conversation import Conversation
from router.text.model_text import ModelText, Prompt

_SEED_BITS = 64
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd and large: the samples of seed 1 are not those of seed 0
_MIN_TEMPERATURE = 1e-5  # dividing float32 logits by less can overflow
_GREEDY = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}

Source: TypeAlias = Conversation | str | list[int]
"""What a prompt is made from."""


@dataclass(frozen=True, slots=True)
class Query:
    model: str | None  # None takes the served one
    sources: Sequence[Source] = field(repr=False)
    samples: int  # of each prompt
    max_tokens: int | None  # None runs to the end of the context
    min_tokens: int
    sampling: Mapping[str, float]  # fields of `Sampling`; those that are left out take the model's defaults
    logit_bias: Mapping[int, float]
    seed: int | None
    top_logprobs: int | None  # None asks for no log-probabilities
    stops: Sequence[str] = field(repr=False)
    ignore_eos: bool
    stream: bool

    @property
    def has_schemas(self) -> bool:
        first = self.sources[0]
        return isinstance(first, Conversation) and (bool(first.tools) or first.reply_schema is not None)


def make_jobs(query: Query, text: ModelText, max_context: int, tenant: str) -> list[tuple[Job, Prompt]]:
    """One job a choice, the samples of each prompt side by side. Raises `PromptError` or `ApiError`."""
    stop_tokens = frozenset() if query.ignore_eos else text.stop_tokens
    sampling = _sampling(query, text)
    jobs: list[tuple[Job, Prompt]] = []
    for source in query.sources:
        prompt = _prompt(source, text, max_context, tenant)
        if prompt.grammar and (query.ignore_eos or query.min_tokens):
            problem = "A reply that must fit a schema or call a tool has to end where that ends"
            raise invalid("ignore_eos" if query.ignore_eos else "min_tokens", problem)
        max_tokens = min(query.max_tokens or max_context, max_context - len(prompt.tokens))
        for sample in range(query.samples):
            job = Job(
                prompt.tokens,
                max_tokens,
                _seeded(sampling, query.seed, sample),
                stop_tokens,
                tenant,
                follows=bool(jobs),
                min_tokens=min(query.min_tokens, max_tokens),
                grammar=prompt.grammar,
                lasting_tokens=prompt.lasting_tokens,
                settled_tokens=prompt.settled_tokens,
                chain=prompt.chain,
            )
            jobs.append((job, prompt))
    if query.top_logprobs is not None and len(jobs) > 1:
        _check_logprobs(sum(job.max_tokens for job, _ in jobs) * (1 + query.top_logprobs))
    return jobs


def _prompt(source: Source, text: ModelText, max_context: int, tenant: str) -> Prompt:
    if isinstance(source, Conversation):
        return text.chat_prompt(source, max_context, tenant)
    if isinstance(source, str):
        return text.text_prompt(source, max_context)
    return text.token_prompt(source, max_context)


def _check_logprobs(count: int) -> None:
    if count > MAX_LOGPROBS:
        problem = f"The choices could have {count} log-probabilities, over the limit of {MAX_LOGPROBS}"
        raise invalid("logprobs", f"{problem}. Set a lower `max_tokens` or `n`, or ask for fewer a token")


def _sampling(query: Query, text: ModelText) -> Sampling:
    if (token := max(query.logit_bias, default=0)) >= text.vocab_size:
        raise invalid("logit_bias", f"Token id {token} is outside the vocabulary, 0 to {text.vocab_size - 1}")
    fields: dict[str, Any] = {"temperature": 1.0, **text.sampling_defaults, **query.sampling}
    if fields["temperature"] < _MIN_TEMPERATURE or fields.get("top_p") == 0:
        fields |= _GREEDY
    if not 0 < fields.get("top_k", 0) < text.vocab_size:
        fields["top_k"] = 0
    bias = tuple(sorted((token, bias) for token, bias in query.logit_bias.items() if bias))
    return Sampling(**fields, logit_bias=bias, top_logprobs=query.top_logprobs)


def _seeded(sampling: Sampling, seed: int | None, sample: int) -> Sampling:
    if not sampling.temperature:
        return sampling
    seed = secrets.randbits(_SEED_BITS) if seed is None else seed
    return replace(sampling, seed=(seed + sample * _SEED_STRIDE) % 2**_SEED_BITS)
