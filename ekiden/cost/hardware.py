"""Hardware profiles. The chips' figures are Google's; docs/simulation.md says where the rest come from."""

from dataclasses import dataclass, replace

_GIB = 1 << 30


@dataclass(frozen=True, slots=True)
class Profile:
    devices_per_chip: int
    memory_bytes: float  # of a chip, as are the rates below
    memory_bytes_per_s: float
    flops: float  # in bfloat16
    fp8_flops: float
    ici_bytes_per_s: float  # one link, one way
    host_memory_bytes: float  # for each chip
    price_per_chip_hour: float  # in dollars

    # What is reached of the above, and what a layer costs besides. Fitted on TPU v7.
    memory_efficiency: float = 0.8
    dense_efficiency: float = 0.5
    expert_efficiency: float = 0.047  # with the routing, sorting and exchange of tokens
    ranked_expert_efficiency: float = 0.09  # the same, with data-parallel attention
    attention_efficiency: float = 0.4
    layer_s: float = 20e-6
    collective_s: float = 33e-6  # a sharded layer has two

    # What our transports reach between two hosts, not the network's rating.
    grpc_bytes_per_s: float = 1.0e9
    dcn_bytes_per_s: float = 4.5e9
    host_tier_bytes_per_s: float = 5e9  # for each chip
    pull_latency_s: float = 3e-3

    # On paper, the chance that a guess of the prediction head is right if those before it were. Assumed.
    head_acceptance: float = 0.75


PROFILES = {
    "tpu-v7": Profile(2, 192 * _GIB, 7380e9, 2307e12, 4614e12, 100e9, 240e9, 2.00),
    "tpu-v6e": Profile(1, 32 * _GIB, 1638e9, 918e12, 920e12, 90e9, 180e9, 1.22),
    "tpu-v5e": Profile(1, 16 * _GIB, 820e9, 197e12, 197e12, 45e9, 48e9, 0.54, dcn_bytes_per_s=3e9),
    # These two are only where a worker's own measurements start from.
    "gpu": Profile(1, 80 * _GIB, 3350e9, 990e12, 1980e12, 400e9, 200e9, 3.00),
    "cpu": replace(
        Profile(1, 8 * _GIB, 50e9, 400e9, 400e9, 5e9, 0, 0.10),
        dense_efficiency=0.8,
        expert_efficiency=0.25,
        attention_efficiency=0.25,
    ),
}
