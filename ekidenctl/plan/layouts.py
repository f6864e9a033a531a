"""The ways to divide some chips into pools, and which of them are worth simulating."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, product, starmap
from typing import Any, NamedTuple

from ekiden.config.paper import PaperWorker, paper_worker, profile_of
from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.core.errors import EkidenError
from ekiden.core.settings import ROLES, RoleName
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekidenctl.sim.run import Scenario
from ekidenctl.sim.traffic import Traffic

_SPLITS_TO_SIMULATE = 4


class Layout(NamedTuple):
    """Of one worker."""

    tensor: int
    ranks: int

    @property
    def devices(self) -> int:
        return self.tensor * self.ranks


def promising_layouts(scenario: Scenario, chips: int) -> list[Config]:
    """By the cost model alone: the best few splits, and the best colocated layout."""
    base, tpot_s = scenario.config, scenario.targets.tpot_s
    devices = chips * profile_of(base).devices_per_chip
    prefillers, decoders = (
        _workers_that_fit(base, "prefill", devices),
        _workers_that_fit(base, "decode", devices),
    )
    traffic = Traffic.sample(
        scenario.workload,
        max(decoders.values(), key=lambda paper: paper.info.limits.max_context),
        tpot_s,
        scenario.scale,
    )
    prefill_s = {size: traffic.prefill_s(paper) for size, paper in prefillers.items()}
    decode_s = {size: traffic.decode_s(paper, tpot_s) for size, paper in decoders.items()}

    splits = []  # requests a second, then each pool's workers and their layout
    for prefiller, decoder in product(prefillers, decoders):
        for decode in range(1, (devices - prefiller.devices) // decoder.devices + 1):
            prefill = (devices - decode * decoder.devices) // prefiller.devices
            rate = min(prefill / prefill_s[prefiller], decode / decode_s[decoder])
            splits.append((rate, (prefill, prefiller), (decode, decoder)))
    splits.sort(reverse=True)
    # The estimate ignores TTFT, which ranks lengthen. So the best split that prefills on one is tried too.
    plain = [split for split in splits if split[1][1].ranks == 1]
    best, best_plain = (
        list(islice(_placeable(_with_pools(base, *pools) for _, *pools in some), _SPLITS_TO_SIMULATE))
        for some in (splits, plain)
    )
    best += [layout for layout in best_plain[:1] if layout not in best]

    def colocated_ceiling(one: Layout) -> float:
        return traffic.ceiling((0, decoders[one]), (devices // one.devices, decoders[one]), tpot_s)

    layout = max(decoders, key=colocated_ceiling)
    colocated = _with_pools(base, (0, layout), (devices // layout.devices, layout))
    if colocated.kv_transfer == "ici":  # which joins two pools; between its groups, pages go by gRPC too
        colocated = colocated.model_copy(update={"kv_transfer": "grpc"})
    return [*best, *_placeable([colocated])]


def _workers_that_fit(base: Config, role: RoleName, devices: int) -> dict[Layout, PaperWorker]:
    """Ranks share only experts, so a model with none does as well with more workers."""
    spec, papers, reason = read_spec(fetch(base.model, weights=False), on_paper=True), {}, ""
    sizes = [1 << power for power in range(devices.bit_length())]
    for layout in starmap(Layout, product(sizes, sizes if spec.experts else [1])):
        if layout.devices > devices or any(
            (base.pool(one).max_sequences or 0) % layout.ranks for one in ROLES
        ):
            continue
        try:
            Split(spec, *layout)
            alone = _with_pools(base, (1, layout), (1, layout)).model_copy(update={"kv_transfer": "grpc"})
            plan_groups(alone)
            papers[layout] = paper_worker(alone.model_copy(update={"kv_transfer": base.kv_transfer}), role)
        except EkidenError as error:
            reason = str(error) if layout.ranks == 1 else reason
    if not papers:
        raise EkidenError(reason)
    return papers


def _placeable(layouts: Iterable[Config]) -> Iterator[Config]:
    for layout in layouts:
        with suppress(EkidenError):
            plan_groups(layout)
            yield layout


def _with_pools(base: Config, prefill: tuple[int, Layout], decode: tuple[int, Layout]) -> Config:
    keys: dict[str, Any] = base.model_dump(exclude_unset=True, exclude={"autoscale"})
    for role, (workers, layout) in {"prefill": prefill, "decode": decode}.items():
        kept = {
            key: value
            for key, value in keys.get(role, {}).items()
            if not key.endswith(("_workers", "_parallel"))
        }
        keys[role] = kept | {
            "workers": workers,
            "tensor_parallel": layout.tensor,
            "data_parallel": layout.ranks,
        }
    return Config.model_validate(keys)
