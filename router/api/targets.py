"""A request's latency targets: from the config, from a named class, or from its own headers."""

import math
from collections.abc import Mapping

from ekiden.config.schema import Config
from router.api.errors import ApiError
from router.generation import Targets

_CLASS_HEADER = "x-ekiden-class"


class TargetRules:
    def __init__(self, config: Config) -> None:
        self._tenants = config.tenants
        self._classes = {"default": Targets.of(config.slo), "batch": Targets(batch=True)}
        self._classes |= {name: Targets.of(slo) for name, slo in config.classes.items()}

    @property
    def class_names(self) -> list[str]:
        return list(self._classes)

    def choose(self, tenant: str, headers: Mapping[str, str]) -> tuple[str, Targets]:
        """A class and targets. A tenant may ask for nothing tighter than the tightest of its classes."""
        listed = self._tenants[tenant].classes if tenant in self._tenants else None
        allowed = {name: self._classes[name] for name in listed or self._classes}
        name = headers.get(_CLASS_HEADER, "default" if "default" in allowed else next(iter(allowed)))
        if name not in allowed:
            message = f"This key's classes are {', '.join(allowed)}, which leaves out `{name}`."
            raise ApiError(403 if name in self._classes else 400, "invalid_target", message, _CLASS_HEADER)
        chosen = allowed[name]
        if chosen.batch:
            return name, chosen
        ttft_s = _seconds(headers, "x-ekiden-ttft-ms", min(targets.ttft_s for targets in allowed.values()))
        tpot_s = _seconds(headers, "x-ekiden-tpot-ms", min(targets.tpot_s for targets in allowed.values()))
        return name, Targets(ttft_s or chosen.ttft_s, tpot_s or chosen.tpot_s)


def _seconds(headers: Mapping[str, str], name: str, least_s: float) -> float | None:
    if name not in headers:
        return None
    try:
        seconds = float(headers[name]) / 1000
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ApiError(400, "invalid_target", f"`{name}` must be a number above 0.", name)
    if seconds < least_s:
        limit = (
            f"may be no less than {least_s * 1000:g}" if least_s < math.inf else "needs a class that has one"
        )
        raise ApiError(403, "invalid_target", f"For this key, `{name}` {limit}.", name)
    return seconds
