"""The ways to divide some chips into pools, and which of them are worth simulating."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from ekiden.config.paper import PaperWorker, paper_worker, profile_of
from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.core.errors import EkidenError
from ekiden.core.settings import RoleName
from ekiden.cost.shape import read_shape
from ekiden.models.source import fetch
from ekidenctl.sim.run import Scenario
from ekidenctl.sim.traffic import Traffic

_SPLITS_TO_SIMULATE = 4


def promising_layouts(scenario: Scenario, chips: int) -> list[Config]:
    """By the cost model alone: the best few splits, and the best colocated layout."""
    base, tpot_s = scenario.config, scenario.targets.tpot_s
    devices = chips * profile_of(base).devices_per_chip
    prefillers, decoders = (
        _workers_that_fit(base, "prefill", devices),
        _workers_that_fit(base, "decode", devices),
    )
    traffic = Traffic.sample(scenario.workload, decoders[max(decoders)], tpot_s, scenario.scale)
    prefill_s = {size: traffic.prefill_s(paper) for size, paper in prefillers.items()}
    decode_s = {size: traffic.decode_s(paper, tpot_s) for size, paper in decoders.items()}

    splits = []  # requests a second, then each pool's workers and their size
    for prefill_size, decode_size in product(prefillers, decoders):
        for decode in range(1, (devices - prefill_size) // decode_size + 1):
            prefill = (devices - decode * decode_size) // prefill_size
            rate = min(prefill / prefill_s[prefill_size], decode / decode_s[decode_size])
            splits.append((rate, (prefill, prefill_size), (decode, decode_size)))
    layouts = [
        _with_pools(base, *pools) for _, *pools in sorted(splits, reverse=True)[: 4 * _SPLITS_TO_SIMULATE]
    ]
    size = max(
        decoders, key=lambda one: traffic.ceiling((0, decoders[one]), (devices // one, decoders[one]), tpot_s)
    )
    colocated = _with_pools(base, (0, size), (devices // size, size))
    if colocated.kv_transfer == "ici":  # which joins two pools; between its groups, pages go by gRPC too
        colocated = colocated.model_copy(update={"kv_transfer": "grpc"})
    return [*list(_placeable(layouts))[:_SPLITS_TO_SIMULATE], *_placeable([colocated])]


def _workers_that_fit(base: Config, role: RoleName, devices: int) -> dict[int, PaperWorker]:
    """By their number of devices."""
    shape, papers = read_shape(fetch(base.model, weights=False)), {}
    reason = f"No worker of up to {devices} devices divides the model's {shape.heads} heads."
    for size in (1 << power for power in range(devices.bit_length())):
        if shape.heads % size == 0 and max(size, shape.kv_heads) % min(size, shape.kv_heads) == 0:
            try:
                alone = _with_pools(base, (1, size), (1, size)).model_copy(update={"kv_transfer": "grpc"})
                plan_groups(alone)
                papers[size] = paper_worker(alone.model_copy(update={"kv_transfer": base.kv_transfer}), role)
            except EkidenError as error:
                reason = str(error)
    if not papers:
        raise EkidenError(reason)
    return papers


def _placeable(layouts: list[Config]) -> Iterator[Config]:
    for layout in layouts:
        with suppress(EkidenError):
            plan_groups(layout)
            yield layout


def _with_pools(base: Config, prefill: tuple[int, int], decode: tuple[int, int]) -> Config:
    keys: dict[str, Any] = base.model_dump(exclude_unset=True, exclude={"autoscale"})
    for role, (workers, size) in {"prefill": prefill, "decode": decode}.items():
        kept = {key: value for key, value in keys.get(role, {}).items() if not key.endswith("_workers")}
        keys[role] = kept | {"workers": workers, "tensor_parallel": size}
    return Config.model_validate(keys)
