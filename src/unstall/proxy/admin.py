"""Which requests are for our own endpoints. FastAPI is slow to import, so the first such request loads it."""

import asyncio
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from unstall.proxy.exchange import Proxy
lazy from unstall.proxy.endpoints import make_endpoints

_PATHS = frozenset({"/healthz", "/readyz", "/metrics", "/unstall", "/unstall/"})


def is_ours(scope: Scope) -> bool:
    """On the proxy's own port. Only a browser asks `/` for HTML; other clients may want the upstream's."""
    if scope["path"] != "/":
        return scope["path"] in _PATHS
    return scope["method"] == "GET" and b"text/html" in dict(scope["headers"]).get(b"accept", b"").lower()


class Admin:
    def __init__(self, proxy: Proxy, is_ready: Callable[[], bool]) -> None:
        self._proxy, self._is_ready = proxy, is_ready
        self._endpoints: ASGIApp | None = None
        metrics = proxy.telemetry.metrics
        metrics.upstreams = lambda: proxy.targets.by_name
        metrics.held.set_function(lambda: proxy.memory.used)
        metrics.held_limit.set(proxy.memory.limit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        if self._endpoints is None:  # In a thread, so that the import does not pause the streams.
            self._endpoints = await asyncio.to_thread(lambda: make_endpoints(self._proxy, self._is_ready))
        await self._endpoints(scope, receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._proxy.targets.close()
        await send({"type": "lifespan.shutdown.complete"})
