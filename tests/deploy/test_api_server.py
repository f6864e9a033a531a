"""The chart against a real API server."""

import pytest

from ekiden.config.topology import plan_groups
from tests.support.helm import EXAMPLES, RefusedError, Release

pytestmark = pytest.mark.deploy

EVERY_OPTION = {
    "image": {"pullSecrets": ["registry"]},
    "tlsSecret": "certificates",
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "volumes": {
        "weights": {"csi": {"driver": "gcsfuse.csi.storage.gke.io", "volumeAttributes": {"bucketName": "b"}}},
        "compileCache": {"persistentVolumeClaim": {"claimName": "compiled"}},
    },
    "workers": {"nodeSelector": {"spot": "true"}, "tolerations": [{"key": "spot", "operator": "Exists"}]},
    "routers": {"service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}}},
    "head": {"faultTolerance": {"redisAddress": "redis:6379", "redisPassword": {"value": "p"}}},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
}


def validate(api, text):
    arguments = ["--namespace", api.name, "--dry-run=server", "--validate=strict", "--filename", "-"]
    api.server.kubectl("create", *arguments, text=text)


def live_group(api):
    (cluster,) = api.list("rayclusters")
    return cluster["metadata"], cluster["spec"]["workerGroupSpecs"][0]


def scale(api, replicas):
    """The patch that Ray's autoscaler sends."""
    values = {"replicas": replicas, "scaleStrategy": {"workersToDelete": ["a-pod"]}}
    patch = [
        {"op": "replace", "path": f"/spec/workerGroupSpecs/0/{k}", "value": v} for k, v in values.items()
    ]
    api.call("PATCH", f"rayclusters/{live_group(api)[0]['name']}", patch, patch="json")


@pytest.mark.parametrize(("example", "values"), [*((name, {}) for name in EXAMPLES), ("cpu", EVERY_OPTION)])
def test_each_example_is_valid_and_its_config_loads(api, tmp_path, example, values):
    release = Release("--namespace", api.name, example=example, **values)
    validate(api, release.text)
    for name, template in release.templates.items():  # the definition checks less than a pod's admission
        pod = template | {"metadata": template["metadata"] | {"name": name}}
        api.call("POST", "pods", pod, dryRun="All", fieldValidation="Strict")
    config = release.load_config(tmp_path)
    config.check_exposure()
    assert {config.pool(group.members[0].role).node_resource for group in plan_groups(config)} == {
        *release.groups
    }


def test_the_server_does_refuse_a_misspelt_field(api):
    with pytest.raises(RefusedError, match="numOfHost"):
        validate(api, Release("--namespace", api.name).text.replace("numOfHosts", "numOfHost"))


@pytest.mark.parametrize("how", ["--force-conflicts", "--server-side=false"])
def test_upgrades_leave_replicas_and_generated_secrets_alone(api, how):
    api.deploy(how, example="v6e-one-host")
    scale(api, 5)
    (metadata, group), secret = live_group(api), api.secret()
    assert (group["minReplicas"], group["maxReplicas"]) == (0, 2**31 - 1)

    api.deploy(example="v6e-one-host", config={"decode": {"workers": 4}})
    assert "workers: 4" in api.call("GET", "configmaps/demo")["data"]["ekiden.yaml"]
    assert live_group(api)[0]["generation"] == metadata["generation"]

    api.deploy(how, example="v6e-one-host", image={"tag": "next"})
    upgraded = live_group(api)[1]
    assert upgraded["template"]["spec"]["containers"][0]["image"] == "ekiden:next-tpu"
    assert upgraded | {"template": None} == group | {"template": None}
    assert (upgraded["replicas"], api.secret()) == (5, secret)


def test_an_outage_must_be_asked_for_and_a_removed_key_is_gone(api):
    api.deploy(config={"admin_key": "revoked"})
    name = live_group(api)[0]["name"]
    with pytest.raises(RefusedError, match="allowOutage=true"):
        api.deploy(config={"model": "other"})
    api.deploy(config={"model": "other"}, allowOutage=True)
    assert live_group(api)[0]["name"] != name
    assert "revoked" not in str(api.secret())
