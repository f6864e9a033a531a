"""The real commands, as a user runs them."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import openai
import pytest

from tests.support.pools import settle, wait_until_gone
from tests.support.processes import EKIDEN, Deployment, free_port
from tests.support.references import REAL_MODEL, chat_references, tiny_reference


def test_ray_serves_the_real_model_from_two_pools_and_ctrl_c_ends_it_all(tmp_path):
    pool = {"max_sequences": 2, "max_step_tokens": 32}
    config = {"max_context": 1024, "remote_prefill": "always", "compile_cache": str(tmp_path / "compiled")}
    with Deployment(tmp_path, model=REAL_MODEL, prefill=pool, decode=pool, **config) as cluster:
        process = cluster.start("serve")
        cluster.wait_until_ready(workers=2)
        before = cluster.workers()
        assert before["prefill-0"]["pid"] != before["decode-0"]["pid"]

        def chat(reference, **options):
            return cluster.client.chat.completions.with_raw_response.create(
                model="test", messages=reference.messages, max_tokens=len(reference.continuation), **options
            )

        def check(reference):
            reply = chat(reference, temperature=0, stream=True, stream_options={"include_usage": True})
            assert reply.headers["x-ekiden-prefill-worker"] == "prefill-0"
            assert reply.headers["x-ekiden-decode-worker"] == "decode-0"
            *chunks, last = reply.parse()
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reference.text
            assert last.usage.prompt_tokens == len(reference.prompt)
            return last.usage.prompt_tokens_details.cached_tokens

        *short, long = chat_references()
        assert check(long) == 0
        with ThreadPoolExecutor() as threads:
            assert max(threads.map(check, [long, *short])) > 600
        chat(short[0], temperature=0.7, top_p=0.9, seed=1, extra_body={"top_k": 5})
        assert cluster.pulled_bytes("grpc") > 0
        cluster.wait_until_idle()
        assert [w["compilations"] for w in cluster.workers().values()] == [
            w["compilations"] for w in before.values()
        ]

        family = cluster.family(process)
        assert not {"monitor.py", "dashboard.py"} & {Path(word).name for p in family for word in p.cmdline()}
        sockets = [connection for member in family for connection in member.net_connections()]
        assert len(sockets) > 10
        assert all(is_loopback(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end)

        cluster.interrupt(process)
        assert process.wait(30) == 0
        wait_until_gone([member.pid for member in family])
        assert "Traceback" not in cluster.log()


def test_a_killed_worker_and_a_drained_one_are_replaced_and_their_streams_go_on(tmp_path, tiny):
    config = tiny | {"prefill": {"workers": 0}, "decode": tiny["decode"] | {"workers": 2}}
    with Deployment(tmp_path, **config) as cluster:
        cluster.start("serve")
        cluster.wait_until_ready(workers=2)
        expected = cluster.complete([5, 6, 7], 500).parse().choices[0].text

        def kill(worker):
            os.kill(worker["pid"], signal.SIGKILL)

        def drain(worker):
            cluster.http.post(f"/admin/workers/{worker['id']}/drain").raise_for_status()

        for disturb in (kill, drain):
            reply = cluster.complete([5, 6, 7], 500, stream=True)
            worker = cluster.workers()[reply.headers["x-ekiden-decode-worker"]]
            disturb(worker)
            assert "".join(chunk.choices[0].text for chunk in reply.parse()) == expected
            settle(cluster, prefill=0, decode=2, without={worker["pid"]})
        assert cluster.http.post("/admin/workers/nobody/drain").status_code == 404
        cluster.wait_until_idle()


def test_workers_and_a_router_run_without_ray(tmp_path, tiny):
    with Deployment(tmp_path, remote_prefill="always", **tiny) as cluster:
        processes = [
            cluster.start("router"),
            cluster.start("-m", "prefill_worker"),
            cluster.start("worker", "--role", "decode"),
        ]
        cluster.wait_until_ready(workers=2)
        reply = cluster.complete(tiny_reference("qwen3").prompt, 8)
        assert reply.headers["x-ekiden-prefill-worker"].startswith("prefill-")
        assert reply.headers["x-ekiden-decode-worker"].startswith("decode-")
        assert reply.parse().usage.completion_tokens == 8
        with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
            cluster.complete([5] * 5000, 1)
        for process in processes:
            process.terminate()
        assert [process.wait(30) for process in processes] == [0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--port", "{port}"], "port {port} is taken"),
        (["router", "--port", "{port}"], "port {port} is taken"),
        (["worker", "--role", "decode", "--port", "{port}"], "the port is taken"),
        (
            ["serve", "--config", "bad.yaml"],
            "bad.yaml, line 2: decode.worker: unknown key; did you mean workers?",
        ),
        (
            ["serve", "--port", "{free}", "--model", "."],
            "GPT2LMHeadModel is not supported. Ekiden supports Llama",
        ),
    ],
)
def test_a_bad_start_says_why_without_a_traceback(tmp_path, arguments, message):
    (tmp_path / "bad.yaml").write_text("decode:\n  worker: 2\n")
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"port": taken.getsockname()[1], "free": free_port()}
        command = [EKIDEN, *(argument.format(**ports) for argument in arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert message.format(**ports) in done.stderr
    assert "Traceback" not in done.stderr


def test_a_model_that_does_not_fit_stops_ray_with_its_memory_budget(tmp_path, tiny):
    with Deployment(
        tmp_path, **tiny | {"prefill": {"workers": 0}, "decode": {"kv_cache_gib": 1e6}}
    ) as cluster:
        assert cluster.start("serve").wait(120) == 1
        assert "weights 0.00, KV cache" in cluster.log()
        assert "Traceback" not in cluster.log()


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
