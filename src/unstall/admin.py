"""Our own endpoints."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from unstall.exchange import Proxy

PATHS = frozenset({"/healthz", "/readyz", "/metrics", "/unstall", "/unstall/"})


def make_admin(proxy: Proxy, is_ready: Callable[[], bool]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await proxy.upstream.close()

    admin = FastAPI(lifespan=lifespan, openapi_url=None)

    @admin.api_route("/healthz", methods=["GET", "HEAD"])
    async def healthz() -> Response:
        return JSONResponse({"status": "ok"})

    # It does not ask the upstream: an outage there would take every replica out, and clients would lose our 502.
    @admin.api_route("/readyz", methods=["GET", "HEAD"])
    async def readyz() -> Response:
        return JSONResponse({"status": "ready"}) if is_ready() else JSONResponse({"status": "draining"}, 503)

    @admin.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(proxy.telemetry.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return admin
