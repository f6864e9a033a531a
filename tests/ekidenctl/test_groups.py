"""Groups that span hosts, under `ekiden serve` on a Ray cluster of several nodes."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tokenizers import Tokenizer

from ekiden.config.topology import CHIPS, CHIPS_PER_SLICE_HOST
from tests.support.checkpoints import write_checkpoint
from tests.support.pools import edit, pids, settle, wait_until_gone
from tests.support.processes import Deployment
from tests.support.ray_cluster import RAY_ENVIRONMENT, ray_cluster
from tests.support.references import tiny_reference


def node_of(worker):
    return next(parent.pid for parent in psutil.Process(worker["pid"]).parents() if parent.name() == "raylet")


def test_a_group_is_added_whole_and_restarted_whole_and_streams_finish_rightly(tmp_path):
    reference, model = tiny_reference("llama"), write_checkpoint("llama", tmp_path / "model")
    pool = {"workers": 1, "max_sequences": 1}
    config = {
        "model": str(model),
        "compile_cache": str(tmp_path / "compiled"),
        "kv_transfer": "ici",
        "devices_per_host": 1,
        "remote_prefill": "always",
        "prefill": pool | {"max_step_tokens": 16},
        "decode": pool | {"max_step_tokens": 1},
    }
    # Each node has room for both hosts of a group, so it is the placement group that keeps them apart.
    with ray_cluster(2, 2) as address, Deployment(tmp_path, ray_address=address, **config) as cluster:
        cluster.start("serve", env=RAY_ENVIRONMENT)
        cluster.wait_until_ready(workers=2)
        whole = cluster.complete(reference.prompt, 400).parse().choices[0].text
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        assert whole.startswith(tokenizer.decode(reference.continuation).rstrip("\ufffd"))
        assert cluster.pulled_bytes("ici") > 0  # with one group, the hand-off has no other way

        edit(cluster, **{role: config[role] | {"workers": 2} for role in ("prefill", "decode")})
        settle(cluster, prefill=2, decode=2)
        before = cluster.workers()
        for index in range(2):
            assert node_of(before[f"prefill-{index}"]) != node_of(before[f"decode-{index}"])

        with ThreadPoolExecutor() as threads:
            replies = list(
                threads.map(lambda _: cluster.complete(reference.prompt, 400, stream=True), range(6))
            )
            busiest = max(cluster.workers().values(), key=lambda w: (w["role"] == "decode", w["running"]))
            psutil.Process(busiest["pid"]).kill()
            texts = threads.map(
                lambda reply: "".join(part.choices[0].text for part in reply.parse()), replies
            )
            assert list(texts) == [whole] * 6

        doomed = {worker["pid"] for name, worker in before.items() if name[-1] == busiest["id"][-1]}
        settle(cluster, prefill=2, decode=2, without=doomed)
        assert {worker["pid"] for worker in before.values()} - pids(cluster) == doomed
        wait_until_gone(doomed)
        cluster.wait_until_idle()


def test_heads_that_do_not_divide_are_refused_before_ray_starts(tmp_path):
    model = write_checkpoint("llama", tmp_path / "model")
    with Deployment(tmp_path, model=str(model), decode={"tensor_parallel": 3}) as cluster:
        assert cluster.start("serve").wait(60) == 1
        assert "8 attention heads do not divide by 3" in cluster.log()
        assert "Starting Ray" not in cluster.log()


@pytest.mark.parametrize("hardware", CHIPS)
def test_ray_knows_every_slice_and_counts_its_hosts_as_we_do(hardware):
    from ray._private.accelerators.tpu import VALID_TPU_TOPOLOGY
    from ray.util.tpu import get_tpu_worker_resources

    from ekidenctl.pools.resources import TPU_VERSIONS

    for chips, shape in CHIPS[hardware].slices.items():
        assert shape in VALID_TPU_TOPOLOGY[TPU_VERSIONS[hardware]]
        hosts, bundle = get_tpu_worker_resources(
            shape, TPU_VERSIONS[hardware], chips_per_vm=CHIPS_PER_SLICE_HOST
        )
        assert (hosts, bundle["TPU"]) == (chips // CHIPS_PER_SLICE_HOST, CHIPS_PER_SLICE_HOST)
