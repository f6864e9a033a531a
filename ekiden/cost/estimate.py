"""From a model's shape and a hardware profile to prices and a memory budget, with nothing measured."""

from dataclasses import dataclass

from ekiden.core.layout import CacheLayout
from ekiden.cost.hardware import Profile
from ekiden.cost.model import Link, Links, StepCosts
from ekiden.cost.shape import ModelShape

_USABLE_MEMORY = 0.9  # the rest is for a step's temporaries and for transfers


@dataclass(frozen=True, slots=True)
class Installation:
    """One model on one worker's chips."""

    shape: ModelShape
    layout: CacheLayout
    weight_bytes: int  # of one weight
    profile: Profile
    tensor_parallel: int
    ranks: int

    @property
    def devices(self) -> int:
        return self.tensor_parallel * self.ranks

    @property
    def chips(self) -> float:
        return self.devices / self.profile.devices_per_chip

    @property
    def token_bytes(self) -> float:
        return self.layout.page_bytes / self.layout.page_size

    @property
    def kv_copies(self) -> float:
        """With more devices in a rank than KV heads, several devices hold each head."""
        return max(1, self.tensor_parallel / self.shape.kv_heads)

    @property
    def state_bytes(self) -> int:
        return self.layout.state.bytes if self.layout.state else 0

    @property
    def held_weight_bytes(self) -> int:
        """Each rank has its own copy of the layers' dense weights."""
        shape = self.shape
        head = shape.head_weights if self.layout.layers > shape.attention_layers else 0
        return (shape.weights + head + (self.ranks - 1) * shape.dense_weights) * self.weight_bytes

    def step_costs(self) -> StepCosts:
        shape, profile, chips = self.shape, self.profile, self.chips
        bytes_per_s = chips * profile.memory_bytes_per_s * profile.memory_efficiency
        flops = chips * (profile.fp8_flops if self.weight_bytes == 1 else profile.flops)
        touched = shape.experts_per_token / shape.experts if shape.experts else 0
        dense_s = 2 * shape.dense_weights / (flops * profile.dense_efficiency)
        expert_flops = 2 * shape.expert_weights * touched
        # A layer sums over a rank's devices and then over all. Each sends activations twice, over four links.
        sharded = self.devices > 1
        sums = (self.tensor_parallel > 1) / self.ranks + sharded
        exchange_s = shape.layers * sums * 2 * shape.hidden * 2 / (4 * profile.ici_bytes_per_s)
        efficiency = profile.ranked_expert_efficiency if self.ranks > 1 else profile.expert_efficiency
        token_s = dense_s + expert_flops / (flops * efficiency) + exchange_s
        pair_flops = 4 * shape.attention_layers * shape.heads * shape.head_dim
        return StepCosts(
            fixed_s=shape.layers * (profile.layer_s + sharded * 2 * profile.collective_s)
            + (self.ranks * shape.dense_weights + shape.output_weights) * self.weight_bytes / bytes_per_s,
            experts_s=shape.expert_weights * self.weight_bytes / bytes_per_s,
            # A stream's products mostly hide behind the reading of the weights.
            stream_s=dense_s + 2 * shape.output_weights / flops + self.state_bytes / bytes_per_s,
            token_s=token_s,
            context_s=self.token_bytes * self.kv_copies / bytes_per_s,
            pair_s=pair_flops / (chips * profile.flops * profile.attention_efficiency),
            expert_miss=1 - touched,
            ranks=self.ranks,
            idle_share=(dense_s + exchange_s) / token_s,
        )

    def links(self, transport: str) -> Links:
        profile = self.profile

        def link(bytes_per_s: float) -> Link:
            return Link(
                profile.pull_latency_s, self.token_bytes / bytes_per_s, self.state_bytes / bytes_per_s
            )

        network = link(profile.dcn_bytes_per_s if transport == "dcn" else profile.grpc_bytes_per_s)
        group = link(profile.ici_bytes_per_s) if transport == "ici" else network
        return Links(link(profile.host_tier_bytes_per_s * self.chips), group, network)

    def free_bytes(self, sequences: int) -> float:
        """What the weights and the running sequences' recurrent state leave for pages."""
        taken = self.held_weight_bytes + sequences * self.state_bytes
        return self.chips * self.profile.memory_bytes * _USABLE_MEMORY - taken

    def pages_in(self, memory_bytes: float, copies: float = 1) -> int:
        return max(0, int(memory_bytes // (self.layout.page_bytes * copies)))
