"""The real proxy on a real socket, in the test's own event loop."""

import asyncio
import contextlib
import io
import json

import httpx

from unstall.config.settings import Settings
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer
from unstall.telemetry.logs import make_logger
from unstall.telemetry.recorder import Telemetry


class Proxy:
    def __init__(self, app, server, log, http):
        self.app, self.server, self.log, self.http = app, server, log, http
        self.url = server.urls[0]
        self.port = server.sockets[0].getsockname()[1]

    async def ask(self, wire, body=None, **options):
        content = json.dumps(wire.request() if body is None else body)
        return await self.http.post(wire.path, content=content, **options)

    def open(self, wire, body=None):
        return self.http.stream("POST", wire.path, json=wire.request() if body is None else body)

    def lines(self, event="turn"):
        return [line for line in map(json.loads, self.log.getvalue().splitlines()) if line["event"] == event]

    async def turn(self, number=1):
        """The log line of the `number`th turn, which is written just after its reply has left."""
        await until(lambda: len(self.lines()) >= number)
        return self.lines()[number - 1]


@contextlib.asynccontextmanager
async def running_proxy(settings: Settings):
    log = io.StringIO()
    app = App(settings, telemetry=Telemetry(make_logger(settings, log)))
    server = ProxyServer(app)
    limits = httpx.Limits(max_connections=None)
    async with (
        server.running() as url,
        httpx.AsyncClient(base_url=url, timeout=30, limits=limits, trust_env=False, verify=False) as http,
    ):
        proxy = Proxy(app, server, log, http)
        yield proxy
    assert "crash" not in [line.get("event") for line in _objects(log)], log.getvalue()
    assert app.proxy.memory.used == 0


def _objects(log):
    return [json.loads(line) for line in log.getvalue().splitlines() if line.startswith("{")]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


async def read_until(chunks, marker, seen=b""):
    """Read from an iterator of bytes until `marker` has come, and return all that has."""
    while marker not in seen:
        seen += await anext(chunks)
    return seen
