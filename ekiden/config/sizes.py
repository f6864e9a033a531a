"""The sizes of an engine that the config leaves open."""

from typing import NamedTuple

from ekiden.core.errors import EkidenError
from ekiden.core.layout import CacheLayout, StateLayout
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits
from ekiden.cost.hardware import PROFILES
from ekiden.cost.shape import ModelShape

FP8 = "float8_e4m3fn"


class _Defaults(NamedTuple):
    dtype: str
    page_size: int
    sequences: int  # of a rank
    step_tokens: int  # of a rank
    expert_step_tokens: int  # of all ranks: a step reads every expert, which takes more tokens to pay for


_DEFAULTS = {
    "cpu": _Defaults("float32", 16, 32, 512, 512),
    "gpu": _Defaults("bfloat16", 64, 128, 2048, 8192),
    "tpu": _Defaults("bfloat16", 256, 256, 2048, 8192),
}
# What the slots' recurrent state may take, since it is set aside whether or not they are in use.
_STATE_SHARE = 1 / 8  # of an accelerator's memory
_CPU_STATE_BYTES = 1 << 29
_MAX_GUESSES = 15
_HEAD_GUESSES = 3


def compute_dtype(settings: EngineSettings, platform: str) -> str:
    """Of the activations, and of all that is not stored in a narrower type."""
    return _DEFAULTS[platform].dtype if settings.dtype == "auto" else settings.dtype


def uses_head(settings: EngineSettings, shape: ModelShape) -> bool:
    """The head has a layer in every page, so this depends on nothing in which two pools may differ."""
    if settings.speculation == "mtp" and not shape.head_weights:
        raise EkidenError(
            f"speculation is mtp, but {settings.model} has no prediction head that Ekiden can use. It needs "
            "a Qwen3.5 model with `mtp_num_hidden_layers: 1` and shared embeddings. Set `speculation: auto`."
        )
    return settings.speculation in ("auto", "mtp") and shape.head_weights > 0


def engine_sizes(settings: EngineSettings, shape: ModelShape, platform: str) -> tuple[CacheLayout, Limits]:
    """On an accelerator, `settings.hardware` must be resolved."""
    defaults, ranks = _DEFAULTS[platform], settings.data_parallel
    max_context = settings.max_context or shape.max_positions
    if max_context > shape.max_positions:
        raise EkidenError(f"max_context is {max_context}, but the model has {shape.max_positions} positions.")
    layout = _layout(settings, shape, platform)

    step_tokens = defaults.step_tokens
    if shape.experts:
        step_tokens = max(defaults.expert_step_tokens // ranks, step_tokens // 2)
    step_tokens = settings.max_step_tokens or max(step_tokens, (settings.max_sequences or 0) // ranks)
    slots = min(defaults.sequences, step_tokens)
    if layout.state:
        slots = min(slots, _affordable_slots(settings, layout.state, platform))
    guesses = _MAX_GUESSES if settings.speculation != "none" and step_tokens > _MAX_GUESSES else 0
    head_guesses = min(guesses, _HEAD_GUESSES) if uses_head(settings, shape) else 0
    sequences = settings.max_sequences or slots * ranks
    return layout, Limits(max_context, sequences, step_tokens, ranks, guesses, head_guesses)


def _layout(settings: EngineSettings, shape: ModelShape, platform: str) -> CacheLayout:
    dtype, state = compute_dtype(settings, platform), None
    if sizes := shape.recurrence:
        state = StateLayout(
            layers=len(sizes.layers),
            key_heads=sizes.key_heads,
            value_heads=sizes.value_heads,
            key_dim=sizes.key_dim,
            value_dim=sizes.value_dim,
            taps=sizes.window - 1,
            dtype="float32" if settings.state_dtype == "auto" else settings.state_dtype,
            taps_dtype=dtype,
        )
    page_size = settings.page_size or _DEFAULTS[platform].page_size
    kv_dtype = FP8 if settings.kv_dtype == "fp8" else dtype
    layers = shape.attention_layers + uses_head(settings, shape)
    return CacheLayout(layers, shape.kv_heads, shape.head_dim, page_size, kv_dtype, state)


def _affordable_slots(settings: EngineSettings, state: StateLayout, platform: str) -> int:
    """Of one rank. A power of two, as the shapes for decoding are."""
    room_bytes: float = _CPU_STATE_BYTES
    if platform != "cpu":
        profile = PROFILES[settings.hardware]
        room_bytes = profile.memory_bytes / profile.devices_per_chip * settings.tensor_parallel * _STATE_SHARE
    return 1 << max(0, int(room_bytes // state.bytes).bit_length() - 1)
