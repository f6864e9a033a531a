"""What the chart renders, with no cluster."""

import json
import re

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from ekiden.config.live import LIVE_KEYS
from ekiden.config.schema import Config, Pool
from tests.support.helm import CHART, ROOT, RefusedError, Release

pytestmark = pytest.mark.deploy

LIVE_EDITS = {
    "prefill": {"workers": 0, "min_workers": 0, "max_workers": 40},
    "decode": {"workers": 9, "min_workers": 3, "max_workers": 90},
    "autoscale": {"start_up_s": 600},
    "slo": {"ttft_ms": 900},
    "classes": {"quick": {"tpot_ms": 10}},
    "tenants": {"a": {"share": 2}},
    "max_queue": 2_000_000,
    "api_keys": {"a": "key"},
    "admin_key": "other",
}


def changed_pods(**values):
    before, after = Release(example="v6e-one-host"), Release(example="v6e-one-host", **values)
    changed = {name for name, template in after.templates.items() if template != before.templates.get(name)}
    same_cluster = before.one("RayCluster")["metadata"] == after.one("RayCluster")["metadata"]
    return changed if same_cluster else "all"


def test_the_values_schema_names_every_key_of_the_config():
    """A misspelt key would otherwise restart the controller, which could then not start."""
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["config"]["properties"]) == set(Config.model_fields)
    assert set(schema["definitions"]["pool"]["properties"]) == set(Pool.model_fields)


def test_live_keys_change_no_pod():
    assert set(LIVE_EDITS) == {key.partition(".")[0] for key in LIVE_KEYS}
    assert changed_pods(config=LIVE_EDITS) == set()
    before, after = Release(example="v6e-one-host"), Release(example="v6e-one-host", config=LIVE_EDITS)
    assert before.one("RayCluster") == after.one("RayCluster")
    assert "subPath" not in after.text  # the kubelet would never update such a mount


@pytest.mark.parametrize(
    ("values", "restarted"),
    [
        ({"config": {"max_context": 4096}}, {"controller", "router"}),  # the controller restarts the workers
        ({"config": {"decode": {"max_sequences": 8}}}, {"controller", "router"}),
        ({"image": {"tag": "next"}}, {"controller", "router", "head", "rollout", "tpu-2x2"}),
        ({"workers": {"nodeSelector": {"spot": "true"}}}, {"rollout", "tpu-2x2"}),
        ({"config": {"model": "Qwen/Qwen3-8B"}}, "all"),
        ({"config": {"speculation": "none"}}, "all"),  # a prediction head has a layer in every page
        ({"config": {"decode": {"tensor_parallel": 8}}}, "all"),
        ({"tlsSecret": "certificates"}, "all"),
    ],
)
def test_other_values_restart_the_pods_that_read_them(values, restarted):
    assert changed_pods(**values) == restarted


@pytest.mark.parametrize(
    ("example", "accelerator", "topology", "hosts", "chips", "slice_head"),
    [
        ("v5e-one-host", "tpu-v5-lite-podslice", "2x2", 1, 4, "TPU-v5litepod-4-head"),
        ("v5e-multi-host", "tpu-v5-lite-podslice", "4x4", 4, 4, "TPU-v5litepod-16-head"),
        ("v6e-ici", "tpu-v6e-slice", "2x4", 1, 8, "TPU-v6e-8-head"),
        ("v6e-multi-host", "tpu-v6e-slice", "4x4", 4, 4, "TPU-v6e-16-head"),
        ("v7-one-host", "tpu7x", "2x2x1", 1, 4, "TPU-v7x-8-head"),
        ("v7-multi-host", "tpu7x", "2x2x2", 2, 4, "TPU-v7x-16-head"),
    ],
)
def test_gke_and_rays_autoscaler_see_the_same_slice(example, accelerator, topology, hosts, chips, slice_head):
    release = Release(example=example)
    group = release.groups[name := f"tpu-{topology}"]
    pod, policy = group["template"]["spec"], {"placement-policy-name": "ekiden-2x2x2"}
    wanted = {"gke-tpu-accelerator": accelerator, "gke-tpu-topology": topology}
    wanted |= policy if example == "v7-multi-host" else {}
    assert pod["nodeSelector"] == {f"cloud.google.com/{key}": value for key, value in wanted.items()}
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": str(chips)}
    assert pod["containers"][0]["image"].endswith("-tpu")
    assert group["numOfHosts"] == hosts
    assert group.keys().isdisjoint({"replicas", "minReplicas", "maxReplicas"})

    cluster = release.one("RayCluster")
    cluster["metadata"]["namespace"] = "default"
    for each in release.groups.values():
        each |= {"minReplicas": 0, "maxReplicas": 2**31 - 1}  # the definition's defaults
    seen = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"][name]["resources"]
    assert seen.items() >= {"TPU": chips, name: chips, slice_head: 1}.items()


