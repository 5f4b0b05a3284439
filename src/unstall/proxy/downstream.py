"""The client's side of one exchange: its body, its leaving, and our writes."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.types import Receive, Send

from unstall.config.settings import Settings
from unstall.core.headers import Headers
from unstall.proxy.connection import Connection
from unstall.proxy.response import BROKEN, SLICE_BYTES, Response
from unstall.proxy.watchdog import ClientGone, Watchdog


class Downstream:
    def __init__(self, connection: Connection, receive: Receive, send: Send, settings: Settings) -> None:
        self._connection, self._receive, self._send = connection, receive, send
        self.watchdog = Watchdog(settings)
        self.began = self.watchdog.now()
        self.body_ended = False
        self.started = False  # The status and the headers have left.

    async def read(self) -> bytes:
        """The next piece of the request's body."""
        watchdog = self.watchdog
        watchdog.waiting_for, watchdog.progress_at = "client", watchdog.now()
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientGone
        watchdog.waiting_for, watchdog.progress_at = "upstream", watchdog.now()
        if not message.get("more_body"):
            self.body_ended = True
            # After a disconnect the server's `send` returns as if nothing had happened.
            self._connection.watch_for_leaving(self._on_left)
        piece: bytes = message.get("body", b"")
        return piece

    async def upload(self, start: bytes) -> AsyncIterator[bytes]:
        """`start`, then the rest of the request's body. The HTTP client runs this in a task of its own."""
        yield start
        try:
            while not self.body_ended:
                yield await self.read()
        except ClientGone as gone:
            self.watchdog.interrupt(gone)
            raise

    async def relay(self, reply: Response, passes: Callable[[bytes], bool] | None = None) -> bytes:
        """Pass pieces on for as long as `passes` allows. Return the first that it refuses, or nothing at the end."""
        watchdog, send, readany = self.watchdog, self._send, reply.readany
        while True:  # Every token goes through here, so it makes no call that it can do without.
            try:
                piece = await readany()
            except BROKEN:
                piece = b""
            if not (piece := piece or await reply.read()) or (passes and not passes(piece)):
                return piece
            watchdog.waiting_for = "write"
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            watchdog.waiting_for, watchdog.progress_at = "upstream", watchdog.now()

    async def start(self, status: int, headers: Headers) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Waits while the client is behind with its reading. That time does not count against the upstream."""
        watchdog = self.watchdog
        watchdog.waiting_for, began = "write", watchdog.now()
        if last:
            watchdog.stop()  # From here on, the server reports a disconnect even if the client stays.
        start = 0
        while len(data) - start > SLICE_BYTES:
            piece, start = data[start : start + SLICE_BYTES], start + SLICE_BYTES
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # Other streams get their turn.
        if data or last:
            await self._send({"type": "http.response.body", "body": data[start:], "more_body": not last})
        watchdog.waiting_for = "upstream"
        watchdog.progress_at += watchdog.now() - began

    def close(self) -> None:
        """Without a last write, the server then breaks the connection."""
        self.watchdog.stop()

    def _on_left(self) -> None:
        self.watchdog.interrupt(ClientGone())
