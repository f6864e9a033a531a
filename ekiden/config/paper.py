"""A worker on paper: what a config's worker would hold and cost, from config.json and a profile alone."""

from dataclasses import dataclass, replace

from ekiden.config.schema import Config
from ekiden.config.sizes import compute_dtype, engine_sizes
from ekiden.core.errors import EkidenError
from ekiden.core.layout import bytes_of
from ekiden.core.runner import ModelIdentity, RunnerInfo
from ekiden.core.settings import RoleName
from ekiden.cost.estimate import Installation
from ekiden.cost.hardware import PROFILES, Profile
from ekiden.cost.model import Costs, StepCosts
from ekiden.cost.shape import read_shape
from ekiden.models.source import fetch

_GIB = 1 << 30


@dataclass(frozen=True, slots=True)
class PaperWorker:
    info: RunnerInfo
    costs: Costs
    chips: float
    head_acceptance: float

    @property
    def acceptance_length(self) -> float:
        """The tokens that a stream gets from a step that verifies all the head's guesses."""
        return sum(self.head_acceptance**depth for depth in range(self.info.limits.head_guesses + 1))

    @property
    def guessing_costs(self) -> StepCosts:
        """Speculation priced, not acted out: each token takes its share of a verifying step."""
        return self.costs.step._replace(
            guesses=self.info.limits.head_guesses, accepted=self.acceptance_length
        )


def profile_of(config: Config) -> Profile:
    overrides = config.profile.model_dump(exclude={"step"}, exclude_none=True)
    return replace(PROFILES["cpu" if config.hardware == "auto" else config.hardware], **overrides)


def estimate_costs(config: Config, role: RoleName) -> Costs:
    """Where a real worker's cost model starts. `config.hardware` must be resolved."""
    return _costs(config, _install(config, role)[0])


def paper_worker(config: Config, role: RoleName) -> PaperWorker:
    """For the timed runner, the simulator and the planner."""
    installation, info = _install(config, role)
    pool, limits = config.pool(role), info.limits
    free_bytes = installation.free_bytes(limits.max_sequences)
    pages = installation.pages_in(free_bytes, installation.kv_copies)
    if pool.kv_cache_gib is not None:
        pages = min(pages, installation.pages_in(pool.kv_cache_gib * _GIB))
    rank_pages = pages // limits.ranks
    max_context = min(limits.max_context, rank_pages * installation.layout.page_size)
    if max_context < (config.max_context or 2):
        weights_gib = installation.held_weight_bytes / _GIB
        memory_gib = installation.chips * installation.profile.memory_bytes / _GIB
        raise EkidenError(
            f"{config.model} does not fit a {role} worker of {pool.devices} devices: its weights "
            f"take {weights_gib:.0f} of {memory_gib:.0f} GiB, which leaves KV for {max_context} tokens."
        )
    host_bytes = installation.chips * installation.profile.host_memory_bytes / 2
    host_pages = installation.pages_in(
        host_bytes if pool.host_cache_gib is None else pool.host_cache_gib * _GIB
    )
    info = replace(
        info,
        limits=replace(limits, max_context=max_context),
        pages=rank_pages * limits.ranks,
        host_pages=host_pages,
        page_share=installation.kv_copies / installation.tensor_parallel,
    )
    return PaperWorker(
        info, _costs(config, installation), installation.chips, installation.profile.head_acceptance
    )


def _install(config: Config, role: RoleName) -> tuple[Installation, RunnerInfo]:
    shape, settings = read_shape(fetch(config.model, weights=False)), config.engine_settings(role, 1)
    platform = "cpu" if config.hardware == "auto" else config.hardware.partition("-")[0]
    # On paper there is no text in which to look guesses up, and a head's worth is only assumed.
    if settings.speculation != "mtp":
        settings = replace(settings, speculation="none")
    layout, limits = engine_sizes(settings, shape, platform)
    quantized = shape.quantized or config.quantization != "auto"
    weight_bytes = 1 if quantized else bytes_of(compute_dtype(settings, platform))
    installation = Installation(
        shape, layout, weight_bytes, profile_of(config), settings.tensor_parallel, limits.ranks
    )
    return installation, RunnerInfo(ModelIdentity("none (timed)", shape.vocab_size, layout), limits, pages=0)


def _costs(config: Config, installation: Installation) -> Costs:
    step = installation.step_costs()._replace(**config.profile.step.model_dump(exclude_none=True))
    return Costs(step, installation.links(config.kv_transfer))
