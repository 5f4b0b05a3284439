"""One request from a client, from its first byte to its outcome: relayed as it is, or driven as a turn."""

from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from unstall.config.settings import Settings
from unstall.core.api import Api
from unstall.core.outcome import Outcome
from unstall.core.request import read_head
from unstall.core.turn import Turn
from unstall.proxy import forwarding
from unstall.proxy.downstream import Downstream
from unstall.proxy.driver import Driver
from unstall.proxy.failure import ClientGone, Failure
from unstall.proxy.forwarding import Routes
from unstall.proxy.incoming import MemoryLimit, Reservation, read_request
from unstall.proxy.response import Response
from unstall.proxy.upstream import Sender, Upstream
from unstall.telemetry.recorder import Telemetry

_MODEL_CHARS = 200


@dataclass
class Proxy:
    """What all exchanges reservation."""

    settings: Settings
    routes: Routes
    upstream: Upstream
    telemetry: Telemetry
    memory: MemoryLimit


class Exchange:
    def __init__(self, proxy: Proxy, scope: Scope, receive: Receive, send: Send) -> None:
        self._proxy, self._settings, self._scope = proxy, proxy.settings, scope
        self._given: dict[bytes, bytes] = dict(scope["headers"])
        self._headers = forwarding.request_headers(scope, proxy.settings.add_forwarded)
        self._client = Downstream(receive, send, proxy.settings, forwarding.client_patience(self._given))
        self._sender = Sender(proxy.upstream)
        self._reservation = Reservation(proxy.memory)
        self._outcome: Outcome | None = None

    async def run(self) -> None:
        client = self._client
        try:
            with client.watchdog:
                await self._serve()
        except ClientGone:
            pass
        except Failure as failure:
            await self._fail(failure)
        except Exception as error:
            self._proxy.telemetry.crash(error)
            await self._fail(Failure(500, "internal_error", "internal error; the log says where"))
        finally:
            client.close()
            self._reservation.release()
            if outcome := self._outcome:
                if outcome.result is None:
                    outcome.settle("cancelled")
                outcome.seconds = client.watchdog.now() - client.began
                self._proxy.telemetry.record(outcome, self._given)
            self._sender.close()

    async def _serve(self) -> None:
        scope, client = self._scope, self._client
        if self._given.get(b"upgrade", b"").lower() == b"websocket":
            raise Failure(426, "websocket_not_supported", "WebSocket is not supported; use HTTP")
        url = self._proxy.routes.url(scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1"))
        api = forwarding.watched_api(scope["method"], scope["path"])
        if api and forwarding.lowered(self._settings.highest_mode, self._given.get(b"x-unstall")) != "off":
            rest = await self._watch(api, url)
        else:
            rest = await self._relay(url, await client.read())
        if rest:
            self._reservation.release()  # The request and all that was read went with the calls above.
            await client.relay(rest)

    async def _relay(self, url: str, start: bytes) -> Response:
        client = self._client
        body = start if client.body_ended else client.upload(start)
        response = await self._sender.send(self._scope["method"], url, self._headers, body)
        if self._outcome:
            self._outcome.status = response.status
        client.head = lambda _: (response.status, response.headers)
        await client.write(b"")
        return response

    async def _watch(self, api: Api, url: str) -> Response | None:
        """Return the reply whose rest is to be passed on unread, if there is one."""
        settings = self._settings
        outcome = self._outcome = Outcome(api.name, mode=settings.mode)
        body, content = await read_request(self._client, self._given, settings.max_request_bytes, self._reservation)
        if content is None or (head := read_head(content)) is None:
            outcome.settle("left_alone", "unreadable_request" if self._reservation.hold() else "holding_limit")
            return await self._relay(url, body)
        outcome.model = (head.model or "")[:_MODEL_CHARS]
        policy = settings.policy(outcome.model)
        if silent := [value for name, value in self._scope["headers"] if name == b"x-unstall-silent-after"]:
            policy = policy.also_silent_after(b",".join(silent).decode(errors="replace"))
        mode = outcome.mode = forwarding.lowered(policy.mode, self._given.get(b"x-unstall"))
        if mode == "off":
            self._outcome = None
            return await self._relay(url, body)
        driver = Driver(
            Turn(api, content, head, policy, outcome), self._client, self._sender, self._reservation, settings
        )
        return await driver.run(url, forwarding.watched_headers(self._headers, mode), body)

    async def _fail(self, failure: Failure) -> None:
        self._client.watchdog.stop()
        headers = []
        if outcome := self._outcome:
            outcome.settle("failed" if outcome.steps else "error", failure.code)
            headers = forwarding.outcome_headers(outcome)
        if not self._client.started:
            await self._client.refuse(failure.status, failure.body(), headers)
