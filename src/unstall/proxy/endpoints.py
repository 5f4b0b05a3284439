"""Our own endpoints."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from unstall.proxy.exchange import Proxy
from unstall.telemetry.status import page


def make_endpoints(proxy: Proxy, is_ready: Callable[[], bool]) -> FastAPI:
    admin, metrics = FastAPI(openapi_url=None), proxy.telemetry.metrics

    # Relative, to keep the prefix of a proxy in front of us.
    @admin.get("/")
    async def home() -> Response:
        return RedirectResponse("unstall/", 302, headers={"cache-control": "no-store"})

    @admin.api_route("/healthz", methods=["GET", "HEAD"])
    async def healthz() -> Response:
        return JSONResponse({"status": "ok"})

    # It does not ask the upstream: an outage there would take every replica out, and clients would lose our 502.
    @admin.api_route("/readyz", methods=["GET", "HEAD"])
    async def readyz() -> Response:
        return JSONResponse({"status": "ready"}) if is_ready() else JSONResponse({"status": "draining"}, 503)

    # Not async, so it runs in a thread: with 100 models, a scrape is long enough to be felt in the streams.
    @admin.api_route("/metrics", methods=["GET", "HEAD"])
    def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    # Both, since a redirect would lose the prefix of a proxy in front of us.
    @admin.api_route("/unstall", methods=["GET", "HEAD"])
    @admin.api_route("/unstall/", methods=["GET", "HEAD"])
    async def status(request: Request) -> Response:
        settings = proxy.settings
        host = request.headers.get("host") if settings.admin_port is None else None
        address = host or f"HOST:{settings.port}"
        upstreams = {name: target.settings for name, target in proxy.targets.by_name.items()}
        return HTMLResponse(page.render(proxy.telemetry.history, upstreams, address), headers=page.HEADERS)

    return admin
