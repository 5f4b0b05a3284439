"""The ASGI application: our own endpoints go to FastAPI, and everything else straight to an `Exchange`."""

from starlette.types import Receive, Scope, Send

from unstall.config.settings import Settings
from unstall.proxy import admin
from unstall.proxy.exchange import Exchange, Proxy
from unstall.proxy.incoming import MemoryLimit
from unstall.proxy.targets import Targets
from unstall.telemetry.logs import make_logger
from unstall.telemetry.recorder import Telemetry


class App:
    def __init__(self, settings: Settings, telemetry: Telemetry | None = None) -> None:
        telemetry = telemetry or Telemetry(make_logger(settings))
        memory = MemoryLimit(settings.max_held_total_bytes)
        self.proxy = Proxy(settings, Targets(settings), telemetry, memory)
        self.ready = True
        self.admin_port = settings.admin_port  # The server puts the real one here when it is 0.
        self._admin = admin.Admin(self.proxy, lambda: self.ready)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._admin(scope, receive, send)
        with scope["state"]["connection"]:
            if self._is_ours(scope):
                await self._admin(scope, receive, send)
            else:
                await Exchange(self.proxy, scope, receive, send).run()

    def _is_ours(self, scope: Scope) -> bool:
        if self.admin_port is None:
            return admin.is_ours(scope)
        return bool(scope["server"][1] == self.admin_port)
