"""docker-compose.yml, as Compose reads it, with its commands run as processes."""

import json
import re
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

from tests.support.checkpoints import write_checkpoint
from tests.support.containers import Container, new_address, publish
from tests.support.helm import ROOT, run
from tests.support.processes import FEW_SHAPES, wait_for

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def services():
    return json.loads(run("docker-compose", "--project-directory", ROOT, "config", "--format=json"))[
        "services"
    ]


def test_pools_can_be_scaled_and_only_the_router_is_published(services):
    assert not any("container_name" in service for service in services.values())
    ports = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert [(name, port["host_ip"]) for name, (port,) in ports.items()] == [("router", "127.0.0.1")]
    build = services["router"]["build"]
    assert re.search(rf"AS {build['target']}$", (ROOT / build["dockerfile"]).read_text(), re.MULTILINE)


def test_its_commands_serve_from_several_workers_behind_one_name(services, tmp_path):
    config = yaml.safe_load((ROOT / "deploy/compose/ekiden.yaml").read_text())
    config |= {"model": str(write_checkpoint("llama", tmp_path / "model")), "served_name": "test"}
    pool = FEW_SHAPES | {"max_sequences": 1}
    config |= {"prefill": pool, "decode": pool, "remote_prefill": "always"}
    (tmp_path / "ekiden.yaml").write_text(yaml.safe_dump(config))
    names, containers, log = {"prefill": [], "decode": []}, {}, tmp_path / "log"

    def start(service):
        address = new_address()
        words = [word.replace("/etc/ekiden", str(tmp_path)) for word in services[service]["command"]]
        command = [word.replace("0.0.0.0", address) for word in words]
        containers[address] = Container(command, address, {}, tmp_path, log)
        stack.callback(containers[address].kill)
        if service in names:
            names[service].append(address)
            publish(names)
        return containers[address]

    def ready_roles():
        assert not any(container.process.poll() for container in containers.values())
        with suppress(httpx.TransportError):
            return sorted(
                one["role"] for one in http.get("/admin/cluster").json()["workers"] if one["state"] == "ready"
            )

    with (
        ExitStack() as stack,
        httpx.Client(base_url="http://127.0.0.1:8000", trust_env=False, timeout=120) as http,
    ):
        stack.callback(lambda: print(log.read_text()))
        router, _, first = map(start, ["router", "prefill", "decode"])
        wait_for(lambda: ready_roles() == ["decode", "prefill"], timeout_s=280)
        assert router.exec(services["router"]["healthcheck"]["test"][1:]).wait() == 0
        start("decode")
        wait_for(lambda: ready_roles() == ["decode", "decode", "prefill"], timeout_s=280)

        request = {
            "model": "test",
            "prompt": "a b c " * 20,
            "max_tokens": 8,
            "temperature": 0,
            "ignore_eos": True,
        }
        before = http.post("/v1/completions", json=request).raise_for_status()
        assert first.stop(grace_s=130) == 0
        after = http.post("/v1/completions", json=request).raise_for_status()
        assert after.json()["choices"] == before.json()["choices"]
        assert after.json()["usage"]["completion_tokens"] == 8
