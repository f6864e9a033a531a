"""What config.json says about rotary position embedding, in either of its spellings."""

import math
from dataclasses import dataclass, replace

from ekiden.models.fields import Json, size_of, without_nulls

ROPE_KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, slots=True)
class Rope:
    """A kind ignores the fields that are not marked for it.

    Qwen3.5 turns each pair by a token's time, height or width. In text the three are the same.
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0  # linear, llama3, yarn
    original_positions: int = 0  # llama3, yarn: the context that the model was first trained on
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn: round the ramp's ends to whole dimensions
    attention_factor: float = 1.0  # multiplies cos and sin; 1 for every kind but yarn
    share: float = 1.0  # of a head, from its start, that is turned


def max_positions_of(config: Json) -> int:
    """Qwen's instructions for long contexts add YaRN and leave max_position_embeddings as it was."""
    kind, given, original = _rope_keys(config)
    stretched = int(original * float(given.get("factor", 1))) if kind == "yarn" else 0
    return max(size_of(config, "max_position_embeddings"), stretched)


def rope_of(config: Json) -> Rope:
    kind, given, original = _rope_keys(config)
    either = config | given
    rope = Rope(
        float(either.get("rope_theta", 10_000)), kind, share=float(either.get("partial_rotary_factor", 1))
    )
    match kind:
        case "linear":
            return replace(rope, factor=float(given["factor"]))
        case "llama3":
            return replace(
                rope,
                factor=float(given["factor"]),
                original_positions=original,
                low_freq_factor=float(given["low_freq_factor"]),
                high_freq_factor=float(given["high_freq_factor"]),
            )
        case "yarn":
            factor = float(given.get("factor", max_positions_of(config) / original))
            return replace(
                rope,
                factor=factor,
                original_positions=original,
                beta_fast=float(given.get("beta_fast") or 32),
                beta_slow=float(given.get("beta_slow") or 1),
                truncate=bool(given.get("truncate", True)),
                attention_factor=_yarn_attention_factor(given, factor),
            )
    return rope


def _rope_keys(config: Json) -> tuple[str, Json, int]:
    """The kind of scaling, its keys, and the context that the model was first trained on."""
    given = without_nulls(config.get("rope_scaling") or config.get("rope_parameters") or {})
    positions = size_of(config, "max_position_embeddings")
    original = size_of(given | config, "original_max_position_embeddings", positions)
    return str(given.get("rope_type", given.get("type", "default"))), given, original


def _yarn_attention_factor(given: Json, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if "attention_factor" in given:
        return float(given["attention_factor"])
    if given.get("mscale") and given.get("mscale_all_dim"):
        return gain(given["mscale"]) / gain(given["mscale_all_dim"])
    return gain(1)
