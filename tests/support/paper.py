"""A made-up mixture-of-experts hybrid that exists only as a config.json, and simulated clusters of it."""

import json
from functools import partial

from ekiden.config.schema import Config
from ekiden.core.request import Sampling, token_array
from ekidenctl.sim.cluster import SimCluster
from ekidenctl.sim.worker import STOP_TOKEN
from router.generation import Job, JobError, Targets
from router.policy.placement import SloPolicy

HYBRID = {
    "text_config": {
        "num_hidden_layers": 60,
        "layer_types": ["linear_attention"] * 45 + ["full_attention"] * 15,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "attn_output_gate": True,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": 64,
        "linear_value_head_dim": 128,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "mtp_num_hidden_layers": 1,
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
    }
}


def hybrid_keys(folder, prefill=1, decode=1, **keys):
    (folder / "config.json").write_text(json.dumps(HYBRID))
    pools = {"prefill": prefill, "decode": decode}
    pools = {role: pool if isinstance(pool, dict) else {"workers": pool} for role, pool in pools.items()}
    pools = {role: {"tensor_parallel": 8, **pool} for role, pool in pools.items()}
    v7 = {"hardware": "tpu-v7", "quantization": "fp8", "kv_dtype": "fp8", "kv_transfer": "dcn"}
    return {"model": str(folder), **v7, **pools, **keys}


class Call:
    """What one client saw."""

    def __init__(self, clock):
        self._clock, self.sent_s = clock, clock.now
        self.first_s = self.last_s = self.error = self.progress = None
        self.tokens, self.longest_gap_s, self.workers = 0, 0, set()

    def hear(self, news, apart_s):
        if isinstance(news, JobError):
            self.error, self.last_s = news, self._clock.now
            return
        first_s = self._clock.now - (len(news.tokens) - 1) * apart_s
        if self.first_s is None:
            self.first_s = first_s
        else:
            self.longest_gap_s = max(self.longest_gap_s, first_s - self.last_s)
        self.last_s, self.progress, self.tokens = self._clock.now, news, self.tokens + len(news.tokens)
        self.workers.add(news.decode_worker)

    @property
    def ttft_s(self):
        return self.first_s - self.sent_s

    @property
    def tpot_s(self):
        return (self.last_s - self.first_s) / (self.tokens - 1)


class PaperCluster(SimCluster):
    def __init__(self, folder, **keys):
        config = Config(**hybrid_keys(folder, **keys))
        super().__init__(config, partial(SloPolicy, always_remote=config.remote_prefill == "always"), seed=0)
        self._default = Targets.of(config.slo)
        self._conversations = iter(range(2, 200_000))

    def ask(self, prompt_tokens, reply_tokens, conversation=None, tenant="", targets=None, follows=False):
        """Prompts of one conversation begin alike."""
        prompt = token_array([conversation or next(self._conversations) + 1000]) * prompt_tokens
        end, call = Sampling(seed=prompt_tokens + reply_tokens), Call(self.clock)
        room = self.max_context - prompt_tokens
        self.submit(
            Job(
                prompt,
                room,
                end,
                frozenset({STOP_TOKEN}),
                tenant,
                targets or self._default,
                follows,
                lasting_tokens=prompt_tokens,
            ),
            call.hear,
        )
        return call

    def kill(self, name):
        self.dispatcher.on_worker_lost(self.fleet.workers[name], self.clock.now)
        self._act(0)

    def wait(self, seconds):
        self.clock.run_until(self.clock.now + seconds)

    def ask_steadily(self, seconds, per_s, *lengths, **options):
        calls = []
        for _ in range(round(seconds * per_s)):
            calls.append(self.ask(*lengths, **options))
            self.wait(1 / per_s)
        return calls
