"""The real command, against the real HTTP API over a backend with a perfect cache."""

import asyncio
import json
import signal
import subprocess
from itertools import takewhile

import pytest
import typer
from typer.testing import CliRunner

from ekiden.core.errors import EkidenError
from ekidenctl.bench import run
from ekidenctl.bench.command import bench
from router.generation import JobError
from tests.support.processes import EKIDEN, free_port
from tests.support.scripted_api import HANG, MODEL, ScriptedGeneration, serve, step, wait_until
from tests.support.text import SMOLLM2, encode

KEY = "secret"
BRIEF = ["--ramp", "0", "--duration", "0.3", "--ttft-ms", "60000", "--tpot-ms", "60000"]


class Paced(ScriptedGeneration):
    async def next(self):
        await asyncio.sleep(0.01)
        return await super().next()


@pytest.fixture(scope="module")
def server():
    with serve(api_keys={"tenant": KEY}) as api:
        yield api


@pytest.fixture
def api(server):
    """Replies come two tokens at a time. `backend.mishaps` replaces the script of a job, by its number."""
    backend, word = server.backend, encode(" word")
    backend.reset()
    backend.mishaps = {}

    def generate(job):
        def shared(other):
            return len(list(takewhile(bool, map(int.__eq__, job.prompt, other.prompt))))

        cached = max(map(shared, backend.jobs), default=0) // 16 * 16
        starts = range(0, job.max_tokens, 2)
        script = [
            step(word * min(2, job.max_tokens - at), "length" if at == starts[-1] else None, cached)
            for at in starts
        ]
        script = backend.mishaps.get(len(backend.jobs), script)
        backend.jobs.append(job)
        if isinstance(script, JobError):
            raise script
        backend.generations.append(Paced(script))
        return backend.generations[-1]

    backend.generate = generate
    server.url = "http://{}:{}".format(*server.address)
    yield server
    wait_until(backend.all_closed)


@pytest.fixture
def invoke(api, monkeypatch):
    """Runs the command in this process, where it must not freeze other tests' garbage."""
    monkeypatch.setattr(run, "settle_garbage_collector", lambda: None)
    app = typer.Typer()
    app.command()(bench)

    def invoke(*options):
        arguments = ["--url", api.url, "--api-key", KEY, "--load", "1", *BRIEF, *map(str, options)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return invoke


@pytest.fixture
def agents(tmp_path):
    turns = [
        {"t": 0, "in": 64 * blocks, "out": 5, "hash_ids": list(range(blocks)), "think_time": 0.01}
        for blocks in range(1, 13)
    ]
    (tmp_path / "agent.json").write_text(json.dumps({"requests": turns}))
    return tmp_path / "agent.json"


@pytest.fixture
def timed(tmp_path):
    """Four requests in the first 0.3 s, and no more for a minute."""
    rows = [{"timestamp": ms, "input_length": 40, "output_length": 6} for ms in (0, 50, 100, 150, 60_000)]
    (tmp_path / "timed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "timed.jsonl"


@pytest.mark.parametrize(
    "form", [[], ["--prompt-format", "text", "--tokenizer", SMOLLM2]], ids=["ids", "text"]
)
def test_agents_reach_the_ideal_hit_rate_of_a_perfect_cache(api, invoke, agents, form):
    api.backend.max_context = 64 * 12
    result = invoke("--trace", agents, "--load", 3, "--json", *form)
    report = json.loads(result.stdout)
    assert (report["model"], report["load"], report["attainment"], report["refused"]) == (MODEL, 3, 1, 0)
    assert report["cache_hit_rate"] == report["ideal_cache_hit_rate"] > 0.5
    assert report["left_out"] == 1 and "too long for a context of 768" in result.stderr
    _probe, *jobs = api.backend.jobs
    assert [job.max_tokens for job in jobs] == [1] * 3 + [5] * (len(jobs) - 3)
    assert all(len(job.prompt) % 64 == 0 and not job.stop_tokens for job in jobs)


def test_a_timed_trace_counts_each_fate_and_retries_nothing(api, invoke, timed):
    api.backend.mishaps = {
        1: JobError("overloaded", "Full."),
        2: [step([7]), JobError("failed", "Lost.")],
        3: [HANG],
    }
    result = invoke("--trace", timed, "--drain", 1, "--json")
    report = json.loads(result.stdout)
    assert [report[name] for name in ("requests", "refused", "failed", "unfinished", "finished")] == [
        4,
        1,
        1,
        1,
        1,
    ]
    assert (report["attainment"], len(api.backend.jobs)) == (0.25, 5)
    assert "1 request(s) failed: Lost." in result.stderr


def test_a_refused_agent_returns_after_retry_after_in_a_slowed_clock(api, invoke, agents):
    api.backend.mishaps = {2: JobError("overloaded", "Full.")}
    report = json.loads(invoke("--trace", agents, "--time-scale", 2, "--json").stdout)
    assert (report["requests"], report["refused"], report["finished"]) == (1, 1, 1)
    assert api.backend.jobs[2].prompt == api.backend.jobs[3].prompt
    assert report["ttft_p99_ms"] >= 1000 / 2 and report["duration_s"] == 0.3


def test_a_second_run_finds_nothing_cached_by_the_first(invoke, timed):
    for _ in range(2):
        assert json.loads(invoke("--trace", timed, "--json").stdout)["cache_hit_rate"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--api-key", "wrong"], "(?s)401.*--api-key"),
        (["--model", "other"], "(?s)404.*--model"),
        (["--url", "localhost:8000"], "must look like http://"),
        (["--vocab-size", 10_000_000], "(?s)outside the vocabulary.*--vocab-size"),
        (["--scale", 2], "fits a context of 8,192 tokens"),
        (
            ["--scale", 2, "--max-context", 99_999, "--time-scale", 0.001, "--duration", 1e4],
            "(?s)400.*--max-context",
        ),
        (["--prompt-format", "text"], "--tokenizer"),
        (["--trace", "x"], "either --trace"),
    ],
)
def test_a_wrong_set_up_is_explained(invoke, options, message):
    with pytest.RaisesGroup(pytest.RaisesExc(EkidenError, match=message), allow_unwrapped=True):
        invoke("--workload", "8k1k", *options)


def test_a_server_that_is_absent_or_not_ready_is_explained(api, invoke):
    with pytest.raises(EkidenError, match=r"Cannot reach http://127\.0\.0\.1"):
        invoke("--workload", "8k1k", "--url", f"http://127.0.0.1:{free_port()}")
    api.backend.unready_reason = "No worker is ready."
    with pytest.raises(EkidenError, match="No worker is ready"):
        invoke("--workload", "8k1k", "--url", f"{api.url}/v1/")


def test_ctrl_c_prints_what_was_measured(api, agents):
    command = [
        EKIDEN,
        "bench",
        "--url",
        api.url,
        "--api-key",
        KEY,
        "--trace",
        agents,
        "--load",
        "1",
        "--ramp",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(api.backend.jobs) > 4)
        finally:
            process.send_signal(signal.SIGINT)
        table, notes = process.communicate()
    assert process.returncode == 130 and "stopped early" in notes and "Traceback" not in notes
    assert "Attainment (TTFT 2000 ms, TPOT 50 ms)" in table and "n/a" not in table
