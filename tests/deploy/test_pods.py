"""A release's containers, run as they are rendered, with Ray's own autoscaler and a real API server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.kube_node import Node
from tests.support.processes import FEW_SHAPES

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

REQUEST = {"model": "test", "prompt": "a b c", "max_tokens": 40, "temperature": 0, "ignore_eos": True}


def values(decode_workers, tag):
    decode = FEW_SHAPES | {"workers": decode_workers, "max_sequences": 1}
    config = {"model": "/weights/tiny", "served_name": "test", "prefill": {"workers": 0}, "decode": decode}
    pods = {"image": {"tag": tag}, "routers": {"replicas": 1}, "workers": {"idleSeconds": 3600}}
    return {"example": "cpu", "config": config, **pods}


def test_a_release_serves_grows_and_is_upgraded_slice_by_slice(api, tmp_path):
    write_checkpoint("llama", tmp_path / "weights/tiny")
    api.deploy(**values(1, "old"))
    secret, stop = api.secret(), threading.Event()

    def ready_workers():
        response = node.request(secret["admin-key"], "/admin/cluster")
        return sum(one["state"] == "ready" for one in response.json()["workers"])

    def rollouts():
        return [job.exit_code for job in node.running("rollout")]

    def complete():
        response = node.request(secret["api-key"], "/v1/completions", REQUEST)
        return response.raise_for_status().json()["choices"][0]["text"]

    def keep_asking():
        texts = [complete()]
        while not stop.wait(0.2):
            texts.append(complete())
        return texts

    with ThreadPoolExecutor(1) as client, Node(api, tmp_path) as node:
        expected = complete()
        assert expected
        assert node.request("wrong", "/v1/completions", REQUEST).status_code == 401

        api.deploy(**values(2, "old"))
        node.wait_for(lambda: ready_workers() == 2)
        assert not any(pod.leaving for pod in node.pods.values())

        node.wait_for(lambda: rollouts() == [0])
        old = node.running("worker")
        asking = client.submit(keep_asking)
        try:
            api.deploy("--force-conflicts", **values(2, "new"))
            node.wait_for(lambda: all(pod.leaving for pod in old))
            node.wait_for(lambda: rollouts() == [0, 0])
        finally:
            stop.set()
        assert set(asking.result()) == {expected}
        assert [pod.hook_codes for pod in old] == [[0]] * len(old)
        assert node.most_leaving == 1
        node.wait_for(lambda: ready_workers() == 2)
        # For `kubectl logs`. Ray's autoscaler may have added a pod that no worker took.
        assert sum("ready at" in (pod.folder / "log").read_text() for pod in old) >= 2
        images = {
            pod["spec"]["containers"][0]["image"]
            for pod in api.list("pods")
            if "cpu-1" in pod["metadata"]["name"]
        }
        assert images == {"ekiden:new-cpu"}


def test_rays_autoscaler_asks_for_whole_slices_of_the_right_shapes(api, tmp_path):
    """No TPU pod is started: what is checked is the number that KubeRay would make."""
    model = write_checkpoint("llama", tmp_path / "weights/tiny")
    wide = {"num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 64}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | wide))
    api.deploy(example="v6e-multi-host", config={"model": "/weights/tiny", "decode": {"workers": 3}})

    def replicas():
        (cluster,) = api.list("rayclusters")
        return {group["groupName"]: group["replicas"] for group in cluster["spec"]["workerGroupSpecs"]}

    with Node(api, tmp_path, runs=("head", "controller")) as node:
        node.wait_for(lambda: replicas() == {"tpu-2x4": 1, "tpu-4x4": 3})
