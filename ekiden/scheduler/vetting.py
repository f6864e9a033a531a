"""JAX clamps an index that is out of range, so a request with one must be stopped before it runs."""

import numpy as np

from ekiden.core.request import MAX_BIASED_TOKENS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Request
from ekiden.core.runner import RunnerInfo


def problem_of(request: Request, info: RunnerInfo) -> str | None:
    length, max_context = len(request.tokens), info.limits.max_context
    if not 0 < length < request.max_length <= max_context:
        return f"cannot go from {length} tokens to {request.max_length} in a context of {max_context}"
    vocab_size = info.identity.vocab_size
    biased = [token for token, _ in request.sampling.logit_bias]
    banned = list(request.stop_tokens) if request.min_length > length else []
    named = all(0 <= token < vocab_size for token in biased + banned)
    if not named or np.frombuffer(request.tokens, np.uint32).max() >= vocab_size:
        return f"token ids must be from 0 to {vocab_size - 1}"
    if len(biased) > MAX_BIASED_TOKENS or len(banned) > MAX_STOP_TOKENS:
        return f"the limits are {MAX_BIASED_TOKENS} biased tokens and {MAX_STOP_TOKENS} stop tokens"
    if (request.sampling.top_logprobs or 0) > MAX_TOP_LOGPROBS:
        return f"the limit of top_logprobs is {MAX_TOP_LOGPROBS}"
    return None
