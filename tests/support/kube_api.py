"""A real Kubernetes API server, with KubeRay's definitions. No controller and no kubelet runs behind it."""

import base64
import json
import os
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.support.helm import CHART, ROOT, helm, run
from tests.support.processes import free_port, wait_for

DEFINITION = os.environ.get("KUBERAY_CRD", ROOT.parent / "shared/data/kuberay/ray.io_rayclusters.yaml")
_GROUPS = {"rayclusters": "apis/ray.io/v1", "deployments": "apis/apps/v1", "jobs": "apis/batch/v1"}


class ApiServer:
    """One self-signed certificate is the authority, the server's and the administrator's."""

    def __init__(self, folder):
        self.port, self.cert, self.key = free_port(), folder / "cert.pem", folder / "key.pem"
        self.url, self.kubeconfig = f"https://127.0.0.1:{self.port}", folder / "kubeconfig"
        run(
            *[
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-nodes",
                "-subj",
                "/O=system:masters/CN=test",
            ],
            *["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", self.key, "-out", self.cert],
        )
        user = {"client-certificate": str(self.cert), "client-key": str(self.key)}
        cluster = {"server": self.url, "certificate-authority": str(self.cert)}
        settings = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        self.kubeconfig.write_text(json.dumps(settings))
        tls = ssl.create_default_context(cafile=self.cert)
        tls.load_cert_chain(self.cert, self.key)
        self.http = httpx.Client(base_url=self.url, verify=tls, trust_env=False, timeout=60)

    def kubectl(self, *arguments, text=None):
        cache = self.kubeconfig.with_name("cache")
        return run("kubectl", "--kubeconfig", self.kubeconfig, "--cache-dir", cache, *arguments, text=text)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success


class Namespace:
    """It admits only pods that meet Kubernetes' strictest security standard."""

    def __init__(self, server, name):
        self.server, self.name = server, name
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        server.http.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()

    def call(self, method, path, body=None, patch=None, **query):
        url = f"/{_GROUPS.get(path.partition('/')[0], 'api/v1')}/namespaces/{self.name}/{path}"
        headers = {"Content-Type": f"application/{patch}-patch+json"} if patch else {}
        response = self.server.http.request(method, url, json=body, params=query, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def list(self, kind):
        return self.call("GET", kind)["items"]

    def secret(self, name="demo"):
        data = self.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def deploy(self, *flags, **values):
        where = ["--kubeconfig", self.server.kubeconfig, "--namespace", self.name]
        return helm("upgrade", "--install", "demo", CHART, *where, *flags, **values)


@contextmanager
def api_server(folder):
    server, etcd = ApiServer(folder), f"http://127.0.0.1:{free_port()}"
    commands = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": f"http://127.0.0.1:{free_port()}",
        },
        "kube-apiserver": {
            "etcd-servers": etcd,
            "secure-port": server.port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "authorization-mode": "RBAC",
            "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
            "service-account-issuer": server.url,
            **dict.fromkeys(["bind-address", "advertise-address"], "127.0.0.1"),
            **dict.fromkeys(["tls-cert-file", "client-ca-file", "service-account-key-file"], server.cert),
            **dict.fromkeys(["tls-private-key-file", "service-account-signing-key-file"], server.key),
        },
    }
    with ExitStack() as stack, server.http, (folder / "log").open("w") as log:
        for program, flags in commands.items():
            arguments = [f"--{name}={value}" for name, value in flags.items()]
            process = stack.enter_context(subprocess.Popen([program, *arguments], stdout=log, stderr=log))
            stack.callback(process.kill)
        wait_for(server.is_ready, timeout_s=120)
        server.kubectl("create", "--filename", DEFINITION)
        views = ["/apis/ray.io/v1", "/apis/ray.io/v1/rayclusters", "/openapi/v3/apis/ray.io/v1"]
        wait_for(lambda: all(server.http.get(view).is_success for view in views), timeout_s=120)
        yield server
