"""Tiny seeded checkpoints of each family, laid out as published ones are.

tests/references/ holds what transformers computes from these very weights, so a change here
needs a new run of scripts/write_references.py.
"""

import itertools
import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 384
CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2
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
    weights = _weights(CONFIGS[family], seed)
    if family == "llama":
        _write_shards(folder, weights)
    else:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _weights(config, seed):
    random = np.random.RandomState(seed)  # unlike Generator's, its stream never changes
    family, hidden, ffn = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim

    def matrix(outputs, inputs, gain=1.0):
        return random.normal(0, gain / inputs**0.5, (outputs, inputs))

    def norm(size):
        return random.uniform(0.5, 1.5, size)

    def vocabulary():
        rows = matrix(VOCAB_SIZE, hidden, 2)
        rows[: len(CONTROL_TOKENS)] *= 0.25  # so that a greedy reply runs to its limit
        return rows

    weights = {
        "model.embed_tokens.weight": vocabulary(),
        # Mixed signs keep tied embeddings from predicting the token that has just been read.
        "model.norm.weight": norm(hidden) * random.choice([-1, 1], hidden),
    }
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = vocabulary()
    # Attention is sharp and outweighs the embedding, so the output follows the whole context.
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm.weight": norm(hidden),
            "self_attn.q_proj.weight": matrix(queries, hidden, 2.5),
            "self_attn.k_proj.weight": matrix(keys, hidden),
            "self_attn.v_proj.weight": matrix(keys, hidden),
            "self_attn.o_proj.weight": matrix(hidden, queries),
            "post_attention_layernorm.weight": norm(hidden),
            "mlp.gate_proj.weight": matrix(ffn, hidden),
            "mlp.up_proj.weight": matrix(ffn, hidden),
            "mlp.down_proj.weight": matrix(hidden, ffn),
        }
        if family == "qwen2":
            for name, size in (("q", queries), ("k", keys), ("v", keys)):
                layer[f"self_attn.{name}_proj.bias"] = random.normal(0, 0.1, size)
        if family == "qwen3":
            layer["self_attn.q_norm.weight"] = 1.5 * norm(head_dim)
            layer["self_attn.k_norm.weight"] = norm(head_dim)
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    dtype = ml_dtypes.bfloat16 if config["torch_dtype"] == "bfloat16" else np.float32
    return {name: value.astype(np.float32).astype(dtype) for name, value in weights.items()}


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
