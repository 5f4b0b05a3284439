"""`unstall serve`: runs the proxy until a signal ends it, and reads the settings again on SIGHUP."""

from functools import partial

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.sources import load
from unstall.config.urls import ADDRESSES, shown
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer, prepare_process
from unstall.telemetry.logs import make_logger


def serve(**flags: object) -> None:
    settings = load(flags)
    app = App(settings)
    log = app.proxy.telemetry.log
    server = ProxyServer(app)
    prepare_process(log)
    server.take_signals(reload=partial(_reload, app, flags))
    log.info("listening", url=server.urls[0], **_in_brief(settings), status=f"{server.urls[-1]}/unstall/")
    server.run(server.sockets)


def _reload(app: App, flags: dict[str, object]) -> None:
    """Turns in flight keep the settings that they began with."""
    proxy, old = app.proxy, app.proxy.settings
    try:
        given = load(flags, again=True)
        kept = {name: getattr(old, name) for name in ADDRESSES if getattr(given, name) != getattr(old, name)}
        settings = given.changed(kept)
        proxy.targets.configure(settings)
    except UsageError as error:
        proxy.telemetry.log.error("reload_failed", problems=str(error).splitlines())
        return
    proxy.settings, proxy.memory.limit = settings, settings.max_held_total_bytes
    proxy.telemetry.metrics.held_limit.set(settings.max_held_total_bytes)
    proxy.telemetry.log = log = make_logger(settings)
    if kept:
        log.warning("restart_needed", settings=list(kept))
    changed = [name for name in Settings.model_fields if getattr(settings, name) != getattr(old, name)]
    log.info("reloaded", changed=changed, **_in_brief(settings))


def _in_brief(settings: Settings) -> dict[str, object]:
    named = {name: shown(table.url) for name, table in settings.upstreams.items()}
    fields = {"upstream": shown(settings.upstream), "upstreams": named, "mode": settings.mode}
    return {key: value for key, value in fields.items() if value}
