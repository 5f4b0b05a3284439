"""The proxy of a run. Its upstreams are those that the URLs from `pointing` stand for, and never one from a file."""

import importlib
import io
import os
import re
import socket
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from starlette.types import Receive, Scope, Send
from structlog.typing import FilteringBoundLogger

from unstall.commands.run.pointing import Pointer
from unstall.commands.run.tally import Tally
from unstall.commands.run.vendors import VENDORS, Vendor
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.sources import Sources
from unstall.core.commands import Failure
from unstall.core.outcome import Outcome
from unstall.proxy.connection import Connection
from unstall.proxy.exchange import Exchange, Proxy
from unstall.proxy.forwarding import split_name
from unstall.proxy.incoming import MemoryLimit
from unstall.proxy.server import Server, prepare_process
from unstall.proxy.targets import Target, Targets
from unstall.telemetry.logs import make_logger
from unstall.telemetry.recorder import Capture, Telemetry

_VIA = re.compile(r"(https?)/([^/]+)(.*)", re.DOTALL)
_CA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "REQUESTS_CA_BUNDLE")


def serve(listener: socket.socket, flags: dict[str, Any], pointer: Pointer, tally: Tally) -> None:
    settings = _with_commands_ca(Sources(flags | {"port": listener.getsockname()[1]}).settings())
    # Standard error is the command's, unless this very command line asks for a log.
    log = make_logger(settings, None if "log_level" in flags else _Nowhere())
    targets, memory = Destinations(settings, pointer, tally), MemoryLimit(settings.max_held_total_bytes)
    tally.writes = bool(settings.capture) or "log_level" in flags
    proxy = Proxy(settings, targets, Counting(log, tally), memory)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        with scope["state"]["connection"], tally.request():
            await Exchange(proxy, scope, receive, send).run()

    connection = partial(Connection, client_timeout=settings.client_timeout)
    importlib.import_module("unstall.proxy.pool")  # Loads aiohttp while the command starts, not at its first request.
    prepare_process(log)
    Server(app, [listener], lifespan="off", http=connection).run([listener])


def _with_commands_ca(settings: Settings) -> Settings:
    """It is now we who check the upstream's certificate, so we must trust what the command was told to trust."""
    for file in () if settings.ca_file else filter(None, map(os.environ.get, _CA_VARIABLES)):
        with suppress(UsageError):  # Node, too, carries on without a file that it cannot read.
            return settings.changed({"ca_file": file})
    return settings


class Destinations(Targets):
    def __init__(self, settings: Settings, pointer: Pointer, tally: Tally) -> None:
        self._settings, self._pointer, self._tally = settings, pointer, tally
        self._known: dict[tuple[str, str], Target] = {}
        super().__init__(Settings())

    def find(self, path: str, headers: dict[bytes, bytes]) -> tuple[Target, str]:
        via_path = self._pointer.via_path
        if path.startswith(via_path) and (via := _VIA.fullmatch(path, len(via_path))):
            return self._target(f"{via[1]}://{unquote(via[2])}", path[: via.start(3)]), via[3] or "/"
        name, rest = split_name(path)
        if name not in VENDORS:
            raise Failure(404, "unknown_upstream", "no upstream is at this path")
        return self._target(self._pointer.overrides.get(name) or self._own(VENDORS[name], headers), f"/to/{name}"), rest

    def _own(self, vendor: Vendor, headers: dict[bytes, bytes]) -> str:
        """The command may have had another default, which our variable has displaced. Only its keys can tell."""
        why = "its key is not for there"
        if address := next((each for each in vendor.addresses if each.has_key_in(headers)), None):
            if not (header := address.foreign_credential(headers)):
                return address.url
            why = f"its header {header} seems to hold a gateway's key"
        host, variable = urlsplit(vendor.url).hostname, vendor.variables[0]
        raise self._refusal(f"a request was not sent to {host}, as {why}; give --upstream URL or set {variable}")

    def _target(self, url: str, prefix: str) -> Target:
        if (url, prefix) not in self._known:
            try:
                origin, tables = urlsplit(url.lower())[:2], self._settings.upstreams.values()
                table = next((each for each in tables if urlsplit(each.url)[:2] == origin), None)
                self._known[url, prefix] = self.make(origin[1], self._settings.with_upstream(url, table), prefix)
            except (UsageError, ValueError) as error:
                raise self._refusal(f"a request could not be sent to the command's base URL: {error}") from None
        return self._known[url, prefix]

    def _refusal(self, why: str) -> Failure:
        self._tally.refuse(why)
        return Failure(400, "not_sent", why)


class Counting(Telemetry):
    def __init__(self, log: FilteringBoundLogger, tally: Tally) -> None:
        super().__init__(log)
        self._tally = tally

    def report(self, outcome: Outcome, headers: dict[bytes, bytes], capture: Capture | None) -> None:
        """At once: the run can end as soon as its last request has."""
        self.record(outcome, headers, capture)
        self._tally.count(outcome)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)
