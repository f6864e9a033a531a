"""Stands in for all that would act on the API server's objects: KubeRay's operator, the Deployment and Job
controllers, the cluster's DNS, and a kubelet, which runs each container's command as it is written.
"""

import json
import re
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

import httpx

from tests.support.containers import Container, new_address, publish
from tests.support.processes import free_port, wait_for

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_DIRECT = {"trust_env": False, "verify": False}  # plain HTTP, so there is no need to load certificates


class Pod:
    """Its volumes are folders, and it is given an address and a port where pods would each have their own."""

    def __init__(self, node, pod):
        self.name, self.labels, self._spec = pod["metadata"]["name"], pod["metadata"]["labels"], pod["spec"]
        self.address, self.folder = new_address(), node.folder / self.name
        self.leaving, self.hook_codes, self._api = False, [], node.api
        self._service = node.service
        self._local = {
            "/etc/ekiden": self.folder / "config",
            "/weights": node.folder / "weights",
            "/compiled": node.folder / "compiled",
            _ACCOUNT: self.folder / "account",
            "0.0.0.0": self.address,
            "6380": free_port(),
        }
        self._files = None
        self._write_account()
        self.refresh_config()
        self.containers = [self._start(one, node.env) for one in self._spec["containers"]]
        status = {"status": {"podIP": self.address, "containerStatuses": [self._status()]}}
        self._api.call("PATCH", f"pods/{self.name}/status", status, patch="merge")

    def refresh_config(self):
        """By a swap of symlinks, as the kubelet does."""
        files = {}
        for volume in self._spec.get("volumes", []):
            for source in volume.get("projected", {}).get("sources", []):
                if "configMap" in source:
                    data = self._api.call("GET", f"configmaps/{source['configMap']['name']}")["data"]
                    files |= {name: self._localise(text) for name, text in data.items()}
                else:
                    secret = self._api.secret(source["secret"]["name"])
                    files |= {item["path"]: secret[item["key"]] for item in source["secret"]["items"]}
        if files != self._files:
            self._files, version = files, Path(tempfile.mkdtemp(dir=self.folder))
            for name, text in files.items():
                (version / name).write_text(text)
            (self.folder / "next").symlink_to(version)
            (self.folder / "next").replace(self.folder / "config")

    def is_ready(self):
        probe = self._spec["containers"][0]["readinessProbe"]
        with suppress(OSError, httpx.TransportError):
            if target := probe.get("httpGet"):
                url = f"http://{self.address}:{target['port']}{target['path']}"
                return httpx.get(url, **_DIRECT).is_success
            socket.create_connection((self.address, self._localise(str(probe["tcpSocket"]["port"])))).close()
            return True

    def terminate(self):
        for spec, container in zip(self._spec["containers"], self.containers, strict=True):
            hook = spec.get("lifecycle", {}).get("preStop", {})
            if "exec" in hook:
                self.hook_codes.append(container.exec([*map(self._localise, hook["exec"]["command"])]).wait())
            elif "sleep" in hook:  # which is for the Service to stop sending requests here
                with self._service:
                    pass
            container.stop(self._spec["terminationGracePeriodSeconds"])
        self._api.call("DELETE", f"pods/{self.name}", gracePeriodSeconds=0)

    @property
    def exit_code(self):
        return self.containers[0].process.poll()

    def _start(self, container, env):
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {})
            if key := source.get("secretKeyRef"):
                value = self._api.secret(key["name"])[key["key"]]
            elif field := source.get("fieldRef"):
                value = {"status.podIP": self.address, "metadata.name": self.name}[field["fieldPath"]]
            else:
                value = self._localise(variable["value"])
            env = env | {variable["name"]: value}
        words = [self._localise(word) for word in [*container["command"], *container.get("args", [])]]
        command = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in words]
        return Container(command, self.address, env, self.folder, self.folder / "log")

    def _localise(self, text):
        return re.sub(
            rf"(?<!\w)({'|'.join(map(re.escape, self._local))})\b", lambda it: str(self._local[it[0]]), text
        )

    def _write_account(self):
        (folder := self._local[_ACCOUNT]).mkdir(parents=True)
        if name := self._spec.get("serviceAccountName"):
            token = self._api.call("POST", f"serviceaccounts/{name}/token", {"spec": {}})["status"]["token"]
            (folder / "token").write_text(token)
            (folder / "namespace").write_text(self._api.name)
            (folder / "ca.crt").symlink_to(self._api.server.cert)

    def _status(self):
        name = self._spec["containers"][0]["name"]
        return {"name": name, "state": {"running": {}}, "ready": True, "image": "", "imageID": ""}


