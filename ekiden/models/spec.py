"""The one reader of a checkpoint's config.json. Imports neither JAX nor transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ekiden.core.errors import EkidenError
from ekiden.models.fields import Json, read_json, size_of
from ekiden.models.rope_spec import ROPE_KINDS, Rope, max_positions_of, rope_of

_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
}
_QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
# What transformers takes for granted in a family, where that differs from Llama.
_DEFAULTS: dict[str, Json] = {"qwen3": {"head_dim": 128}, "qwen3_5": _QWEN3_5, "qwen3_5_moe": _QWEN3_5}
_LAYER_TYPES = ("full_attention", "linear_attention")


class Recurrence(NamedTuple):
    """The layers of Gated DeltaNet, which keep a state of fixed size in place of keys and values."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    window: int  # of the convolution, the token itself included


class Experts(NamedTuple):
    layers: tuple[int, ...]  # the others have a plain feed-forward
    total: int
    per_token: int
    width: int
    shared_width: int  # of the expert that every token uses; 0 if there is none
    normalised: bool  # whether a token's weights are made to add up to 1


@dataclass(frozen=True, slots=True)
class ModelSpec:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # 0 if every layer has experts
    vocab_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    gated_attention: bool = False  # each query head comes with a gate for its output
    centred_norms: bool = False  # norms scale by 1 + weight
    recurrence: Recurrence | None = None
    experts: Experts | None = None
    prediction_head: bool = False  # config.json declares one, of the published kind
    quantized: bool = False
    scale_block: tuple[int, ...] = ()  # the outputs and inputs of an FP8 matrix that share a scale
    stop_tokens: frozenset[int] = frozenset()

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return self.recurrence.layers if self.recurrence else ()

    @property
    def attention_layers(self) -> int:
        return self.layers - len(self.recurrent_layers)

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return self.experts.layers if self.experts else ()


def read_spec(folder: Path, *, on_paper: bool = False) -> ModelSpec:
    """Describe the model in `folder`, or refuse it by naming what Ekiden would compute wrongly.

    A model `on_paper` is only priced, so it need not be one that can be run.
    """
    path = folder / "config.json"
    config = read_json(path)
    try:
        family = _ARCHITECTURES.get(_architecture(config), "")
        config = _DEFAULTS.get(family, {}) | config
        for what, supported in [] if on_paper else _unsupported(config, family):
            raise ValueError(f"{what} is not supported. Ekiden supports {supported}")
        return _spec(config, family, read_stop_tokens(folder))
    except KeyError as error:
        raise EkidenError(f"{path}: the key {error} is missing.") from error
    except (ValueError, TypeError) as error:
        raise EkidenError(f"{path}: {error}.") from error


def read_stop_tokens(folder: Path) -> frozenset[int]:
    paths = (folder / "config.json", folder / "generation_config.json")
    return frozenset().union(*(_end_tokens(read_json(path)) for path in paths if path.exists()))


def _end_tokens(fields: Json) -> frozenset[int]:
    ids = fields.get("eos_token_id", [])
    return frozenset(map(int, ids if isinstance(ids, list) else [ids]))


def _architecture(config: Json) -> str:
    model_type = str(config.get("model_type")).removesuffix("_text")
    by_type = [name for name, family in _ARCHITECTURES.items() if family == model_type]
    return str((config.get("architectures") or by_type or [model_type])[0])


