"""The client's side of one exchange: its body, its leaving, and our writes."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.types import Receive, Scope, Send

from unstall.config.settings import Settings
from unstall.core.headers import Headers
from unstall.proxy.connection import Connection
from unstall.proxy.response import SLICE_BYTES, Response
from unstall.proxy.watchdog import ClientGone, Watchdog


class Downstream:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self._connection: Connection = scope["state"]["connection"]
        self._receive, self._send = receive, send
        self._chunked = scope["http_version"] == "1.1"  # The server sends the reply in chunks, unless it has a length.
        self._body_began = False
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
        watchdog, write_chunk = self.watchdog, self._connection.write_chunk

        def bypass(chunk: bytes) -> bool:
            """Most tokens go this way, from socket to socket. To wake a task for each would double their cost."""
            if written := write_chunk(chunk, passes):
                watchdog.progress_at = watchdog.now()
            return written

        while piece := await reply.read(bypass if self._chunked and self._body_began else None):
            if passes and not passes(piece):
                break
            watchdog.progress_at = watchdog.now()
            await self.write(piece)
        return piece

    async def start(self, status: int, headers: Headers) -> None:
        self.started = True
        self._chunked &= b"content-length" not in dict(headers)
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
            self._body_began = True  # A server may keep the headers until then, and nothing after.
        watchdog.waiting_for = "upstream"
        watchdog.progress_at += watchdog.now() - began

    def close(self) -> None:
        """Without a last write, the server then breaks the connection."""
        self.watchdog.stop()

    def _on_left(self) -> None:
        self.watchdog.interrupt(ClientGone())
