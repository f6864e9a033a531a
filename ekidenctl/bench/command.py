"""The command's options. What is slow to import waits until it runs, so that `--help` is quick."""

import secrets
from enum import StrEnum
from typing import Annotated

import typer

from ekiden.core.errors import EkidenError
from ekidenctl import options


class PromptFormat(StrEnum):
    ids = "ids"
    text = "text"


def bench(
    url: Annotated[str, typer.Option(help="The server, such as http://127.0.0.1:8000.")],
    load: options.Load,
    trace: options.TracePath = None,
    workload: options.BuiltIn = None,
    half: options.Half = None,
    scale: options.Scale = 1,
    duration: options.Duration = 60,
    ramp: options.Ramp = 30,
    drain: options.Drain = 120,
    ttft_ms: options.TtftMs = None,
    tpot_ms: options.TpotMs = options.DEFAULT_TPOT_MS,
    chips: Annotated[int, typer.Option(min=1, help="The chips behind the URL, of both pools.")] = 1,
    model: Annotated[str | None, typer.Option(show_default="the server's first")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="EKIDEN_API_KEY", help="Sent as a bearer token.")
    ] = None,
    max_context: Annotated[
        int | None, typer.Option(min=2, help="Longer requests are left out.", show_default="the server's")
    ] = None,
    prompt_format: Annotated[
        PromptFormat, typer.Option(help="Text suits routers that read the prompt's text.")
    ] = PromptFormat.ids,
    tokenizer: Annotated[str | None, typer.Option(help="For text prompts: a hub name or a folder.")] = None,
    vocab_size: Annotated[int, typer.Option(min=16, max=1 << 24, help="Token ids stay below this.")] = 32_000,
    time_scale: Annotated[
        float,
        typer.Option(callback=options.positive, help="The `time_scale` of the cluster's timed workers."),
    ] = 1,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Replay a workload against any OpenAI-style server, and report what it served within targets."""
    from ekidenctl.bench.endpoint import Endpoint
    from ekidenctl.bench.prompts import TextPrompts, id_prompt
    from ekidenctl.bench.run import Bench
    from ekidenctl.load.recorder import Window
    from ekidenctl.load.replay import ReplaySettings
    from ekidenctl.load.workload import open_workload
    from router.generation import Targets

    if (prompt_format is PromptFormat.text) != (tokenizer is not None):
        raise EkidenError("--prompt-format text and --tokenizer go together.")
    encode = TextPrompts.load(tokenizer, vocab_size).encode if tokenizer else id_prompt
    endpoint = Endpoint(url, api_key, model, encode)
    chosen = open_workload(trace, workload, half)
    window = Window(ramp, duration, drain)
    settings = ReplaySettings(
        load, window.deadline_s, vocab_size, max_context, seed, scale, secrets.randbits(64)
    )
    targets = Targets(ttft_ms / 1000 if ttft_ms else chosen.ttft_s, tpot_ms / 1000)
    Bench(endpoint, chosen, settings, window, time_scale).run(targets, chips, as_json=as_json)
