"""The sizes in some published models' config.json."""

import json

from ekiden.models.spec import read_spec


def _sizes(model_type, layers, hidden, heads, kv_heads, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


def _experts(total, per_token, width, shared=0):
    return {
        "num_experts": total,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared,
        "norm_topk_prob": True,
    }


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_LLAMA = {"vocab_size": 128_256, "max_position_embeddings": 131_072, "intermediate_size": 14_336}
_QWEN3 = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
_QWEN3_5 = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
}
PUBLISHED = {
    "Meta-Llama-3.1-8B": _sizes("llama", 32, 4096, 32, 8) | _LLAMA,
    "Qwen3-8B": _sizes("qwen3", 36, 4096, 32, 8, intermediate_size=12_288) | _QWEN3,
    "Qwen3-32B": _sizes("qwen3", 64, 5120, 64, 8, intermediate_size=25_600) | _QWEN3,
    "Qwen3-235B-A22B-FP8": _sizes("qwen3_moe", 94, 4096, 64, 4) | _experts(128, 8, 1536) | _QWEN3 | FP8,
    "Qwen3-Coder-480B-A35B-Instruct": _QWEN3
    | _sizes("qwen3_moe", 62, 6144, 96, 8, max_position_embeddings=262_144)
    | _experts(160, 8, 2560),
    "Qwen3.5-27B": _QWEN3_5
    | _sizes("qwen3_5", 64, 5120, 24, 4, linear_num_value_heads=48, intermediate_size=17_408),
    "Qwen3.5-35B-A3B": _QWEN3_5
    | _sizes("qwen3_5_moe", 40, 2048, 16, 2, linear_num_value_heads=32)
    | _experts(256, 8, 512, shared=512),
    "Qwen3.5-397B-A17B": _QWEN3_5
    | _sizes("qwen3_5_moe", 60, 4096, 32, 2, linear_num_value_heads=64)
    | _experts(512, 10, 1024, shared=1024),
}
PUBLISHED["Qwen3.5-397B-A17B-FP8"] = PUBLISHED["Qwen3.5-397B-A17B"] | FP8


def published_spec(name, folder, **changes):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | changes))
    return read_spec(folder)
