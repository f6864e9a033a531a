"""The engine's piece of the config."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Hardware: TypeAlias = Literal["auto", "cpu", "gpu", "tpu-v5e", "tpu-v6e", "tpu-v7"]
Kernels: TypeAlias = Literal["auto", "xla"]
Dtype: TypeAlias = Literal["auto", "float32", "bfloat16"]
Quantization: TypeAlias = Literal["auto", "fp8", "int8"]
KvDtype: TypeAlias = Literal["auto", "fp8"]
StateDtype: TypeAlias = Literal["auto", "bfloat16"]
SpeculationMode: TypeAlias = Literal["auto", "none", "ngram", "mtp"]
RoleName: TypeAlias = Literal["prefill", "decode"]

ROLES: tuple[RoleName, ...] = ("prefill", "decode")


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """None leaves a size to the model, the hardware or the memory that is free."""

    model: str
    hardware: Hardware = "auto"
    kernels: Kernels = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization = "auto"
    kv_dtype: KvDtype = "auto"
    state_dtype: StateDtype = "auto"
    speculation: SpeculationMode = "auto"
    tensor_parallel: int = 1  # the devices of one rank
    data_parallel: int = 1  # ranks
    expert_parallel: int | None = None
    max_context: int | None = None
    page_size: int | None = None
    max_sequences: int | None = None
    max_step_tokens: int | None = None
    kv_cache_gib: float | None = None
    host_cache_gib: float | None = None
    compile_cache: str | None = None  # a folder; None keeps nothing
    engines_on_host: int = 1  # how many engines share this host's memory