def _spec(config: Json, family: str, stop_tokens: frozenset[int]) -> ModelSpec:
    if "kv_lora_rank" in config:
        raise ValueError("latent attention (kv_lora_rank) is not supported")
    layers, hidden = size_of(config, "num_hidden_layers"), size_of(config, "hidden_size")
    heads = size_of(config, "num_attention_heads")
    kv_heads = size_of(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    is_qwen3_5 = family.startswith("qwen3_5")
    experts = _experts(config, layers, normalised=is_qwen3_5 or bool(config.get("norm_topk_prob")))
    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    quantization = dict(config.get("quantization_config", {}))
    return ModelSpec(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size_of(config, "head_dim", hidden // heads),
        ffn=0 if experts and len(experts.layers) == layers else size_of(config, "intermediate_size"),
        vocab_size=size_of(config, "vocab_size"),
        max_positions=max_positions_of(config),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope_of(config),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family.startswith("qwen3"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        gated_attention=is_qwen3_5 or (not family and bool(config.get("attn_output_gate"))),
        centred_norms=is_qwen3_5,
        recurrence=_recurrence(config, layers, kv_heads),
        experts=experts,
        prediction_head=(is_qwen3_5 or not family)
        and config.get("mtp_num_hidden_layers") == 1
        and not config.get("mtp_use_dedicated_embeddings"),
        quantized=bool(quantization),
        scale_block=tuple(quantization.get("weight_block_size") or ()),
        stop_tokens=stop_tokens,
    )


def _recurrence(config: Json, layers: int, kv_heads: int) -> Recurrence | None:
    interval = size_of(config, "full_attention_interval", 1)
    types = config.get("layer_types", [_LAYER_TYPES[(index + 1) % interval > 0] for index in range(layers)])
    recurrent = tuple(index for index, kind in enumerate(types) if kind == "linear_attention")
    if not recurrent:
        return None
    if len(types) != layers or len(recurrent) == layers:
        raise ValueError(f"layer_types must name {layers} layers, at least one of them full_attention")
    key_heads, value_heads = (size_of(config, f"linear_num_{part}_heads") for part in ("key", "value"))
    if value_heads % key_heads or key_heads % kv_heads:
        raise ValueError(
            f"each of linear_num_value_heads ({value_heads}), linear_num_key_heads ({key_heads}) and "
            f"num_key_value_heads ({kv_heads}) must be a multiple of the next"
        )
    key_dim, value_dim = (size_of(config, f"linear_{part}_head_dim") for part in ("key", "value"))
    window = size_of(config, "linear_conv_kernel_dim", 4)
    return Recurrence(recurrent, key_heads, value_heads, key_dim, value_dim, window)


def _experts(config: Json, layers: int, *, normalised: bool) -> Experts | None:
    key = next((key for key in ("num_experts", "num_local_experts") if config.get(key)), None)
    step, plain = size_of(config, "decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    sparse = tuple(index for index in range(step - 1, layers, step) if index not in plain)
    if key is None or not sparse:
        return None
    total, per_token = size_of(config, key), size_of(config, "num_experts_per_tok")
    if per_token > total:
        raise ValueError(f"a token cannot choose {per_token} of {total} experts")
    width = size_of(config, "moe_intermediate_size", config.get("intermediate_size"))
    shared_width = int(config.get("shared_expert_intermediate_size", 0))
    return Experts(sparse, total, per_token, width, shared_width, normalised)


def _unsupported(config: Json, family: str) -> Iterator[tuple[str, str]]:
    """Each thing in the config that cannot be run, and what can."""
    if not family:
        yield f"the architecture {_architecture(config)}", ", ".join(_ARCHITECTURES)
    if quantization := dict(config.get("quantization_config", {})):
        supported = "float32, float16 and bfloat16 weights, and FP8 (e4m3) with a scale for each block"
        block = quantization.get("weight_block_size") or ()
        if (method := quantization.get("quant_method", "unnamed")) != "fp8":
            yield f"quantization_config ({method})", supported
        if (form := quantization.get("fmt", "e4m3")) != "e4m3":
            yield f"quantization_config (fp8 as {form})", supported
        if [isinstance(side, int) and side > 0 for side in block] != [True, True]:
            yield "quantization_config (fp8 without two sizes in weight_block_size)", supported
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        yield f"the activation {activation}", "silu"
    if family != "llama" and config.get("use_sliding_window"):
        # Without layer_types, the window applies from layer max_window_layers upwards, or to all.
        first = 0 if family == "qwen3_moe" else config.get("max_window_layers", 28)
        windowed = first < config["num_hidden_layers"]
        if "sliding_attention" in config["layer_types"] if "layer_types" in config else windowed:
            yield "sliding-window attention (use_sliding_window)", "full attention"
    for kind in sorted(set(config.get("layer_types", [])) - set(_LAYER_TYPES)):
        yield f"the layer type {kind}", " and ".join(_LAYER_TYPES)
    rope = rope_of(config)
    if rope.kind not in ROPE_KINDS:
        yield f"the RoPE kind {rope.kind}", ", ".join(ROPE_KINDS)
    if not (0 < rope.share < 1 and family.startswith("qwen3_5")) and rope.share != 1:
        yield f"a partial_rotary_factor of {rope.share}", "one below 1 in Qwen3.5 only"
