"""What a worker is asked to generate."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Tokens: TypeAlias = "array[int]"
"""Token ids as int32s, which hash, slice and cross the wire without a Python object each."""

MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024
MAX_STOP_TOKENS = 64


def token_array(ids: Iterable[int] | bytes = ()) -> Tokens:
    return array("i", ids)


@dataclass(frozen=True, slots=True)
class Sampling:
    """A draw depends only on these, the logits and the tokens before it, so a request can move."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # 64 bits, unsigned
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: tuple[tuple[int, float], ...] = ()  # distinct tokens, and what is added; minus infinity bans
    top_logprobs: int | None = None  # None asks for no `Logprobs` at all

    @property
    def penalises(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


class Logprobs(NamedTuple):
    """At one position, as the model gives them: before temperature, penalties, bias or grammar."""

    chosen: float
    top_tokens: Sequence[int]  # likeliest first
    top: Sequence[float]


@dataclass(frozen=True, slots=True)
class Pace:
    """When a request's tokens are wanted. Times are relative, since hosts' clocks differ."""

    due_s: float = math.inf  # until the next token; below zero if that is late
    tpot_s: float = math.inf  # each token after that is due this much later
    generated: int = 0  # tokens that the client has had
    short_reply: int = 64  # tokens; few replies end sooner, so a stream may be behind until then
    batch: bool = False  # it runs only on capacity that nothing else wants


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    tokens: Tokens = field(repr=False)  # the prompt, then whatever other workers have generated
    max_length: int  # generation ends when the sequence has this many tokens
    sampling: Sampling
    stop_tokens: frozenset[int]
    hash_seed: bytes  # the root of the page hash chain
    page_hashes: tuple[bytes, ...] = ()  # the start of that chain, where the router has it already
    pace: Pace = Pace()  # `generated` says where the prompt ends
    min_length: int = 0  # no stop token is drawn until the sequence has this many tokens
    grammar: str = field(default="", repr=False)  # in llguidance's form, for all that follows the prompt
    lasting_tokens: int = 0  # how many of the first tokens the conversation's next prompt should begin with
    settled_tokens: int = 0  # and how many, if fewer, its prompts should once the user speaks again
