"""The one loop that runs a turn's attempts, for both APIs, streamed or not."""

import asyncio
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from unstall.config.settings import Settings
from unstall.core.turn import Attempt, Turn
from unstall.core.watch import FirstAttempt
from unstall.proxy import forwarding
from unstall.proxy.downstream import Downstream
from unstall.proxy.failure import Failure
from unstall.proxy.forwarding import Headers
from unstall.proxy.incoming import Reservation
from unstall.proxy.response import Response
from unstall.proxy.upstream import Sender
from unstall.wire.json import MALFORMED, Json, loads

# How long to wait for the end of a body after its last event. Only then can the connection be used again.
LINGER_SECONDS = 1
_WEIGH_EVERY = 4096  # Bytes read. Checking the holding limits for each token would cost as much as reading it.


class _WaitedEnough(Exception):
    """Ends a wait for something that we can do without."""


class Driver:
    def __init__(
        self, turn: Turn, client: Downstream, sender: Sender, reservation: Reservation, settings: Settings
    ) -> None:
        self._turn, self._client, self._sender, self._reservation, self._settings = (
            turn,
            client,
            sender,
            reservation,
            settings,
        )
        self._watchdog = client.watchdog
        self._stalled_at: float | None = None

    async def run(self, url: str, headers: Headers, body: bytes) -> Response | None:
        """Return attempt 1's reply if the rest of it is to be passed on unread; otherwise the client has had all."""
        attempt: Attempt = FirstAttempt(self._turn)
        while True:
            self._client.keep_alive = attempt.keep_alive
            out = await self._attempt(attempt, url, headers, body)
            following, attempt.next = attempt.next, None  # Without the cycle, the bodies are freed with the turn.
            if following is None:
                return await self._end(attempt, out)
            attempt, headers, body = following, forwarding.new_request_headers(headers), following.body

    async def _attempt(self, attempt: Attempt, url: str, headers: Headers, body: bytes) -> bytes:
        """Run one attempt, and return the last bytes that it has for the client."""
        client, watchdog = self._client, self._watchdog
        try:
            with watchdog:
                if attempt.is_retry:
                    self._admit(attempt)
                response = await self._sender.send("POST", url, headers, body)
                watchdog.progress_at = watchdog.now()
                attempt.open(forwarding.describe(response.status, response.headers))
                if isinstance(attempt, FirstAttempt):
                    client.head = partial(forwarding.turn_head, response.status, response.headers, self._turn.outcome)
                    if attempt.live:
                        await client.write(b"")
                if (out := await self._read(attempt, response)) is not None:
                    return out
                watchdog.clear_deadline()
                if attempt.finish_reading() and (name := self._turn.head.previous_response_id):
                    self._turn.previous = await self._fetch_previous(name, url, headers)
                return await self._catch_up(attempt, attempt.close())
        except Failure as failure:
            # Until something of attempt 1 has reached the client, our own error can still name the cause.
            if not (attempt.is_retry or client.started or (attempt.reply.streamed and failure.code == "upstream_cut")):
                raise
            return attempt.fail(failure.code)
        finally:
            watchdog.clear_deadline()

    async def _read(self, attempt: Attempt, response: Response) -> bytes | None:
        """Feed the attempt to the end of its reply, and return None; or until it is settled, and return its bytes."""
        watchdog, client, reading, is_retry = self._watchdog, self._client, attempt.reading, attempt.is_retry
        unweighed = 0
        with suppress(_WaitedEnough), watchdog:
            while not attempt.over:
                if attempt.committed and not is_retry:
                    return b""
                try:
                    if not (chunk := await response.read()):
                        break
                except Failure:
                    if is_retry and reading.done:  # All that matters had come.
                        break
                    raise
                watchdog.progress_at = watchdog.now()
                out = attempt.feed(chunk)
                if attempt.backlog:
                    out = await self._catch_up(attempt, out)
                if is_retry and attempt.committed:
                    self._stop_recovery_clock()
                if out:
                    if reading.done or attempt.over:
                        watchdog.clear_deadline()  # Whatever is written is written whole.
                    await client.write(out)
                unweighed += len(chunk)
                if unweighed >= _WEIGH_EVERY:
                    unweighed = 0
                    if not (attempt.over or self._has_room(attempt)):  # One that is over has had its ending.
                        return attempt.overflow()
                if reading.done:
                    watchdog.set_deadline(watchdog.now() + LINGER_SECONDS, _WaitedEnough())
        return None

    async def _catch_up(self, attempt: Attempt, out: bytes) -> bytes:
        """Write a long backlog batch by batch, so that other streams go on, and return the last batch."""
        while attempt.backlog:
            self._stop_recovery_clock()
            self._watchdog.clear_deadline()
            await self._client.write(out)
            await asyncio.sleep(0)
            out = attempt.next_batch()
        return out

    def _has_room(self, attempt: Attempt) -> bool:
        settings, size = self._settings, attempt.size
        # Other turns' use of memory is no reason to break a reply that the client is getting.
        shared = self._reservation.hold(size) or attempt.committed
        return shared and size <= settings.max_held_bytes and attempt.event_size <= settings.max_event_bytes

    async def _end(self, attempt: Attempt, out: bytes) -> Response | None:
        client, response = self._client, self._sender.response
        client.keep_alive = None
        self._stop_recovery_clock()
        if attempt.error and not client.started:
            headers = [(b"x-should-retry", b"false"), *forwarding.outcome_headers(self._turn.outcome)]
            await client.refuse(400, attempt.error, headers)
            return None
        goes_on = response and not (response.ended or attempt.is_retry or attempt.broken or self._turn.outcome.retried)
        await client.write(out, last=not (goes_on or attempt.broken))
        return response if goes_on else None

    def _admit(self, retry: Attempt) -> None:
        """Set the retry's deadline, or raise if there is no time or no room to send it."""
        now, outcome = self._watchdog.now(), self._turn.outcome
        self._stalled_at = self._stalled_at or now
        deadline = self._stalled_at + self._turn.policy.recovery_timeout
        if not outcome.streamed:
            deadline = min(deadline, self._client.deadline)
        late = partial(Failure, 504, "recovery_timeout", "no retry committed in time")
        if deadline <= now or not self._has_room(retry):
            outcome.steps.pop()
            raise late() if deadline <= now else Failure(503, "holding_limit", "there is no room for a retry")
        self._watchdog.set_deadline(deadline, late())

    def _stop_recovery_clock(self) -> None:
        if self._stalled_at is not None and self._turn.outcome.recovery_seconds is None:
            self._watchdog.clear_deadline()
            self._turn.outcome.recovery_seconds = self._watchdog.now() - self._stalled_at

    async def _fetch_previous(self, name: str, url: str, headers: Headers) -> Json | None:
        """The stored response that the turn continues, or None if the upstream does not give it."""
        watchdog, sender = self._watchdog, Sender(self._sender.upstream)
        watchdog.set_deadline(watchdog.now() + self._settings.connect_timeout, _WaitedEnough())
        if not self._turn.outcome.streamed:
            watchdog.set_deadline(self._client.deadline, _WaitedEnough())
        path, mark, query = url.partition("?")
        try:
            with suppress(_WaitedEnough, Failure, *MALFORMED), watchdog:
                name = quote(name, safe="")
                forwarding.check_path(f"/{name}")
                url = f"{path.rstrip('/')}/{name}{mark}{query}"
                response = await sender.send("GET", url, forwarding.new_request_headers(headers), b"")
                body = await response.read_all(self._settings.max_held_bytes)
                return {"output": [dict(item) for item in loads(body)["output"]]}
        finally:
            watchdog.clear_deadline()
            sender.close()
        return None
