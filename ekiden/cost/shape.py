"""What a model's config.json says about its cost. Covers more architectures than can be run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ekiden.core.errors import EkidenError
from ekiden.models.spec import head_dim_of, max_positions_of


@dataclass(frozen=True, slots=True)
class ModelShape:
    layers: int
    hidden: int
    vocab_size: int
    max_positions: int
    attention_layers: int  # the others are recurrent
    heads: int
    kv_heads: int
    head_dim: int
    dense_weights: int  # that every token uses, the output matrix aside
    tied_embeddings: bool
    experts: int
    experts_per_token: int
    expert_weights: int  # of all experts in all layers
    state_bytes: int  # a sequence's recurrent state
    quantized: bool

    @property
    def output_weights(self) -> int:
        return self.vocab_size * self.hidden

    @property
    def weights(self) -> int:
        return self.dense_weights + self.expert_weights + self.output_weights * (2 - self.tied_embeddings)


def read_shape(folder: Path) -> ModelShape:
    path = folder / "config.json"
    try:
        outer = json.loads(path.read_bytes())
        return _shape({key: value for key, value in (outer | outer.get("text_config", {})).items() if value})
    except KeyError as error:
        raise EkidenError(f"{path}: the cost model needs the key {error}.") from None
    except (OSError, ValueError, TypeError) as error:
        raise EkidenError(f"Cannot read {path}: {error}") from None


def _shape(config: dict[str, Any]) -> ModelShape:
    if "kv_lora_rank" in config:
        raise ValueError("the cost model does not cover latent attention (kv_lora_rank)")
    layers, hidden, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
    kv_heads, head_dim = config.get("num_key_value_heads", heads), head_dim_of(config)
    recurrent_layers = config.get("layer_types", []).count("linear_attention")
    attention_layers = layers - recurrent_layers
    query_matrices = 3 if config.get("attn_output_gate") else 2  # queries, output, and perhaps a gate
    dense = attention_layers * hidden * head_dim * (query_matrices * heads + 2 * kv_heads)

    state_bytes = 0
    if recurrent_layers:
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        dense += recurrent_layers * hidden * (2 * keys + 3 * values)
        state_bytes = recurrent_layers * values * config["linear_key_head_dim"] * 4  # float32

    experts = config.get("num_experts", config.get("num_local_experts", 0))
    if experts:
        expert_width = config.get("moe_intermediate_size") or config["intermediate_size"]
        dense += layers * hidden * (experts + 3 * config.get("shared_expert_intermediate_size", 0))
    else:
        expert_width = 0
        dense += layers * hidden * 3 * config["intermediate_size"]

    return ModelShape(
        layers=layers,
        hidden=hidden,
        vocab_size=config["vocab_size"],
        max_positions=max_positions_of(config),
        attention_layers=attention_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        dense_weights=dense,
        tied_embeddings="tie_word_embeddings" in config,
        experts=experts,
        experts_per_token=config["num_experts_per_tok"] if experts else 0,
        expert_weights=layers * experts * 3 * hidden * expert_width,
        state_bytes=state_bytes,
        quantized="quantization_config" in config,
    )
