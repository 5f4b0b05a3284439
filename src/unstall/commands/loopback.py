"""Serves an upstream of the command's own, for a proxy in the same process."""

import os
import urllib.request
from contextlib import AbstractAsyncContextManager

from starlette.types import ASGIApp

from unstall.proxy.server import Server, listen


def local_upstream(app: ASGIApp) -> AbstractAsyncContextManager[str]:
    server = Server(app, [listen("127.0.0.1", 0)], lifespan="off", timeout_graceful_shutdown=1)
    # The proxy follows HTTP_PROXY, and another machine must get neither these requests nor the key in them.
    exempt = urllib.request.getproxies().get("no", "")
    if exempt != "*":
        os.environ["no_proxy"] = f"{exempt},{server.urls[0].removeprefix('http://')}"
    return server.running()
