"""What a checkpoint's config.json says, checked once. Imports neither JAX nor transformers."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from ekiden.core.errors import EkidenError

Family: TypeAlias = Literal["llama", "qwen2", "qwen3"]
RopeKind: TypeAlias = Literal["default", "linear", "llama3", "yarn"]
_Json: TypeAlias = dict[str, Any]

_ARCHITECTURES: dict[str, Family] = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}


@dataclass(frozen=True, slots=True)
class Rope:
    """Rotary position embedding. A kind ignores the fields that are not marked for it."""

    theta: float
    kind: RopeKind = "default"
    factor: float = 1.0  # linear, llama3, yarn
    original_positions: int = 0  # llama3, yarn: the context that the model was first trained on
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn: round the ramp's ends to whole dimensions
    attention_factor: float = 1.0  # multiplies cos and sin; 1 for every kind but yarn


@dataclass(frozen=True, slots=True)
class ModelSpec:
    family: Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab_size: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    stop_tokens: frozenset[int]


def read_spec(folder: Path) -> ModelSpec:
    """Describe the model in `folder`, or refuse it by naming what Ekiden would compute wrongly."""
    path = folder / "config.json"
    config = _read_json(path)
    try:
        return _spec(config, read_stop_tokens(folder))
    except KeyError as error:
        raise EkidenError(f"{path}: the key {error} is missing.") from error
    except (ValueError, TypeError) as error:
        raise EkidenError(f"{path}: {error}.") from error


def read_stop_tokens(folder: Path) -> frozenset[int]:
    paths = (folder / "config.json", folder / "generation_config.json")
    return frozenset().union(*(_end_tokens(_read_json(path)) for path in paths if path.exists()))


def head_dim_of(config: _Json) -> int:
    is_qwen3 = _ARCHITECTURES.get(_architecture(config)) == "qwen3"
    usual = 128 if is_qwen3 else _size(config, "hidden_size") // _size(config, "num_attention_heads")
    return _size(config, "head_dim", usual)


def _read_json(path: Path) -> _Json:
    try:
        return _without_nulls(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EkidenError(f"Cannot read {path}: {error}") from error


def _without_nulls(fields: _Json) -> _Json:
    """In these files, null means the same as leaving the key out."""
    return {key: value for key, value in dict(fields).items() if value is not None}


def _spec(config: _Json, stop_tokens: frozenset[int]) -> ModelSpec:
    family = _family(config)
    _refuse_unsupported_options(config, family)
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    rope = _rope(config)
    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    return ModelSpec(
        family=family,
        layers=_size(config, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim_of(config),
        ffn=_size(config, "intermediate_size"),
        vocab_size=_size(config, "vocab_size"),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        stop_tokens=stop_tokens,
    )


def _size(fields: _Json, key: str, default: int | None = None) -> int:
    value = fields[key] if default is None else fields.get(key, default)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} must be a positive whole number, not {value!r}")
    return value


def _unsupported(what: str, supported: str) -> ValueError:
    return ValueError(f"{what} is not supported. Ekiden supports {supported}")


def _architecture(config: _Json) -> str:
    by_type = [name for name, family in _ARCHITECTURES.items() if family == config.get("model_type")]
    return str((config.get("architectures") or by_type or [config.get("model_type")])[0])


def _family(config: _Json) -> Family:
    name = _architecture(config)
    if name not in _ARCHITECTURES:
        raise _unsupported(f"the architecture {name}", ", ".join(_ARCHITECTURES))
    return _ARCHITECTURES[name]


def _refuse_unsupported_options(config: _Json, family: Family) -> None:
    if quantization := config.get("quantization_config"):
        method = dict(quantization).get("quant_method", "unnamed")
        raise _unsupported(f"quantization_config ({method})", "float32, float16 and bfloat16 weights")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise _unsupported(f"the activation {activation}", "silu")
    if family != "llama" and config.get("use_sliding_window"):
        # Without layer_types, the window applies from layer max_window_layers upwards.
        windowed = config.get("max_window_layers", 28) < config["num_hidden_layers"]
        if "sliding_attention" in config["layer_types"] if "layer_types" in config else windowed:
            raise _unsupported("sliding-window attention (use_sliding_window)", "full attention")


def max_positions_of(config: _Json) -> int:
    """Qwen's instructions for long contexts add YaRN and leave max_position_embeddings as it was."""
    kind, given, original = _rope_keys(config)
    stretched = int(original * float(given.get("factor", 1))) if kind == "yarn" else 0
    return max(_size(config, "max_position_embeddings"), stretched)


def _rope_keys(config: _Json) -> tuple[str, _Json, int]:
    """The kind of scaling, its keys, and the context that the model was first trained on."""
    given = _without_nulls(config.get("rope_scaling") or config.get("rope_parameters") or {})
    positions = _size(config, "max_position_embeddings")
    original = _size(given | config, "original_max_position_embeddings", positions)
    return str(given.get("rope_type", given.get("type", "default"))), given, original


def _rope(config: _Json) -> Rope:
    kind, given, original = _rope_keys(config)
    if (config | given).get("partial_rotary_factor", 1) != 1:
        raise _unsupported("partial_rotary_factor", "RoPE over whole heads")
    theta = float((config | given).get("rope_theta", 10_000))
    match kind:
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, "linear", float(given["factor"]))
        case "llama3":
            low, high = float(given["low_freq_factor"]), float(given["high_freq_factor"])
            return Rope(theta, "llama3", float(given["factor"]), original, low, high)
        case "yarn":
            factor = float(given.get("factor", max_positions_of(config) / original))
            return Rope(
                theta,
                "yarn",
                factor,
                original,
                beta_fast=float(given.get("beta_fast") or 32),
                beta_slow=float(given.get("beta_slow") or 1),
                truncate=bool(given.get("truncate", True)),
                attention_factor=_yarn_attention_factor(given, factor),
            )
        case other:
            raise _unsupported(f"the RoPE kind {other}", ", ".join(get_args(RopeKind)))


def _yarn_attention_factor(given: _Json, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if "attention_factor" in given:
        return float(given["attention_factor"])
    if given.get("mscale") and given.get("mscale_all_dim"):
        return gain(given["mscale"]) / gain(given["mscale_all_dim"])
    return gain(1)


def _end_tokens(fields: _Json) -> frozenset[int]:
    ids = fields.get("eos_token_id", [])
    return frozenset(map(int, ids if isinstance(ids, list) else [ids]))
