"""The Helm chart's Job. It reads pods from Kubernetes, and their workers from a router."""

import asyncio
import logging
import os
import ssl
from collections import defaultdict
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import aiohttp
import typer

from ekiden.config.load import load_config
from ekiden.console import configure_logging, plain_errors
from ekiden.rpc.channels import join_address
from ekidenctl.rollout.order import Rollout, Slice

log = logging.getLogger("ekidenctl.rollout")

_PERIOD_S = 1
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_RELEASE = "app.kubernetes.io/instance"

Json = dict[str, Any]


class Cluster:
    """Tokens and keys are read for each call, since the kubelet renews their files."""

    def __init__(self, http: aiohttp.ClientSession, config: Path, account: Path, name: str) -> None:
        self._http, self._config, self._account, self._name = http, config, account, name
        server = join_address(
            os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        )
        namespace = (account / "namespace").read_text()
        self._pods = f"https://{server}/api/v1/namespaces/{namespace}/pods"
        self._resource = f"https://{server}/apis/ray.io/v1/namespaces/{namespace}/rayclusters/{name}"
        self._tls = ssl.create_default_context(cafile=account / "ca.crt")

    async def read(self) -> Json:
        return await self._call("GET", self._resource)

    async def worker_pods(self) -> list[Json]:
        return await self._list(f"ray.io/cluster={self._name},ray.io/node-type=worker")

    async def ready_hosts(self, release: str) -> list[str]:
        """One entry a worker. Routers are asked by address: with no worker ready, their Service has none."""
        config = load_config(self._config)
        views = []
        for pod in await self._list(f"{_RELEASE}={release},app.kubernetes.io/component=router"):
            if "podIP" in pod["status"] and "deletionTimestamp" not in pod["metadata"]:
                url = f"http://{join_address(pod['status']['podIP'], config.port)}/admin/cluster"
                views.append(self._get_workers(url, config.admin_key))
        answers = await asyncio.gather(*views, return_exceptions=True)
        found = [answer for answer in answers if isinstance(answer, list)]
        if not found:
            # An error's repr would list the request's headers, the admin key among them.
            reasons = "; ".join(_reason(answer) for answer in answers if isinstance(answer, BaseException))
            raise aiohttp.ClientError(f"no router answers: {reasons or 'none runs'}")
        return max(found, key=len)  # a router that has just started knows fewer

    async def delete(self, pods: tuple[str, ...]) -> None:
        await asyncio.gather(*(self._call("DELETE", f"{self._pods}/{pod}") for pod in pods))

    async def _get_workers(self, url: str, key: str | None) -> list[str]:
        async with self._http.get(url, headers={"Authorization": f"Bearer {key}"}) as response:
            workers = (await response.json())["workers"]
        return [one["address"].rpartition(":")[0].strip("[]") for one in workers if one["state"] == "ready"]

    async def _list(self, selector: str) -> list[Json]:
        pods: list[Json] = (await self._call("GET", self._pods, labelSelector=selector))["items"]
        return pods

    async def _call(self, method: str, url: str, **query: str) -> Json:
        headers = {"Authorization": f"Bearer {(self._account / 'token').read_text()}"}
        async with self._http.request(method, url, params=query, headers=headers, ssl=self._tls) as response:
            body: Json = await response.json()
        return body


def slices_of(pods: list[Json], revision: str, ready_hosts: list[str]) -> list[Slice]:
    members = defaultdict(list)
    for pod in pods:
        labels = pod["metadata"]["labels"]
        # KubeRay numbers a group's slices. Before 1.6, its TPU webhook did.
        index = labels.get("ray.io/worker-group-replica-index") or labels.get("replicaIndex")
        members[labels["ray.io/group"], index or pod["metadata"]["name"]].append(pod)
    return [
        Slice(
            pods=tuple(pod["metadata"]["name"] for pod in hosts),
            stale=any(_revision_of(pod) != revision for pod in hosts),
            leaving=any("deletionTimestamp" in pod["metadata"] for pod in hosts),
            workers=sum(ready_hosts.count(pod["status"].get("podIP")) for pod in hosts),
        )
        for hosts in members.values()
    ]


async def roll_out(cluster: Cluster, revision: str) -> None:
    """Until no pod is stale, and as many workers serve as before."""
    rollout, said = Rollout(), ""
    while True:
        try:
            news = await _advance(cluster, revision, rollout)
        except (aiohttp.ClientError, TimeoutError) as error:
            news = f"Waiting: {_reason(error)}"
        if news is None:
            log.info("Every worker pod is at revision %s", revision)
            return
        if news != said:
            log.info(said := news)
        await asyncio.sleep(_PERIOD_S)


async def _advance(cluster: Cluster, revision: str, rollout: Rollout) -> str | None:
    resource = await cluster.read()
    groups = resource["spec"]["workerGroupSpecs"]
    if any(_revision_of(group["template"]) != revision for group in groups):
        return "Waiting for Helm to update the RayCluster"
    pods = await cluster.worker_pods()
    if not rollout.has_begun and all(_revision_of(pod) == revision for pod in pods):
        return None
    slices = slices_of(pods, revision, await cluster.ready_hosts(resource["metadata"]["labels"][_RELEASE]))
    if not rollout.may_proceed(slices, sum(group["replicas"] for group in groups), monotonic()):
        return f"Waiting for workers to be ready. Old slices: {sum(one.stale for one in slices)}"
    if (old := rollout.take(slices)) is None:
        return None
    await cluster.delete(old.pods)
    return f"Replacing {', '.join(old.pods)}"


def _reason(error: BaseException) -> str:
    return str(error) or type(error).__name__  # a timeout has no text


def _revision_of(pod: Json) -> str | None:
    revision: str | None = pod["metadata"].get("annotations", {}).get("ekiden/revision")
    return revision


def main(
    config: Annotated[Path, typer.Option(help="A config with the routers' port and admin key.")],
    account: Annotated[Path, typer.Option(help="The folder with the service account's token.")],
    cluster: Annotated[str, typer.Option(help="The RayCluster's name.")],
    revision: Annotated[str, typer.Option(help="The `ekiden/revision` annotation that pods should have.")],
) -> None:
    async def run() -> None:
        async with aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True) as http:
            await roll_out(Cluster(http, config, account, cluster), revision)

    asyncio.run(run())


if __name__ == "__main__":
    configure_logging()
    with plain_errors():
        typer.run(main)
