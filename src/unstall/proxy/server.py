"""Runs an application on uvicorn: its sockets, its signals and its graceful end."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from structlog.typing import FilteringBoundLogger

from unstall import startup
from unstall.config.errors import UsageError
from unstall.proxy.connection import Connection
from unstall.telemetry.logs import LibraryLogs
lazy from unstall.proxy.app import App

# Longer than load balancers keep an idle connection, so that they never send on one that we are closing.
_IDLE_SECONDS = 620
_BACKLOG = 8192


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        both = host.strip("[]") == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except UnicodeError:
        raise UsageError(f"cannot listen on {host}: that is no address or host name") from None
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {str(error.strerror).partition(' (while')[0]}") from None


def prepare_process(log: FilteringBoundLogger) -> None:
    """For a process whose one job is to be the proxy, once everything is loaded."""
    logging.getLogger().addHandler(LibraryLogs(log))
    logging.captureWarnings(True)  # Otherwise they are written straight to standard error, which can block.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        # Each stream takes three descriptors, one for the client and two upstream. The usual soft limit is 1,024.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10_240, hard))
    startup.end()


class Server(uvicorn.Server):
    """Serves any ASGI application on sockets that are already bound, and leaves signals alone."""

    def __init__(self, app: ASGIApp, sockets: list[socket.socket], **options: Any) -> None:
        # The upstream's `Date` and `Server` are passed on, and an access log would show query strings.
        quiet = {"log_config": None, "access_log": False, "date_header": False, "server_header": False}
        plain = {"ws": "none", "proxy_headers": False, "backlog": _BACKLOG, "timeout_keep_alive": _IDLE_SECONDS}
        super().__init__(uvicorn.Config(app, **(quiet | plain | options)))  # type: ignore[arg-type]
        self.sockets = sockets
        self.urls = [_url(each) for each in sockets]

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        """Serve in the background of the current event loop, and yield the URL."""
        task = asyncio.create_task(self.serve(self.sockets))
        try:
            while not self.started and not task.done():
                await asyncio.sleep(0.001)
            yield self.urls[0]
        finally:
            self.should_exit = True
            await task


class ProxyServer(Server):
    def __init__(self, app: App) -> None:
        self._app, settings = app, app.proxy.settings
        sockets = [listen(settings.host, settings.port)]
        if settings.admin_port is not None:
            sockets.append(listen(settings.admin_host or settings.host, settings.admin_port))
            app.admin_port = sockets[1].getsockname()[1]
        self._reload: Callable[[], None] | None = None  # While one is due.
        super().__init__(app, sockets, http=self._connection)

    def _connection(self, **options: Any) -> Connection:
        return Connection(client_timeout=self._app.proxy.settings.client_timeout, **options)

    def take_signals(self, reload: Callable[[], None]) -> None:
        had_terminal = os.isatty(2)

        def hang_up(*_: object) -> None:
            if had_terminal and not os.isatty(2):  # The signal's first meaning: our window was closed.
                self.handle_exit(signal.SIGINT, None)
            else:
                self._reload = reload

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, hang_up)

    async def on_tick(self, counter: int) -> bool:
        if reload := self._reload:
            self._reload = None
            try:
                await asyncio.to_thread(reload)  # Reading files and certificates would pause the streams.
            except Exception as error:
                self._app.proxy.telemetry.crash(error)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM:  # Load balancers need a moment to see that we are not ready.
            self.config.timeout_lame_duck = self._app.proxy.settings.drain_delay  # type: ignore[assignment]
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.ready = False
        self.config.timeout_graceful_shutdown = self._app.proxy.settings.shutdown_grace  # type: ignore[assignment]
        self._app.proxy.telemetry.log.info("draining", requests=len(self.server_state.tasks))
        await super().shutdown(sockets)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
