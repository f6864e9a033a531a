"""The commands' options. What is slow to import waits until they run, so that `--help` is quick."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ekidenctl import options

ConfigFile = Annotated[
    Path, typer.Option("--config", metavar="FILE", help="The model, hardware and targets.")
]
TpotMs = Annotated[
    float | None,
    typer.Option(
        "--tpot-ms",
        callback=options.positive,
        help="The target time per output token.",
        show_default=f"the config's, or {options.DEFAULT_TPOT_MS:g}",
    ),
]


def simulate(
    config: ConfigFile,
    load: Annotated[
        str, typer.Option(metavar="N|capacity", help="As for `bench`; `capacity` searches for it.")
    ],
    trace: options.TracePath = None,
    workload: options.BuiltIn = None,
    policy: Annotated[
        str,
        typer.Option(
            help="ekiden, or a baseline: round-robin, lmetric, dynamo, dynamo-overlap, llm-d, llm-d-sticky."
        ),
    ] = "ekiden",
    local_tokens: Annotated[
        int,
        typer.Option(
            min=0, help="Baselines compute a prompt on its decode worker below this many new tokens."
        ),
    ] = 2048,
    swing: Annotated[
        str | None,
        typer.Option(
            metavar="SHARES",
            help="Shares of the load at evenly spaced times of the duration, such as 0.25,1,0.25.",
        ),
    ] = None,
    half: options.Half = None,
    scale: options.Scale = 1,
    duration: options.Duration = 300,
    ramp: options.Ramp = 60,
    drain: options.Drain = 120,
    ttft_ms: options.TtftMs = None,
    tpot_ms: TpotMs = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Predict what a cluster would serve, by running its real policies under a virtual clock."""
    from dataclasses import replace

    from ekiden.config.load import load_config
    from ekidenctl.load.recorder import Window
    from ekidenctl.load.workload import open_workload
    from ekidenctl.sim.run import Scenario
    from ekidenctl.sim.show import show_simulation

    try:
        number = None if load == "capacity" else float(load)
    except ValueError:
        raise typer.BadParameter(
            f"{load!r} is neither a number nor `capacity`.", param_hint="--load"
        ) from None
    shares = () if swing is None else _read_swing(swing)
    scenario = Scenario.aimed(
        load_config(config),
        open_workload(trace, workload, half),
        Window(ramp, duration, drain),
        ttft_ms,
        tpot_ms,
    )
    scenario = replace(scenario, policy=policy, local_tokens=local_tokens, seed=seed, scale=scale)
    show_simulation(replace(scenario, swing=shares), number, as_json=as_json)


def _read_swing(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        shares = tuple(map(float, text.split(",")))
        if all(0 < share <= 1 for share in shares):
            return shares
    message = f"{text!r} is not a list of numbers above 0 and up to 1, such as 0.25,1,0.25."
    raise typer.BadParameter(message, param_hint="--swing")


def plan(
    config: ConfigFile,
    chips: Annotated[int, typer.Option(min=1, max=4096, help="How many chips both pools may use in all.")],
    trace: options.TracePath = None,
    workload: options.BuiltIn = None,
    output: Annotated[Path, typer.Option(help="The config to write. The plot goes beside it.")] = Path(
        "plan.yaml"
    ),
    force: Annotated[bool, typer.Option("--force", help="Replace those two files if they exist.")] = False,
    scale: options.Scale = 1,
    duration: options.Duration = 120,
    ramp: options.Ramp = 60,
    ttft_ms: options.TtftMs = None,
    tpot_ms: TpotMs = None,
) -> None:
    """Search for the split and the parallelism that serve most, and write that config."""
    from dataclasses import replace

    from ekiden.config.load import load_config
    from ekidenctl.load.recorder import Window
    from ekidenctl.load.workload import open_workload
    from ekidenctl.plan.show import show_plan
    from ekidenctl.sim.run import Scenario

    scenario = Scenario.aimed(
        load_config(config), open_workload(trace, workload), Window(ramp, duration, 60), ttft_ms, tpot_ms
    )
    show_plan(replace(scenario, scale=scale), chips, output, force=force)
