"""Tiny seeded checkpoints of each family, laid out as published ones are.

After a change to a config, run scripts/write_references.py.
"""

import itertools
import json

from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.weights import CONTROL_TOKENS, seeded_weights

VOCAB_SIZE = 384
STOP_TOKENS = frozenset({0, 2})

_SHARED = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_HYBRID = _SHARED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "torch_dtype": "bfloat16",
}
_HYBRID_EXPERTS = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "text_config": {key: value for key, value in _HYBRID.items() if key != "intermediate_size"}
    | _EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "shared_expert_intermediate_size": 96,
    },
}
CONFIGS = {
    "llama": _SHARED
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "tie_word_embeddings": False,
        "rope_theta": 10_000.0,
        # So short a first context puts some frequencies in each of the three bands.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": _SHARED
    | {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "rope_theta": 1_000.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        "use_sliding_window": False,
        "sliding_window": 16,
    },
    "qwen3": _SHARED
    | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "tie_word_embeddings": False,
        "head_dim": 32,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0},
        "torch_dtype": "bfloat16",
    },
    "qwen3_moe": _SHARED
    | _EXPERTS
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "tie_word_embeddings": False,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "head_dim": 32,
        "rope_theta": 50_000.0,
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _HYBRID | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    },
    "qwen3_5_moe": _HYBRID_EXPERTS,
    "qwen3_5_moe_fp8": _HYBRID_EXPERTS
    | {
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [16, 32],  # which most shardings cut
            "modules_to_not_convert": [
                "lm_head",
                "model.language_model.layers.1.self_attn.o_proj",
                *(f"model.language_model.layers.{n}.linear_attn.in_proj_{x}" for n in (0, 2) for x in "ab"),
            ],
        },
    },
}
FAMILIES = tuple(CONFIGS)

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_checkpoint(family, folder, seed=0):
    """Fill `folder` with a model that `ekiden serve` can serve, and return it.

    The references are for seed 0. Another seed gives other weights of the same shapes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", CONFIGS[family])
    _write_json(folder / "generation_config.json", {"eos_token_id": sorted(STOP_TOKENS)})
    _write_tokenizer(folder)
    weights = seeded_weights(CONFIGS[family], seed)
    if family == "llama":
        _write_shards(folder, weights)
    else:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _write_shards(folder, weights):
    """Tensors alternate between two files, so that neither holds a whole layer."""
    files = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    weight_map = dict(zip(weights, itertools.cycle(files)))
    for file in files:
        shard = {name: value for name, value in weights.items() if weight_map[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    metadata = {"total_size": sum(value.nbytes for value in weights.values())}
    _write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})


def _write_tokenizer(folder):
    """Byte-level BPE: the control tokens, every byte, then pairs of common letters. Ġ is a space."""
    singles = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = list(itertools.product("Ġetaoinshrdl", "etaoinshrdl"))[: VOCAB_SIZE - len(singles)]
    vocab = {token: index for index, token in enumerate(singles + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "chat_template": _CHAT_TEMPLATE,
        },
    )


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2))
