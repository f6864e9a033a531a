"""The routes for those who run the cluster."""

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from router.api.errors import ApiError, ShuttingDownError
from router.api.service import Service
from router.page.document import page_response


def add_operator_routes(app: FastAPI, service: Service) -> None:
    backend = service.backend

    def describe_cluster() -> dict[str, object]:
        return {"workers": backend.describe_workers(), "config_problem": service.config_problem() or None}

    @app.get("/")
    async def page() -> Response:
        """The status page."""
        return page_response(200, {})

    @app.get("/health")
    async def health() -> Response:
        """200 while the router is alive."""
        return JSONResponse({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        """200 when requests can be served, or 503 with the reason."""
        if service.stopping:
            raise ShuttingDownError
        service.check_ready()
        return JSONResponse({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus's metrics."""
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/cluster")
    async def cluster() -> Response:
        """The workers."""
        return JSONResponse(describe_cluster())

    @app.get("/admin/status")
    async def status() -> Response:
        """The workers, and the last minute's figures."""
        router = {
            "model": service.config.name,
            "unready_reason": str(ShuttingDownError()) if service.stopping else backend.unready_reason,
            "targets": service.config.slo.model_dump(),
            "in_flight": service.in_flight,
            "waiting": backend.waiting,
            "last_minute": service.recent.summary(),
            "history": service.recent.history(),
        }
        return JSONResponse(router | describe_cluster(), headers={"cache-control": "no-store"})

    @app.post("/admin/workers/{worker_id}/drain")
    async def drain(worker_id: str) -> Response:
        """Move a worker's streams away, and give it no more."""
        workers = backend.describe_workers()
        if all(worker["id"] != worker_id for worker in workers):
            raise ApiError(404, "not_found", f"There is no worker `{worker_id}`.")
        if not any(w["id"] != worker_id and (w["role"], w["state"]) == ("decode", "ready") for w in workers):
            raise ApiError(409, "last_worker", "No other decode worker is ready to take over.")
        backend.drain(worker_id)
        return JSONResponse({"status": "draining"})
