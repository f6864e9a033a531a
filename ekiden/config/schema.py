"""The config's keys and defaults. docs/configuration.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ekiden.config.access import Access
from ekiden.config.fields import Count, NotNegative, Positive, Rate, Section, Text
from ekiden.core.settings import (
    ROLES,
    Dtype,
    EngineSettings,
    Hardware,
    Kernels,
    KvDtype,
    Quantization,
    RoleName,
    SpeculationMode,
    StateDtype,
)

BUILT_IN_CLASSES = ("default", "batch")
# The keys outside the pools that shape an engine's programs.
ENGINE_KEYS = {
    "hardware",
    "kernels",
    "dtype",
    "quantization",
    "kv_dtype",
    "state_dtype",
    "speculation",
    "max_context",
    "page_size",
}

_PORTS_PER_HOST = 8  # no host has more chips
_WORKER_PORT_OFFSETS: dict[RoleName, int] = {"prefill": 100, "decode": 200}


class Pool(Section):
    workers: int = Field(default=1, ge=0, le=4096)
    min_workers: int | None = Field(default=None, ge=0, le=4096)
    max_workers: int | None = Field(default=None, ge=0, le=4096)
    node_resource: Text | None = None
    tensor_parallel: int = Field(default=1, ge=1, le=4096)
    data_parallel: int = Field(default=1, ge=1, le=4096)
    expert_parallel: int | None = Field(default=None, ge=1, le=4096)
    max_sequences: int | None = Field(default=None, ge=1, le=4096)
    max_step_tokens: int | None = Field(default=None, ge=1, le=1 << 17)
    kv_cache_gib: Positive | None = None
    host_cache_gib: NotNegative | None = None

    @model_validator(mode="after")
    def _a_step_holds_every_sequence(self) -> Self:
        rank_sequences, rest = divmod(self.max_sequences or 0, self.data_parallel)
        if rest:
            raise ValueError("max_sequences must be a multiple of data_parallel")
        if self.max_step_tokens and rank_sequences > self.max_step_tokens:
            raise ValueError("max_step_tokens must be at least max_sequences / data_parallel")
        return self

    @model_validator(mode="after")
    def _experts_share_the_devices(self) -> Self:
        if self.devices % (self.expert_parallel or 1):
            raise ValueError("expert_parallel must divide tensor_parallel times data_parallel")
        return self

    @model_validator(mode="after")
    def _workers_are_within_their_range(self) -> Self:
        if not self.fewest <= self.workers <= self.most:
            raise ValueError("workers must be from min_workers to max_workers")
        return self

    @property
    def devices(self) -> int:
        """Of one worker."""
        return self.tensor_parallel * self.data_parallel

    @property
    def fewest(self) -> int:
        return self.workers if self.min_workers is None else self.min_workers

    @property
    def most(self) -> int:
        return self.workers if self.max_workers is None else self.max_workers

    def engine(self) -> dict[str, Any]:
        """The keys that describe each worker, as opposed to their number and place."""
        return self.model_dump(exclude={"workers", "min_workers", "max_workers", "node_resource"})


class DecodePool(Pool):
    workers: int = Field(default=1, ge=1, le=4096)
    min_workers: int | None = Field(default=None, ge=1, le=4096)


def _interchangeable(*pools: Pool) -> bool:
    return all(pool.fewest < pool.most and pool.engine() == pools[0].engine() for pool in pools)


class Autoscale(Section):
    start_up_s: NotNegative = 120
    roles_only: bool = False

    @property
    def hold_s(self) -> float:
        """How long a worker must have been spare before it is removed."""
        return max(60, self.start_up_s)


class Slo(Section):
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None


class Tenant(Section):
    share: Positive = 1
    classes: tuple[Text, ...] | None = None  # all of them


class StepPrices(Section):
    fixed_s: NotNegative | None = None
    experts_s: NotNegative | None = None
    stream_s: NotNegative | None = None
    token_s: Positive | None = None
    context_s: NotNegative | None = None
    pair_s: NotNegative | None = None


class ProfileOverrides(Section):
    price_per_chip_hour: Positive | None = None
    memory_bytes_per_s: Rate | None = None
    flops: Annotated[float, Field(ge=1e3, le=1e20)] | None = None
    memory_efficiency: Positive | None = None
    dense_efficiency: Positive | None = None
    expert_efficiency: Positive | None = None
    ranked_expert_efficiency: Positive | None = None
    attention_efficiency: Positive | None = None
    layer_s: NotNegative | None = None
    collective_s: NotNegative | None = None
    grpc_bytes_per_s: Rate | None = None
    dcn_bytes_per_s: Rate | None = None
    ici_bytes_per_s: Rate | None = None
    host_tier_bytes_per_s: Rate | None = None
    pull_latency_s: NotNegative | None = None
    head_acceptance: Annotated[float, Field(ge=0, le=1)] | None = None
    step: StepPrices = StepPrices()


class Config(Access):
    model: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Text | None = None
    served_name: Text | None = None
    hardware: Hardware = "auto"
    devices_per_host: int | None = Field(default=None, ge=1, le=4096)
    kernels: Kernels = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization = "auto"
    kv_dtype: KvDtype = "auto"
    state_dtype: StateDtype = "auto"
    speculation: SpeculationMode = "auto"
    max_context: int | None = Field(default=None, ge=2, le=1 << 24)
    page_size: int | None = Field(default=None, ge=1, le=4096)
    compile_cache: Text = "~/.cache/ekiden/compiled"

    max_queue: Count = 1024
    slo: Slo = Slo()
    classes: dict[Text, Slo] = Field(default_factory=dict)
    tenants: dict[Text, Tenant] = Field(default_factory=dict)

    prefill: Pool = Pool()
    decode: DecodePool = Field(default=DecodePool(), validate_default=True)
    autoscale: Autoscale = Autoscale()
    remote_prefill: Literal["auto", "always"] = "auto"
    kv_transfer: Literal["grpc", "dcn", "ici"] = "grpc"
    transfer_timeout_s: Positive = 30
    hang_timeout_s: Positive = 10
    drain_timeout_s: Positive = 60
    restart_wait_s: NotNegative = 120
    runner: Literal["jax", "timed"] = "jax"
    time_scale: Positive = 1
    profile: ProfileOverrides = ProfileOverrides()

    ray_address: Text | None = None
    chip_resource: Text | None = None
    routers: int = Field(default=1, ge=0, le=64)
    worker_port: int | None = Field(default=None, ge=1, le=65536 - _PORTS_PER_HOST)
    worker_addresses: tuple[Annotated[Text, Field(pattern=r"^\S+:\d{1,5}$")], ...] | None = None

    @field_validator("classes")
    @classmethod
    def _classes_are_new(cls, classes: dict[str, Slo]) -> dict[str, Slo]:
        if not classes.keys().isdisjoint(BUILT_IN_CLASSES):
            raise ValueError("`default` and `batch` are built in; `slo` sets the default's targets")
        return classes

    @field_validator("tenants")
    @classmethod
    def _tenants_are_known(cls, tenants: dict[str, Tenant], info: ValidationInfo) -> dict[str, Tenant]:
        for name, tenant in tenants.items():
            if name not in info.data.get("api_keys", tenants):
                raise ValueError(f"{name} has no key in api_keys")
            known = [*BUILT_IN_CLASSES, *info.data.get("classes", tenant.classes or ())]
            if tenant.classes is not None and not (tenant.classes and set(tenant.classes) <= set(known)):
                raise ValueError(f"{name}'s classes must be some of {', '.join(known)}")
        return tenants

    @field_validator("page_size")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size and size & (size - 1):
            raise ValueError("must be a power of two")
        return size

    @field_validator("autoscale")
    @classmethod
    def _roles_can_change(cls, autoscale: Autoscale, info: ValidationInfo) -> Autoscale:
        pools = [info.data[role] for role in ROLES if role in info.data]
        if autoscale.roles_only and not _interchangeable(*pools):
            raise ValueError(
                "roles_only needs min_workers and max_workers in both pools, and their other keys equal"
            )
        return autoscale

    @field_validator("routers")
    @classmethod
    def _routers_have_ports(cls, routers: int, info: ValidationInfo) -> int:
        if info.data.get("port", 1) + routers > 65536:
            raise ValueError("their ports count up from `port`, and would pass 65535")
        return routers

    def pool(self, role: RoleName) -> Pool:
        return self.prefill if role == "prefill" else self.decode

    @property
    def name(self) -> str:
        """What clients call the model."""
        return self.served_name or self.model

    @property
    def roles_change(self) -> bool:
        """Whether workers compile both roles. A group that is added or removed whole keeps its split."""
        keeps_split = self.kv_transfer == "ici" and not self.autoscale.roles_only
        return _interchangeable(self.prefill, self.decode) and not keeps_split

    @property
    def has_ranges(self) -> bool:
        return any(pool.fewest < pool.most for pool in map(self.pool, ROLES))

    @property
    def most_workers(self) -> int:
        pools = list(map(self.pool, ROLES))
        return sum(pool.workers if self.autoscale.roles_only else pool.most for pool in pools)

    @property
    def worker_ports(self) -> range:
        """Where the workers that Ray starts on one host may listen. Empty if they take any free port."""
        return range(self.worker_port, self.worker_port + _PORTS_PER_HOST) if self.worker_port else range(0)

    def with_fixed_total(self) -> Self:
        if _interchangeable(self.prefill, self.decode):
            return self.model_copy(
                update={"autoscale": self.autoscale.model_copy(update={"roles_only": True})}
            )
        no_range = {"min_workers": None, "max_workers": None}
        return self.model_copy(update={role: self.pool(role).model_copy(update=no_range) for role in ROLES})

    def port_by_hand(self, role: RoleName) -> int:
        """Where a worker that was started by hand listens, and where a router looks, by default."""
        return (self.port + _WORKER_PORT_OFFSETS[role]) % 65536

    def default_worker_addresses(self) -> list[str]:
        return [f"127.0.0.1:{self.port_by_hand(role)}" for role in ROLES if self.pool(role).workers]

    def engine_settings(self, role: RoleName, engines_on_host: int) -> EngineSettings:
        return EngineSettings(
            **self.model_dump(include={"model", *ENGINE_KEYS}),
            **self.pool(role).engine(),
            compile_cache=str(Path(self.compile_cache).expanduser()),
            engines_on_host=engines_on_host,
        )
