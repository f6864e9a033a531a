"""From a config to verdicts on its ops and a measured profile. Only the model's config.json is read."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import yaml

from ekiden.config.schema import Config
from ekiden.config.sizes import compute_dtype, engine_sizes
from ekiden.core.errors import EkidenError
from ekiden.core.settings import ROLES, Hardware, RoleName
from ekiden.cost.hardware import PROFILES
from ekiden.cost.shape import shape_of
from ekiden.models.op_sizes import op_sizes
from ekiden.models.source import fetch
from ekiden.models.spec import ModelSpec, read_spec
from ekiden.models.split import Split
from ekiden.ops.checks.compare import WAY_OUT, Verdict, judge_ops
from ekiden.ops.choice import choose_ops
from ekiden.runner.devices import claim_devices, hardware_of
from ekidenctl.check.measure import Bench
from ekidenctl.check.profile import measure_profile

_DEVICES_ON_A_HOST = 4  # at the least, where a worker spans several hosts


@dataclass(frozen=True, slots=True)
class Report:
    device: str
    hardware: Hardware
    verdicts: list[tuple[RoleName, Verdict]]
    profile: dict[str, float]

    @property
    def passed(self) -> bool:
        return not any(verdict.problem for _, verdict in self.verdicts)

    def as_json(self) -> dict[str, Any]:
        checks = [{"pool": role, **verdict._asdict()} for role, verdict in self.verdicts]
        head = {"passed": self.passed, "device": self.device, "hardware": self.hardware}
        return head | {"checks": checks, "profile": self.profile}

    def as_yaml(self) -> str:
        """All of it can be pasted into a config."""
        lines = [f"{self.device}, JAX {jax.__version__}"]
        for role, (op, kernel, error, problem) in self.verdicts:
            what = "the kernel against the XLA form" if kernel else "the XLA form against its definition"
            result = f"FAILED, {problem}" if problem else f"ok, off by {error:.1e} at most"
            lines += f"{op} ({role}), {what}: {result}".splitlines()
        comments = "".join(f"# {line}\n" for line in lines)
        return comments + (yaml.safe_dump({"profile": self.profile}) if self.profile else "")

    def require_agreement(self) -> None:
        if failed := [verdict for _, verdict in self.verdicts if verdict.problem]:
            advice = WAY_OUT if all(verdict.kernel for verdict in failed) else "Do not serve on this device."
            ops = ", ".join(dict.fromkeys(verdict.op for verdict in failed))
            raise EkidenError(f"The check failed for: {ops}. {advice}")


def make_report(config: Config) -> Report:
    """The profile is measured at the decode pool's shapes, and only if every op is right."""
    spec = read_spec(fetch(config.model, weights=False))
    claim_devices(config.hardware, min(config.decode.devices, _DEVICES_ON_A_HOST))
    devices = jax.local_devices()[: config.decode.devices]
    roles = [role for role in ROLES if role == "decode" or config.prefill.workers]
    benches = {role: _bench(config, role, spec, devices) for role in roles}
    distinct = {bench.ops: role for role, bench in benches.items()}
    verdicts = [
        (role, verdict)
        for ops, role in distinct.items()
        for verdict in judge_ops(ops, devices[0], benches[role].jit)
    ]
    report = Report(devices[0].device_kind, hardware_of(devices[0]), verdicts, profile={})
    if not report.passed:
        return report
    rated, ranks = PROFILES[report.hardware], config.decode.data_parallel
    return replace(report, profile=measure_profile(benches["decode"], rated, ranks))


def _bench(config: Config, role: RoleName, spec: ModelSpec, devices: list[jax.Device]) -> Bench:
    device = devices[0]
    settings = replace(config.engine_settings(role, 1), hardware=hardware_of(device))
    split = Split(spec, settings.tensor_parallel, settings.data_parallel, settings.expert_parallel)
    shape, dtype = shape_of(spec), compute_dtype(settings, device.platform)
    layout, limits = engine_sizes(settings, shape, device.platform)
    ops = choose_ops(
        device.device_kind, settings.kernels, op_sizes(split, layout, dtype, settings.quantization)
    )
    return Bench(devices, ops, limits, spec.hidden, shape.quantized or settings.quantization != "auto")
