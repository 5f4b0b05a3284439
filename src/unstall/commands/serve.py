"""`unstall serve`: runs the proxy until a signal ends it."""

import contextlib
import gc
import logging

from unstall.config.settings import Settings
from unstall.config.sources import load
from unstall.config.urls import shown
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer
from unstall.telemetry.logs import LibraryLogs


def serve(**flags: object) -> None:
    settings = load(flags)
    _allow_many_sockets()
    app = App(settings)
    log = app.proxy.telemetry.log
    logging.getLogger().addHandler(LibraryLogs(log))
    logging.captureWarnings(True)  # Otherwise they are written straight to standard error, which can block.
    server = ProxyServer(app)
    log.info("listening", url=server.urls[0], **_in_brief(settings), status=f"{server.urls[-1]}/unstall/")
    # What is loaded by now stays for good, and a turn leaves next to no cycles, so the collector has little to find.
    gc.freeze()
    gc.set_threshold(10_000)
    server.run_until_signal()


def _in_brief(settings: Settings) -> dict[str, object]:
    named = {name: shown(table.url) for name, table in settings.upstreams.items()}
    fields = {"upstream": shown(settings.upstream), "upstreams": named, "mode": settings.mode}
    return {key: value for key, value in fields.items() if value}


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10_240, hard))
