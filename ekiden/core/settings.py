"""The engine's piece of the config."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Hardware: TypeAlias = Literal["auto", "cpu", "gpu", "tpu-v5e", "tpu-v6e", "tpu-v7"]
Kernels: TypeAlias = Literal["auto", "xla"]
Dtype: TypeAlias = Literal["auto", "float32", "bfloat16"]
RoleName: TypeAlias = Literal["prefill", "decode"]

ROLES: tuple[RoleName, ...] = ("prefill", "decode")


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """None leaves a size to the model, the hardware or the memory that is free."""

    model: str
    hardware: Hardware = "auto"
    kernels: Kernels = "auto"
    dtype: Dtype = "auto"
    tensor_parallel: int = 1
    max_context: int | None = None
    page_size: int | None = None
    max_sequences: int | None = None
    max_step_tokens: int | None = None
    kv_cache_gib: float | None = None
    host_cache_gib: float | None = None
    compile_cache: str | None = None  # a folder; None keeps nothing
    engines_on_host: int = 1  # how many engines share this host's memory
