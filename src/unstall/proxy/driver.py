"""The one loop that drives a turn. It carries out the turn's commands, tells it what happens, and decides nothing."""

import asyncio
from collections.abc import Callable

from unstall.core.client import ClientRequest
from unstall.core.commands import (
    Abort,
    Ask,
    Crash,
    Event,
    Failure,
    Fetch,
    Pause,
    Relay,
    SetTimer,
    Signal,
    Start,
    Write,
)
from unstall.core.headers import Headers, ReplyHead
from unstall.core.outbox import upstream_start
from unstall.core.outcome import Outcome
from unstall.core.turn import Turn
from unstall.proxy import forwarding
from unstall.proxy.downstream import Downstream
from unstall.proxy.response import Response
from unstall.proxy.upstream import Sender
from unstall.proxy.watchdog import Woken
from unstall.telemetry.tape import Tape

_BLOCKED_SECONDS = 0.1  # A timer that finds a write waiting for a slow client looks again after this time.


class Driver:
    def __init__(
        self,
        request: ClientRequest,
        client: Downstream,
        sender: Sender,
        on_crash: Callable[[Exception], None],
        tape: Tape | None,
    ) -> None:
        self._request, self._tape = request, tape
        self._client, self._watchdog, self._sender, self._on_crash = client, client.watchdog, sender, on_crash
        self._sending: asyncio.Task[Event] | None = None  # In a task, so that a timer can ring before the headers.
        self._timer: asyncio.TimerHandle | None = None
        self._rang = self._waiting = False
        self._turn: Turn | None = None
        self._answered: Outcome | None = None  # Of an ordinary answer that came in one piece, and so had no `Turn`.

    def outcome(self) -> Outcome:
        return self._turn.outcome() if self._turn else self._answered or self._request.outcome()

    async def run(self, new_turn: Callable[[], Turn], url: str, headers: Headers, body: bytes) -> Response | None:
        """Return attempt 1's reply if the rest of it is to be passed on unread; otherwise the client has had all."""
        client, sender = self._client, self._sender
        event = await self._send("POST", url, headers, body)
        if isinstance(event, ReplyHead) and await self._pass_answer(event):
            return None
        turn = self._turn = new_turn()
        handle = self._tape.before(turn.handle) if self._tape else turn.handle
        try:
            while True:
                paused = False
                for command in handle(event):
                    match command:
                        case Write():
                            await client.write(command.data, last=command.last)
                            if command.last:
                                return None
                        case Start():
                            await client.start(command.status, command.headers)
                        case SetTimer():
                            self._set_timer(command.at)
                        case Relay():
                            return sender.response
                        case Ask():
                            own = forwarding.replaced(headers, command.headers)
                            self._send_next("POST", url, own, command.body, delay=command.delay)
                        case Fetch():
                            self._send_next("GET", url, headers, b"", command.id)
                        case Pause():
                            await asyncio.sleep(0)
                            paused = True
                        case Crash():
                            self._on_crash(command.error)
                        case Abort():
                            return None
                event = Signal.RESUME if paused else await self._next_event(None if self._tape else turn.shortcut())
        finally:
            for pending in (self._timer, self._sending):
                if pending:
                    pending.cancel()
            self._timer = self._sending = None

    async def _pass_answer(self, head: ReplyHead) -> bool:
        """Pass the reply on if it is an ordinary answer, and say whether it was."""
        response = self._sender.response
        body = response.whole_body() if response and head.status == 200 and head.readable else b""
        if not (body and (output := self._request.api.answer.in_body(body))):
            return False
        self._answered = self._request.outcome(head.status, output)
        start = upstream_start(head, self._answered, len(body))
        await self._client.start(start.status, start.headers)
        await self._client.write(body, last=True)
        return True

    async def _next_event(self, shortcut: Callable[[bytes], bool] | None) -> Event:
        if self._rang:  # It rang during a write, so whatever has come meanwhile is read first.
            self._rang = False
            self._set_timer(0)
        watchdog, response, self._waiting = self._watchdog, self._sender.response, True
        try:
            with watchdog:
                if self._sending:
                    event = await asyncio.shield(self._sending)
                else:
                    assert response
                    event = (
                        await (self._client.relay(response, shortcut) if shortcut else response.read()) or Signal.END
                    )
        except Failure as failure:
            event = failure.with_traceback(None)
        except Woken:
            self._rang = False
            return Signal.TIMER
        finally:
            self._waiting = False
        if self._sending:
            self._sending.cancel()
            self._sending = None
        watchdog.progress_at = watchdog.now()
        return event

    async def _send(
        self, method: str, url: str, headers: Headers, body: bytes, item: str = "", delay: float = 0
    ) -> Event:
        if delay:
            self._sender.close()
            await asyncio.sleep(delay)
        try:
            url = forwarding.below(url, item) if item else url
            if self._tape:
                self._tape.request(method, url, headers, body)
            response = await self._sender.send(method, url, headers, body)
        except Failure as failure:
            return failure.with_traceback(None)
        self._watchdog.progress_at = self._watchdog.now()
        return ReplyHead(response.status, response.headers)

    def _send_next(
        self, method: str, url: str, headers: Headers, body: bytes, item: str = "", delay: float = 0
    ) -> None:
        self._watchdog.progress_at = self._watchdog.now()
        headers = forwarding.new_request_headers(headers)
        self._sending = asyncio.create_task(self._send(method, url, headers, body, item, delay))

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        # uvloop counts in milliseconds, and may ring just before the time.
        self._timer = asyncio.get_running_loop().call_later(max(at - self._watchdog.now(), 0.001), self._ring)

    def _ring(self) -> None:
        if self._waiting and self._watchdog.waiting_for == "write":  # To interrupt it would lose a piece.
            return self._set_timer(self._watchdog.now() + _BLOCKED_SECONDS)
        self._rang = True
        if self._waiting:
            self._watchdog.wake()
