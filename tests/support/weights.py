"""Seeded weights for a config, under the names and in the layouts of published checkpoints.

tests/references/ holds what transformers computes from these very weights, so a change here
needs a new run of scripts/write_references.py.
"""

import ml_dtypes
import numpy as np

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2


def seeded_weights(outer, seed):
    config = outer.get("text_config", {}) | outer
    nested, quantization = "text_config" in outer, outer.get("quantization_config")
    # Qwen3.5 stacks its experts, but not in FP8.
    weights = _Draws(config, seed, stacked=nested and not quantization).model()
    if config.get("mtp_num_hidden_layers"):
        weights |= _within("mtp", _Draws(config, seed + 1000, stacked=False).prediction_head())
    dtype = ml_dtypes.bfloat16 if config["torch_dtype"] == "bfloat16" else np.float32
    weights = {name: value.astype(np.float32).astype(dtype) for name, value in weights.items()}
    if nested:
        weights = {name.replace("model.", "model.language_model."): value for name, value in weights.items()}
        weights["model.visual.pos_embed.weight"] = np.ones((2, 2), dtype)
    for name in list(weights) if quantization else ():
        if "proj" in name and name.removesuffix(".weight") not in quantization["modules_to_not_convert"]:
            weights[name], weights[f"{name}_scale_inv"] = _in_fp8(
                weights[name], *quantization["weight_block_size"]
            )
    return weights


def _in_fp8(matrix, height, width):
    blocks = matrix.astype(np.float32).reshape(-1, height, matrix.shape[1] // width, width)
    scales = (np.abs(blocks).max(axis=(1, 3)) / 440).astype(matrix.dtype)
    values = blocks / scales[:, None, :, None].astype(np.float32)
    return values.astype(ml_dtypes.float8_e4m3fn).reshape(matrix.shape), scales


def _within(module, tensors):
    return {f"{module}.{name}": value for name, value in tensors.items()}


class _Draws:
    def __init__(self, config, seed, stacked):
        self.config, self.stacked = config, stacked
        self.random = np.random.RandomState(seed)  # unlike Generator's, its stream never changes
        self.family, self.hidden = config["model_type"], config["hidden_size"]
        self.is_qwen3_5 = self.family.startswith("qwen3_5")

    def matrix(self, outputs, inputs, gain=1.0):
        return self.random.normal(0, gain / inputs**0.5, (outputs, inputs))

    def scale(self, size):
        return self.random.uniform(0.5, 1.5, size)

    def norm(self, scale):
        return scale - self.is_qwen3_5

    def vocabulary(self):
        rows = self.matrix(self.config["vocab_size"], self.hidden, 2)
        rows[: len(CONTROL_TOKENS)] *= 0.25  # so that a greedy reply runs to its limit
        return rows

    def model(self):
        config = self.config
        weights = {
            "model.embed_tokens.weight": self.vocabulary(),
            # Mixed signs keep tied embeddings from predicting the token that has just been read.
            "model.norm.weight": self.norm(
                self.scale(self.hidden) * self.random.choice([-1, 1], self.hidden)
            ),
        }
        if not config["tie_word_embeddings"]:
            weights["lm_head.weight"] = self.vocabulary()
        for index, kind in enumerate(config.get("layer_types", [None] * config["num_hidden_layers"])):
            sparse = "num_experts" in config and index not in config.get("mlp_only_layers", ())
            weights |= _within(f"model.layers.{index}", self.layer(kind, sparse))
        return weights

    def prediction_head(self):
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        weights = {f"{name}.weight": self.norm(self.scale(self.hidden)) for name in norms}
        weights["fc.weight"] = self.matrix(self.hidden, 2 * self.hidden)
        return weights | _within("layers.0", self.layer("full_attention", "num_experts" in self.config))

    def layer(self, kind, sparse):
        layer = {"input_layernorm.weight": self.norm(self.scale(self.hidden))}
        layer |= self.recurrent() if kind == "linear_attention" else self.attention()
        layer["post_attention_layernorm.weight"] = self.norm(self.scale(self.hidden))
        layer |= _within(
            "mlp", self.mixture() if sparse else self.feed_forward(self.config["intermediate_size"])
        )
        return layer | self.attention_extras(layer)

    def attention(self):
        """It is sharp and outweighs the embedding, so the output follows the whole context."""
        config, hidden = self.config, self.hidden
        head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
        queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
        return {
            "self_attn.q_proj.weight": self.matrix(queries * (1 + self.is_qwen3_5), hidden, 2.5),
            "self_attn.k_proj.weight": self.matrix(keys, hidden),
            "self_attn.v_proj.weight": self.matrix(keys, hidden),
            "self_attn.o_proj.weight": self.matrix(hidden, queries),
        }

    def attention_extras(self, layer):
        if self.family == "qwen2":
            sizes = {name: len(layer[f"self_attn.{name}_proj.weight"]) for name in "qkv"}
            return {
                f"self_attn.{name}_proj.bias": self.random.normal(0, 0.1, size)
                for name, size in sizes.items()
            }
        if self.family.startswith("qwen3") and "self_attn.q_proj.weight" in layer:
            return {
                "self_attn.q_norm.weight": self.norm(1.5 * self.scale(self.config["head_dim"])),
                "self_attn.k_norm.weight": self.norm(self.scale(self.config["head_dim"])),
            }
        return {}

    def recurrent(self):
        """The state fades over tens to thousands of tokens, so a wrong one shows long afterwards."""
        config, hidden = self.config, self.hidden
        heads = config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        tensors = {
            "in_proj_qkv.weight": self.matrix(channels, hidden),
            "in_proj_z.weight": self.matrix(values, hidden),
            "in_proj_b.weight": self.matrix(heads, hidden),
            "in_proj_a.weight": self.matrix(heads, hidden),
            "conv1d.weight": self.matrix(channels, config["linear_conv_kernel_dim"])[:, None],
            "A_log": self.random.uniform(-8, -3, heads),
            "dt_bias": self.random.normal(0, 0.5, heads),
            "norm.weight": self.scale(config["linear_value_head_dim"]),
            "out_proj.weight": self.matrix(hidden, values),
        }
        return _within("linear_attn", tensors)

    def feed_forward(self, width):
        return {
            "gate_proj.weight": self.matrix(width, self.hidden),
            "up_proj.weight": self.matrix(width, self.hidden),
            "down_proj.weight": self.matrix(self.hidden, width),
        }

    def mixture(self):
        config = self.config
        tensors = {"gate.weight": self.matrix(config["num_experts"], self.hidden, 2)}
        experts = [self.feed_forward(config["moe_intermediate_size"]) for _ in range(config["num_experts"])]
        if self.stacked:
            gate, up, down = map(np.stack, zip(*(expert.values() for expert in experts), strict=True))
            tensors |= {"experts.gate_up_proj": np.concatenate([gate, up], axis=1), "experts.down_proj": down}
        else:
            for index, expert in enumerate(experts):
                tensors |= _within(f"experts.{index}", expert)
        if width := config.get("shared_expert_intermediate_size"):
            tensors |= _within("shared_expert", self.feed_forward(width))
            tensors["shared_expert_gate.weight"] = self.matrix(1, self.hidden)
        return tensors
