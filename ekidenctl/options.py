"""The options that several commands have. Nothing slow to import belongs here."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_TPOT_MS = 50.0


class WorkloadName(StrEnum):
    fixed = "8k1k"
    agentic = "agentic"


class HalfName(StrEnum):
    even = "even"
    odd = "odd"


def not_negative(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number of 0 or more.")
    return value


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number above 0.")
    return value


ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A YAML config.")]
TracePath = Annotated[
    Path | None,
    typer.Option("--trace", help="A Weka, Mooncake or Azure trace: a file, a folder or a tar archive."),
]
BuiltIn = Annotated[WorkloadName | None, typer.Option("--workload", help="A built-in workload, if no trace.")]
Half = Annotated[HalfName | None, typer.Option("--half", help="Replay every other conversation.")]
Load = Annotated[
    float,
    typer.Option(
        "--load", callback=positive, help="Live agents or clients; for a timed trace, a multiple of its rate."
    ),
]
Scale = Annotated[
    float, typer.Option("--scale", callback=positive, help="Multiplies all lengths, to suit a small model.")
]
Duration = Annotated[float, typer.Option("--duration", callback=positive, help="Seconds to measure for.")]
Ramp = Annotated[float, typer.Option("--ramp", callback=not_negative, help="Seconds of load before that.")]
Drain = Annotated[
    float,
    typer.Option("--drain", callback=not_negative, help="Seconds that measured requests then get to finish."),
]
TtftMs = Annotated[
    float | None,
    typer.Option(
        "--ttft-ms",
        callback=positive,
        help="The target time to the first token.",
        show_default="the config's, if there is one; else 2000 for agents and 5000 otherwise",
    ),
]
TpotMs = Annotated[
    float, typer.Option("--tpot-ms", callback=positive, help="The target time per output token.")
]
Seed = Annotated[int, typer.Option("--seed", help="Decides which agent plays which conversations.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
