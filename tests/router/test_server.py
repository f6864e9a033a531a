"""A router process and a timed worker, as an operator meets them: edits, figures, logs and signals."""

import json
import re
import resource
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from anthropic import Anthropic

from tests.support.processes import EKIDEN, Deployment, free_port, wait_for

DASHBOARD = Path(__file__).parents[2] / "deploy/grafana/ekiden.json"
SECRETS = {
    "api_keys": {"alice": "hush-alice", "bob": "hush-bob"},
    "admin_key": "hush-admin",
    "cluster_secret": "hush-of-the-whole-cluster",
}
PROMPT = "hush, " * 300
ENDLESS = 7000  # tokens: more than ten minutes of them


def deployment(folder, address, secrets=SECRETS):
    (folder / "secrets.yaml").write_text(yaml.safe_dump(secrets))
    keys = {"runner": "timed", "hardware": "tpu-v5e", "profile": {"step": {"fixed_s": 0.1}}}
    one = Deployment(folder, secrets_file="secrets.yaml", worker_addresses=[address], **keys)
    one.http.headers["authorization"], one.client.api_key = "Bearer hush-admin", "hush-alice"
    return one


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    port = free_port()
    with deployment(tmp_path_factory.mktemp("worker"), f"127.0.0.1:{port}") as one:
        one.start("worker", "--role", "decode", "--port", port)
        yield f"127.0.0.1:{port}"
        assert "hush" not in one.log()


@contextmanager
def few_files():
    """What is started here inherits a low soft limit, as from a shell."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard - 1), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def router(tmp_path, worker):
    with deployment(tmp_path, worker) as one:
        with few_files():
            one.start("router")
        one.wait_until_ready(workers=1)
        yield one
        assert "hush" not in one.log()
        assert "Traceback" not in one.log()


@contextmanager
def open_stream(router):
    with router.complete(PROMPT, ENDLESS, stream=True).parse() as stream:
        next(stream)
        yield stream


def status(router, *options):
    command = [EKIDEN, "status", "--config", router.path, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def request_lines(router):
    return [json.loads(line) for line in router.log().splitlines() if re.fullmatch(r"\{.*\}", line)]


def check_dashboard(metrics):
    """Each metric that a panel names is exported, with each label that the panel uses."""
    exported = {}
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", metrics, re.M):
        exported.setdefault(name, {"job"}).update(re.findall(r'(\w+)="', labels))
    targets = [target for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        names = re.findall(r"ekiden_\w+", target["expr"])
        grouped = ",".join(re.findall(r"by \((.*?)\)", target["expr"]))
        used = re.findall(r"\w+", grouped) + re.findall(r'(\w+)[!=]+~?"', target["expr"])
        used += re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        assert set(used) <= set().union(*(exported[name] for name in names)), target


def test_edits_apply_under_a_running_stream_and_every_view_agrees(router):
    def cached_tokens(key):
        router.client.api_key = key
        prompt = f"No other test has put this in the worker's cache. {PROMPT}"
        return router.complete(prompt, 2).parse().usage.prompt_tokens_details.cached_tokens

    def problem():
        return router.http.get("/admin/cluster").json()["config_problem"]

    assert [cached_tokens(key) > 0 for key in ("hush-alice", "hush-bob", "hush-alice")] == [
        False,
        False,
        True,
    ]
    secrets = router.folder / "secrets.yaml"
    with open_stream(router) as stream:
        secrets.write_text("api_keys: {alice: *hush-new}\n")
        assert "secrets.yaml, line 1" in wait_for(problem)
        assert "secrets.yaml, line 1" in router.log()
        assert "ekiden_config_refused 1.0" in router.http.get("/metrics").text
        shown = subprocess.run(
            [EKIDEN, "status", "--url", router.url, "--admin-key", "hush-admin"],
            capture_output=True,
            text=True,
        )
        assert re.search(r"test: ready.*line 1.*decode-.*1 in flight", shown.stdout, re.S), shown
        assert cached_tokens("hush-bob")

        secrets.write_text(yaml.safe_dump(SECRETS | {"api_keys": {"alice": "hush-new"}}))
        router.path.write_text(yaml.safe_dump(router.config | {"slo": {"ttft_ms": 1}}))
        wait_for(lambda: router.http.get("/admin/status").json()["targets"]["ttft_ms"] == 1)
        assert problem() is None
        with pytest.raises(openai.AuthenticationError):
            cached_tokens("hush-alice")
        assert len(request_lines(router)) == 4  # the stream has not ended
        next(stream)

    router.wait_until_idle()
    assert cached_tokens("hush-new")
    wait_for(lambda: len(request_lines(router)) == 6)
    first, *_, last = request_lines(router)
    assert (first["tenant"], first["result"], last["result"]) == ("alice", "met", "slow_ttft")
    assert sum(last["stages_ms"].values()) <= last["total_ms"] + 1
    assert last["cached_tokens"]["device"] > 0
    assert json.loads(status(router, "--json").stdout)["workers"][0]["state"] == "ready"
    assert "admin key" in status(router, "--admin-key", "hush-new").stderr
    check_dashboard(router.http.get("/metrics").text)


def test_a_conversation_is_cached_across_apis_and_billing_lines(router):
    messages, options = (
        [{"role": "user", "content": PROMPT}],
        {"model": "test", "extra_body": {"ignore_eos": True}},
    )
    chat = router.client.chat.completions.create(
        messages=[{"role": "system", "content": "Be brief."}, *messages], max_tokens=1, **options
    )
    response = router.client.responses.create(
        instructions="Be brief.", input=messages, max_output_tokens=2, **options
    )
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    with Anthropic(base_url=router.url, api_key="hush-alice") as client:
        message = client.messages.create(system=system, messages=messages, max_tokens=2, **options)
    assert chat.usage.prompt_tokens_details.cached_tokens == 0
    assert message.usage.cache_read_input_tokens == response.usage.input_tokens_details.cached_tokens >= 512
    assert (message.stop_reason, response.status) == ("max_tokens", "incomplete")


def test_sigterm_waits_for_open_requests_and_takes_no_more(router):
    (process,) = router.processes
    with open_stream(router):  # it holds the router open, however slow this test is
        short = router.complete(PROMPT, 10, stream=True).parse()
        process.terminate()
        wait_for(lambda: router.http.get("/ready").status_code == 503)
        assert router.http.get("/health").status_code == 200
        with pytest.raises(openai.InternalServerError, match="shutting down") as refused:
            router.complete(PROMPT, 1)
        assert refused.value.response.headers["retry-after"]
        assert list(short)[-1].choices[0].finish_reason == "length"
    assert process.wait(60) == 0


def test_a_router_may_hold_all_the_sockets_that_it_can_and_ctrl_c_does_not_wait(router):
    (process,) = router.processes
    soft, hard = psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard
    with open_stream(router) as stream:
        process.terminate()
        wait_for(lambda: router.http.get("/ready").status_code == 503)
        router.interrupt(process)
        assert process.wait(60) == 0  # the grace period is twice that
        with pytest.raises((openai.APIError, httpx.TransportError)):
            list(stream)


def test_a_router_with_the_wrong_secret_says_so(tmp_path, worker):
    def told():
        with suppress(httpx.TransportError):
            return "cluster_secret" in router.http.get("/ready").text

    with deployment(tmp_path, worker, SECRETS | {"cluster_secret": "hush-of-another-cluster"}) as router:
        router.start("router")
        wait_for(told, timeout_s=200)
        assert "cluster_secret" in router.log()
        assert "hush" not in router.log()
