"""The sizes of an engine that the config leaves open."""

from typing import NamedTuple

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits
from ekiden.cost.shape import ModelShape


class _Defaults(NamedTuple):
    dtype: str
    page_size: int
    max_sequences: int
    max_step_tokens: int


_DEFAULTS = {
    "cpu": _Defaults("float32", 16, 32, 512),
    "gpu": _Defaults("bfloat16", 64, 128, 2048),
    "tpu": _Defaults("bfloat16", 256, 256, 2048),
}
_EXPERT_STEP_FACTOR = 4  # a step reads every expert, which takes more tokens to pay for


def engine_sizes(settings: EngineSettings, shape: ModelShape, platform: str) -> tuple[CacheLayout, Limits]:
    defaults = _DEFAULTS[platform]
    max_context = settings.max_context or shape.max_positions
    step_tokens = defaults.max_step_tokens * (_EXPERT_STEP_FACTOR if shape.experts else 1)
    step_tokens = settings.max_step_tokens or max(step_tokens, settings.max_sequences or 0)
    sequences = settings.max_sequences or min(defaults.max_sequences, step_tokens)
    dtype = defaults.dtype if settings.dtype == "auto" else settings.dtype
    page_size = settings.page_size or defaults.page_size
    if max_context > shape.max_positions:
        raise EkidenError(f"max_context is {max_context}, but the model has {shape.max_positions} positions.")
    layout = CacheLayout(shape.attention_layers, shape.kv_heads, shape.head_dim, page_size, dtype)
    return layout, Limits(max_context, sequences, step_tokens)
