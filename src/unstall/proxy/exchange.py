"""One request from a client, from its first byte to its outcome: relayed as it is, or driven as a turn."""

from copy import replace
from dataclasses import dataclass, field
from functools import partial

from starlette.types import Receive, Scope, Send

from unstall.apis import CHAT, MESSAGES
from unstall.config.settings import Settings
from unstall.core.api import Api
from unstall.core.budget import Budgets
from unstall.core.client import ClientRequest, stated_patience
from unstall.core.commands import Failure
from unstall.core.limits import Limits
from unstall.core.outbox import own_start, with_turn_id
from unstall.core.outcome import Outcome, new_turn_id
from unstall.core.turn import Turn
from unstall.proxy import forwarding
from unstall.proxy.downstream import Downstream
from unstall.proxy.driver import Driver
from unstall.proxy.incoming import MemoryLimit, Reservation, read_request
from unstall.proxy.response import Response
from unstall.proxy.targets import Targets
from unstall.proxy.upstream import Sender
from unstall.proxy.watchdog import ClientGone
from unstall.telemetry.recorder import Capture, Telemetry
from unstall.telemetry.tape import Tape
from unstall.wire.json import dumps


@dataclass
class Proxy:
    """What all exchanges share."""

    settings: Settings
    targets: Targets
    telemetry: Telemetry
    memory: MemoryLimit
    budgets: Budgets = field(default_factory=Budgets)


class Exchange:
    def __init__(self, proxy: Proxy, scope: Scope, receive: Receive, send: Send) -> None:
        self._proxy, self._settings, self._scope = proxy, proxy.settings, scope
        self._given: dict[bytes, bytes] = dict(scope["headers"])
        self._headers = forwarding.request_headers(scope, proxy.settings.add_forwarded)
        self._client = Downstream(scope, receive, send, proxy.settings)
        self._sender = Sender()
        self._reservation = Reservation(proxy.memory)
        self._anthropic = b"anthropic-version" in self._given
        self._api = forwarding.watched_api(scope["method"], scope["path"], anthropic=self._anthropic)
        self._outcome: Outcome | None = None
        self._capture: Capture | None = None
        self._upstream_name = ""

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
            if self._outcome:
                outcome = self._outcome.closed(self._upstream_name, client.watchdog.now() - client.began)
                self._proxy.telemetry.report(outcome, self._given, self._capture)
            self._sender.close()

    async def _serve(self) -> None:
        scope, client = self._scope, self._client
        if self._given.get(b"upgrade", b"").lower() == b"websocket":
            raise Failure(426, "websocket_not_supported", "WebSocket is not supported; use HTTP")
        target, path = self._proxy.targets.find(scope["raw_path"].decode("latin-1"), self._given)
        self._upstream_name, self._settings = target.name, target.settings
        self._sender.aim(target.upstream, target.routes)
        query = scope["query_string"].decode("latin-1")
        url = target.routes.url(path, query, anthropic=self._anthropic)
        if self._api and forwarding.lowered(self._settings.highest_mode, self._given.get(b"x-unstall")) != "off":
            rest = await self._watch(self._api, url)
        else:
            rest = await self._relay(url, await client.read())
        if rest:
            self._reservation.release()  # The request and all that was read went with the calls above.
            await client.relay(rest)
            await client.write(b"", last=True)

    async def _relay(self, url: str, start: bytes) -> Response:
        client = self._client
        body = start if client.body_ended else client.upload(start)
        response = await self._sender.send(self._scope["method"], url, self._headers, body)
        headers = response.headers
        if self._outcome:
            self._outcome = replace(self._outcome, status=response.status)
            headers = with_turn_id(headers, self._outcome)
        await client.start(response.status, headers)
        return response

    async def _watch(self, api: Api, url: str) -> Response | None:
        """Return the reply whose rest is to be passed on unread, if there is one."""
        settings, client, reservation = self._settings, self._client, self._reservation
        self._outcome = Outcome(api.name, mode=settings.mode, id=(id := new_turn_id()))
        body, content = await read_request(client, self._given, settings.max_request_bytes, reservation)
        if content is None or (summary := api.summary.of(content)) is None:
            reason = "unreadable_request" if reservation.hold() else "holding_limit"
            self._outcome = replace(self._outcome, result="left_alone", reason=reason)
            return await self._relay(url, body)
        policy = settings.policy(summary.model_name)
        if silent := [value for name, value in self._scope["headers"] if name == b"x-unstall-silent-after"]:
            policy = policy.also_silent_after(b",".join(silent).decode(errors="replace"))
        mode = forwarding.lowered(policy.mode, self._given.get(b"x-unstall"))
        if mode == "off":
            self._outcome = None
            return await self._relay(url, body)
        request = ClientRequest(api, content, summary, policy, mode, client.began, stated_patience(self._given), id)
        tape = Tape(self._proxy.telemetry.shelf, content) if settings.capture else None
        driver = Driver(request, client, self._sender, self._proxy.telemetry.crash, tape)
        try:
            return await driver.run(
                partial(self._turn, request), url, forwarding.watched_headers(self._headers, mode), body
            )
        finally:
            self._outcome = driver.outcome()
            if tape and settings.capture and self._outcome.cause:
                self._capture = tape, settings.capture
            elif tape:
                tape.drop()

    def _turn(self, request: ClientRequest) -> Turn:
        settings = self._settings
        limits = Limits(
            settings.max_held_bytes, settings.max_event_bytes, settings.keep_alive, settings.connect_timeout
        )
        key = [*map(self._given.get, forwarding.KEY_HEADERS), self._scope["query_string"]]
        model = request.summary.model_name
        budget = partial(self._proxy.budgets.get, key, self._upstream_name, settings.upstream, model)
        return Turn(request, limits, self._client.watchdog.now, self._reservation.hold, budget)

    async def _fail(self, failure: Failure) -> None:
        """For a failure outside a turn's state machine: before it has begun, or in the rest of a reply."""
        client = self._client
        client.watchdog.stop()
        if outcome := self._outcome:
            self._outcome = replace(
                outcome, result="failed" if outcome.steps else "error", reason=failure.code, message=failure.message
            )
        if not client.started:
            body = dumps((self._api or (MESSAGES if self._anthropic else CHAT)).error(failure))
            start = own_start(failure.status, [], self._outcome, len(body))
            await client.start(start.status, start.headers)
            await client.write(body, last=True)
