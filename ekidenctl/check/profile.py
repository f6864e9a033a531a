"""From one device's timings to the keys of a config's `profile:`, which speak of whole chips."""

from ekiden.cost.hardware import Profile
from ekidenctl.check.measure import Bench


def measure_profile(bench: Bench, rated: Profile, ranks: int) -> dict[str, float]:
    """Efficiencies are shares of the rated figures, which are raised where this chip beats them."""
    per_chip, device_bytes_per_s = rated.devices_per_chip, bench.memory_bytes_per_s()
    memory, dense = per_chip * device_bytes_per_s, per_chip * bench.dense_flops()
    memory_peak, peak = max(rated.memory_bytes_per_s, memory), max(rated.flops, dense)
    product_peak = rated.fp8_flops if bench.quantized else peak
    profile = {
        "memory_bytes_per_s": memory_peak,
        "memory_efficiency": memory / memory_peak,
        "flops": peak,
        "dense_efficiency": dense / product_peak,
        "attention_efficiency": per_chip * bench.attention_flops() / peak,
        "layer_s": bench.layer_s(),
    }
    if bench.ops.experts:
        # One layout is measured. The other keeps its fitted ratio to it, so that a plan can compare them.
        fitted = rated.ranked_expert_efficiency if ranks > 1 else rated.expert_efficiency
        factor = per_chip * bench.expert_flops(device_bytes_per_s) / product_peak / fitted
        profile["expert_efficiency"] = factor * rated.expert_efficiency
        profile["ranked_expert_efficiency"] = factor * rated.ranked_expert_efficiency
    if len(bench.devices) > 1:
        profile |= {"collective_s": bench.collective_s(), "ici_bytes_per_s": bench.link_bytes_per_s()}
    if not bench.on_cpu:
        profile["host_tier_bytes_per_s"] = bench.host_bytes_per_s()
    return {key: float(f"{value:.3g}") for key, value in profile.items()}
