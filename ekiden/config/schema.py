"""The config's keys and defaults. docs/configuration.md describes them."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator

from ekiden.core.settings import ROLES, Dtype, EngineSettings, Hardware, Kernels, RoleName

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Count = Annotated[int, Field(ge=1, le=1 << 24)]
Positive = Annotated[float, Field(gt=0, le=1e9)]

_WORKER_PORT_OFFSETS: dict[RoleName, int] = {"prefill": 100, "decode": 200}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Pool(Section):
    workers: int = Field(default=1, ge=0, le=4096)
    tensor_parallel: int = Field(default=1, ge=1, le=4096)
    max_sequences: int | None = Field(default=None, ge=1, le=4096)
    max_step_tokens: int | None = Field(default=None, ge=1, le=1 << 17)
    kv_cache_gib: Positive | None = None
    host_cache_gib: float | None = Field(default=None, ge=0, le=1e9)

    @model_validator(mode="after")
    def _a_step_holds_every_sequence(self) -> Self:
        if self.max_sequences and self.max_step_tokens and self.max_sequences > self.max_step_tokens:
            raise ValueError("max_step_tokens must be at least max_sequences")
        return self


class DecodePool(Pool):
    workers: int = Field(default=1, ge=1, le=4096)


class Config(Section):
    model: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Text | None = None
    served_name: Text | None = None
    hardware: Hardware = "auto"
    devices_per_host: int | None = Field(default=None, ge=1, le=4096)
    kernels: Kernels = "auto"
    dtype: Dtype = "auto"
    quantization: Literal["auto"] = "auto"
    kv_dtype: Literal["auto"] = "auto"
    speculation: Literal["auto", "none"] = "auto"
    max_context: int | None = Field(default=None, ge=2, le=1 << 24)
    page_size: int | None = Field(default=None, ge=1, le=4096)
    compile_cache: Text = "~/.cache/ekiden/compiled"

    host: Text = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    api_keys: dict[Text, Text] = {}
    max_queue: Count = 1024

    prefill: Pool = Pool()
    decode: DecodePool = DecodePool()
    remote_prefill: Literal["auto", "always"] = "auto"
    kv_transfer: Literal["grpc", "dcn", "ici"] = "grpc"
    transfer_timeout_s: Positive = 30
    runner: Literal["jax"] = "jax"
    time_scale: Positive = 1

    ray_address: Text | None = None
    worker_addresses: tuple[Annotated[Text, Field(pattern=r"^\S+:\d{1,5}$")], ...] | None = None

    @field_validator("api_keys")
    @classmethod
    def _keys_differ(cls, keys: dict[str, str]) -> dict[str, str]:
        if len(set(keys.values())) < len(keys):
            raise ValueError("two tenants have the same key")
        return keys

    @field_validator("page_size")
    @classmethod
    def _power_of_two(cls, size: int | None) -> int | None:
        if size and size & (size - 1):
            raise ValueError("must be a power of two")
        return size

    def pool(self, role: RoleName) -> Pool:
        return self.prefill if role == "prefill" else self.decode

    def worker_port(self, role: RoleName) -> int:
        """Where a worker that was started by hand listens, and where a router looks, by default."""
        return (self.port + _WORKER_PORT_OFFSETS[role]) % 65536

    def default_worker_addresses(self) -> list[str]:
        return [f"127.0.0.1:{self.worker_port(role)}" for role in ROLES if self.pool(role).workers]

    def engine_settings(self, role: RoleName, engines_on_host: int) -> EngineSettings:
        return EngineSettings(
            **self.model_dump(include={"model", "hardware", "kernels", "dtype", "max_context", "page_size"}),
            **self.pool(role).model_dump(exclude={"workers"}),
            compile_cache=str(Path(self.compile_cache).expanduser()),
            engines_on_host=engines_on_host,
        )