def test_values_stay_text(tmp_path):
    texts = [
        "010",
        "no",
        "1e3",
        "null",
        "a: b # c",
        "{{ .Release }}",
        "$(POD_IP) `id`",
        "x\n---\ny: é",
        "*a'\"",
    ]
    keys = {text: [f"{text} key"] for text in texts} | {"digits": ["0123", "0456"]}
    for text in texts:
        config = {"model": text, "served_name": text, "api_keys": keys, "admin_key": text}
        release = Release(config=config, env=[{"name": "A", "value": text}], image={"pullSecrets": [text]})
        loaded = release.load_config(tmp_path)
        assert (loaded.model, loaded.served_name, loaded.admin_key, loaded.api_keys) == (
            text,
            text,
            text,
            keys,
        )
        pod = release.templates["cpu-1"]["spec"]
        assert {"name": "A", "value": text} in pod["containers"][0]["env"]
        assert pod["imagePullSecrets"] == [{"name": text}]
        assert "key" not in release.one("ConfigMap")["data"]["ekiden.yaml"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"config": {"port": 80}}, "config.port is set by the chart"),
        ({"config": {"api_keys": {"a": 123}}}, "want string"),
        ({"config": {"hardware": "tpu-v6e", "runner": "timed"}}, "would hold chips"),
        ({"config": {"admin_key": "a"}, "existingSecret": "mine"}, "belong in its secrets.yaml"),
        ({"worker": {}}, "'worker' not allowed"),
        ({"config": {"decode": {"worker": 3}}}, "'worker' not allowed"),
        ({"config": {"slos": {}}}, "'slos' not allowed"),
    ],
)
def test_wrong_values_are_named(values, message):
    with pytest.raises(RefusedError, match=message):
        Release(**values)


@pytest.mark.parametrize("given", [{}, {"drain_timeout_s": 500.5, "shutdown_grace_s": 700}])
def test_grace_periods_outlast_draining(given):
    templates, config = Release(config=given).templates, Config(**given)
    router = templates["router"]["spec"]
    sleep_s = router["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert 0 < router["terminationGracePeriodSeconds"] - sleep_s - config.shutdown_grace_s < 60
    assert 0 < templates["cpu-1"]["spec"]["terminationGracePeriodSeconds"] - config.drain_timeout_s < 60


def test_a_budget_lets_one_slice_of_each_shape_go():
    budgets = Release(example="v6e-multi-host", config={"decode": {"workers": 3}}).all("PodDisruptionBudget")
    staying = {one["metadata"]["name"]: one["spec"].get("minAvailable") for one in budgets}
    assert staying == {"demo-tpu-4x4": 8, "demo-tpu-2x4": 0, "demo-head": 1, "demo-router": None}


def test_prometheus_is_given_the_admin_key():
    kinds = ["monitoring.coreos.com/v1/PodMonitor", "monitoring.googleapis.com/v1/PodMonitoring"]
    release = Release("--api-versions", ",".join(kinds))
    key = {"name": "demo", "key": "admin-key"}
    assert release.one("PodMonitor")["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"] == key
    assert (
        release.one("PodMonitoring")["spec"]["endpoints"][0]["authorization"]["credentials"]["secret"] == key
    )
    assert key["key"] in release.one("Secret")["data"]


def test_the_chart_names_the_images_versions():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert f"\nray=={chart['annotations']['ray']}\n" in (ROOT / "constraints.txt").read_text()
    pythons = re.findall(r"FROM python:([\d.]+)", (ROOT / "deploy/Dockerfile").read_text())
    assert pythons == [chart["annotations"]["python"]]
