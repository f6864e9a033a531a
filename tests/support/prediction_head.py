"""Tiny Qwen3.5 checkpoints with a prediction head, and that head in plain NumPy.

transformers ignores the head, so the reference follows vLLM's and SGLang's definition. It shares no code
with Ekiden: it reads tensors by their published names, keeps no cache, and computes in float64.
"""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.references import tiny_reference
from tests.support.weights import seeded_weights

_FIT_GAIN = 2.5  # of the fitted signal over the random layer, which then spoils some guesses


def declaring_a_head(family):
    outer = CONFIGS[family]
    return outer | {"text_config": outer["text_config"] | {"mtp_num_hidden_layers": 1}}


class PlainHead:
    """For the family's reference text. `fc` is fitted to its reply, so that guesses are often right."""

    def __init__(self, family):
        self.outer, reference = declaring_a_head(family), tiny_reference(family)
        self.family, self.text = family, reference.prompt + reference.continuation
        self.config, self.stored = self.outer["text_config"], seeded_weights(self.outer, 0)
        self.embedding = self._tensor("model.language_model.embed_tokens")
        self.output = self.embedding if self.outer["tie_word_embeddings"] else self._tensor("lm_head")
        # There are more logits than hidden numbers, so transformers' logits give its hidden states.
        self.hidden = np.linalg.lstsq(self.output, reference.logits.T)[0].T

        reply = np.arange(len(reference.prompt), len(self.text))
        inputs = self._inputs(self.hidden[reply - 1], np.array(self.text)[reply])
        wanted = _FIT_GAIN * self.hidden[reply] / (1 + self._tensor("mtp.norm"))
        fc = self._tensor("mtp.fc")
        fc += np.linalg.lstsq(inputs, wanted - inputs @ fc.T)[0].T
        self.stored["mtp.fc.weight"] = fc.astype(self.stored["mtp.fc.weight"].dtype)

    def write(self, folder):
        write_checkpoint(self.family, folder)
        (folder / "config.json").write_text(json.dumps(self.outer))
        save_file(self.stored, folder / "model.safetensors")
        return folder

    def guess(self, following, depth):
        """`following` has the token after each of the text's first positions.

        Gives the guesses, and [kv_heads, 2, positions, head_dim]: the keys and values that made them.
        """
        hidden, tokens = self.hidden[: len(following)], list(following)
        for _ in range(max(1, depth)):
            out, cached = self._layer(self._inputs(hidden, tokens) @ self._tensor("mtp.fc").T)
            hidden = np.vstack([hidden, self._norm("mtp.norm", out[-1])])
            tokens.append(int(np.argmax(self.output @ hidden[-1])))
        return tokens[len(following) :][:depth], cached

    def _inputs(self, hidden, tokens):
        embedded = self._norm("mtp.pre_fc_norm_embedding", self.embedding[tokens])
        return np.hstack([embedded, self._norm("mtp.pre_fc_norm_hidden", hidden)])

    def _layer(self, x):
        attended, cached = self._attention(self._norm("mtp.layers.0.input_layernorm", x))
        x = (x + attended)[-1:]
        normed = self._norm("mtp.layers.0.post_attention_layernorm", x)[0]
        mlp = self._mixture if "num_experts" in self.config else self._feed_forward
        return x + mlp("mtp.layers.0.mlp", normed), cached

    def _attention(self, x):
        module, width = "mtp.layers.0.self_attn", self.config["head_dim"]
        q, k, v = (x @ self._tensor(f"{module}.{name}_proj").T for name in "qkv")
        q, gate = np.split(q.reshape(len(x), -1, 2 * width), 2, axis=-1)
        q = self._rotate(self._norm(f"{module}.q_norm", q))
        k = self._rotate(self._norm(f"{module}.k_norm", k.reshape(len(x), -1, width)))
        v, heads = v.reshape(k.shape), []
        for head in range(q.shape[1]):
            shared = head * k.shape[1] // q.shape[1]
            weights = np.tril(np.exp(q[:, head] @ k[:, shared].T / width**0.5))
            heads.append(weights / weights.sum(1, keepdims=True) @ v[:, shared] * _sigmoid(gate[:, head]))
        return np.hstack(heads) @ self._tensor(f"{module}.o_proj").T, np.stack([k, v]).transpose(2, 0, 1, 3)

    def _rotate(self, x):
        rope = self.config["rope_parameters"]
        half = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = np.arange(len(x))[:, None, None] / rope["rope_theta"] ** (np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)

    def _mixture(self, module, x):
        scores = np.exp(self._tensor(f"{module}.gate") @ x)
        chosen = np.argsort(-scores)[: self.config["num_experts_per_tok"]]
        routed = sum(scores[one] * self._feed_forward(f"{module}.experts.{one}", x) for one in chosen)
        gate = _sigmoid(self._tensor(f"{module}.shared_expert_gate") @ x)
        return routed / scores[chosen].sum() + gate * self._feed_forward(f"{module}.shared_expert", x)

    def _feed_forward(self, module, x):
        gate, up, down = (self._tensor(f"{module}.{name}_proj") for name in ("gate", "up", "down"))
        return down @ (gate @ x * _sigmoid(gate @ x) * (up @ x))

    def _norm(self, module, x):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / rms * (1 + self._tensor(module))

    def _tensor(self, module):
        values = self.stored[f"{module}.weight"].astype(float)
        if (scales := self.stored.get(f"{module}.weight_scale_inv")) is None:
            return values
        return values * np.kron(
            scales.astype(float), np.ones(self.outer["quantization_config"]["weight_block_size"])
        )


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))