class Node:
    """It has room for the pods of the components in `runs`. Others are never made."""

    def __init__(self, api, folder, runs=("head", "controller", "router", "rollout", "worker")):
        self.api, self.folder, self._runs = api, folder, runs
        self.pods = {}  # all that there have been
        self.most_leaving = 0  # workers' pods, at one time
        self.service = threading.Lock()
        self._scratch = tempfile.TemporaryDirectory()  # short enough for Ray's sockets
        self.env = {
            "PYTHONPATH": str(Path(__file__).with_name("pod_site")),
            "RAY_TMPDIR": self._scratch.name,
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(api.server.port),
            "KUBERNETES_SERVICE_PORT_HTTPS": str(api.server.port),
        }
        self._threads, self._closed = ThreadPoolExecutor(16), threading.Event()
        self._tasks = []

    def __enter__(self):
        self._tasks.append(self._threads.submit(self._run))
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._tasks[0].exception()
        for pod in self.pods.values():
            for container in pod.containers:
                container.kill()
            print(f"--- {pod.name}\n{(pod.folder / 'log').read_text()[-4000:]}")
        self._threads.shutdown()

    def running(self, component):
        pods = list(self.pods.values())
        return [
            pod for pod in pods if pod.labels["app.kubernetes.io/component"] == component and not pod.leaving
        ]

    def request(self, key, path, body=None):
        """Through the routers' Service, once it has a ready one."""
        options = {"json": body, "headers": {"Authorization": f"Bearer {key}"}, "timeout": 280, **_DIRECT}

        def attempt():
            with self.service:
                urls = (
                    f"http://{one.address}:8000{path}" for one in self.running("router") if one.is_ready()
                )
                return (url := next(urls, None)) and httpx.request("POST" if body else "GET", url, **options)

        return self.wait_for(attempt)

    def wait_for(self, condition):
        def check():
            for task in self._tasks:
                assert not task.done() or task.result() is None
            assert not [pod.name for pod in list(self.pods.values()) if pod.exit_code and not pod.leaving]
            return condition()

        return wait_for(check, timeout_s=280)

    def _run(self):
        while not self._closed.wait(0.5):
            pods = self.api.list("pods")
            self._kubelet(pods)
            for cluster in self.api.list("rayclusters"):
                self._operate(cluster, pods)
                self._name_services(cluster["metadata"]["name"], pods)
            if any(head.is_ready() for head in self.running("head")):  # spares the others a restart
                for deployment in self.api.list("deployments"):
                    self._roll(deployment, pods)
                for job in self.api.list("jobs"):
                    if job["metadata"]["name"] not in self.pods:
                        self._create(job["metadata"]["name"], job["spec"]["template"])

    def _kubelet(self, pods):
        leaving = [one["metadata"] for one in pods if "deletionTimestamp" in one["metadata"]]
        self.most_leaving = max(self.most_leaving, sum("ray.io/group" in one["labels"] for one in leaving))
        for metadata in leaving:
            if not (pod := self.pods[metadata["name"]]).leaving:
                pod.leaving = True
                self._tasks.append(self._threads.submit(pod.terminate))
        for pod in [*self.running("controller"), *self.running("router")]:
            pod.refresh_config()

    def _operate(self, cluster, pods):
        name, spec = cluster["metadata"]["name"], cluster["spec"]
        if not self.running("head"):
            template = spec["headGroupSpec"]["template"]
            template["spec"]["containers"].append(self._autoscaler(name, spec["autoscalerOptions"]))
            self._create_ray_pod(name, "head", "headgroup", template)
        for group in spec["workerGroupSpecs"]:
            own = [one for one in pods if one["metadata"]["labels"].get("ray.io/group") == group["groupName"]]
            unwanted = group.get("scaleStrategy", {}).get("workersToDelete", [])
            self._delete([one for one in own if one["metadata"]["name"] in unwanted])
            for _ in range(group["replicas"] * group["numOfHosts"] - len(own)):
                self._create_ray_pod(name, "worker", group["groupName"], group["template"])

    def _autoscaler(self, cluster, options):
        env = {
            "RAY_KUBERAY_CLIENT_CERT_PATH": self.api.server.cert,
            "RAY_KUBERAY_CLIENT_KEY_PATH": self.api.server.key,
            "RAY_KUBERAY_CA_CERT_PATH": self.api.server.cert,
            "AUTOSCALER_UPDATE_INTERVAL_S": 1,
        }
        return {
            "name": "autoscaler",
            "image": "any",
            "command": [
                "ray",
                "kuberay-autoscaler",
                "--cluster-name",
                cluster,
                "--cluster-namespace",
                self.api.name,
            ],
            "env": options["env"] + [{"name": name, "value": str(value)} for name, value in env.items()],
            "securityContext": options["securityContext"],
        }

    def _create_ray_pod(self, cluster, kind, group, template):
        name, template = f"{cluster}-{group}-{uuid4().hex[:5]}", json.loads(json.dumps(template))
        env = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": group, "RAY_enable_autoscaler_v2": "1"}
        template["spec"]["containers"][0]["env"] += [{"name": key, "value": one} for key, one in env.items()]
        self._create(
            name, template, {"ray.io/cluster": cluster, "ray.io/node-type": kind, "ray.io/group": group}
        )

    def _roll(self, deployment, pods):
        name, spec = deployment["metadata"]["name"], deployment["spec"]
        version = sha256(json.dumps(spec["template"]).encode()).hexdigest()[:8]
        own = [one for one in pods if one["metadata"]["name"].startswith(f"{name}-")]
        old = [one for one in own if version not in one["metadata"]["name"]]
        new = [f"{name}-{version}-{index}" for index in range(spec["replicas"])]
        if not (old and spec["strategy"]["type"] == "Recreate"):
            for missing in set(new) - set(self.pods):
                self._create(missing, spec["template"])
        if old and (spec["strategy"]["type"] == "Recreate" or all(self.pods[one].is_ready() for one in new)):
            self._delete(old)

    def _name_services(self, cluster, pods):
        selectors = {one["metadata"]["name"]: one["spec"]["selector"] for one in self.api.list("services")}
        selectors[f"{cluster}-head-svc"] = {"ray.io/node-type": "head"}
        running = [self.pods[one["metadata"]["name"]] for one in pods]
        publish(
            {
                f"{name}.{self.api.name}.svc": [
                    pod.address for pod in running if wanted.items() <= pod.labels.items()
                ]
                for name, wanted in selectors.items()
            }
        )

    def _create(self, name, template, labels=()):
        metadata = template["metadata"] | {
            "name": name,
            "labels": template["metadata"]["labels"] | dict(labels),
        }
        if metadata["labels"]["app.kubernetes.io/component"] in self._runs:
            pod = {"metadata": metadata, "spec": template["spec"] | {"nodeName": "node"}}
            self.pods[name] = Pod(self, self.api.call("POST", "pods", pod, fieldValidation="Strict"))

    def _delete(self, pods):
        for pod in pods:
            if "deletionTimestamp" not in pod["metadata"]:
                self.api.call("DELETE", f"pods/{pod['metadata']['name']}")
