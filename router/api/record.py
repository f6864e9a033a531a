"""What became of one request: numbers and the config's own names, never the client's text."""

import logging
import sys
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, get_args

import orjson

from router.api.reply import Usage
from router.generation import Journey, Targets

Result = Literal["met", "slow_ttft", "slow_tpot", "refused", "failed"]
RESULTS: tuple[Result, ...] = get_args(Result)
REFUSALS = ("overloaded", "unavailable", "shutting_down")
_FAILURES = ("generation_failed", "internal_error")

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Record:
    id: str
    api: str
    tenant: str
    class_name: str = ""
    targets: Targets = field(default_factory=Targets)
    outcome: str = "cancelled"  # or ok, or an error's code
    read_s: float | None = None  # receiving, parsing and tokenising
    ttft_s: float | None = None
    tpot_s: float | None = None
    total_s: float = 0
    usage: Usage = field(default_factory=Usage)
    journey: Journey = field(default_factory=Journey)
    prefill_worker: str | None = None
    decode_worker: str | None = None

    @property
    def result(self) -> Result | None:
        """None if it says nothing of the service: the request was wrong, or its client left in good time."""
        if self.outcome in REFUSALS and self.ttft_s is None:
            return "refused"
        if self.outcome in REFUSALS or self.outcome in _FAILURES:
            return "failed"
        if self.outcome not in ("ok", "cancelled"):
            return None
        miss = self.targets.miss(self.total_s if self.ttft_s is None else self.ttft_s, self.tpot_s or 0)
        return miss or ("met" if self.outcome == "ok" else None)

    def stages_s(self) -> dict[str, float | None]:
        """In order. A stage that did not end is None."""
        journey, decode_s = self.journey, None
        if self.outcome == "ok" and self.ttft_s is not None:
            decode_s = max(0, self.total_s - self.ttft_s - (journey.hand_off_s or 0))
        return {
            "read": self.read_s,
            "queue": journey.queued_s,
            "prefill": journey.prefill_s,
            "hand_off": journey.hand_off_s,
            "decode": decode_s,
        }


def log_records_to_stdout() -> None:
    """Bare lines of JSON, apart from the messages on stderr, are what log collectors parse."""
    _log.handlers, _log.propagate = [logging.StreamHandler(sys.stdout)], False


def log_record(record: Record) -> None:
    line = {
        "time": datetime.now(UTC),
        "id": record.id,
        "api": record.api,
        "tenant": record.tenant,
        "class": record.class_name,
        "outcome": record.outcome,
        "result": record.result,
        "ttft_ms": _ms(record.ttft_s),
        "tpot_ms": _ms(record.tpot_s),
        "total_ms": _ms(record.total_s),
        "stages_ms": {stage: _ms(seconds) for stage, seconds in record.stages_s().items()},
        "prompt_tokens": record.usage.prompt_tokens,
        "cached_tokens": record.usage.cached_by_tier,
        "completion_tokens": record.usage.completion_tokens,
        "prefill_worker": record.prefill_worker,
        "decode_worker": record.decode_worker,
        "moves": record.journey.moves,
        "recoveries": record.journey.recoveries,
    }
    _log.info(orjson.dumps(line).decode())


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
