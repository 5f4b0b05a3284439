"""The client's side of one exchange: its body, its leaving, our writes and our keep-alives."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.types import Receive, Send

from unstall.config.settings import Settings
from unstall.proxy.failure import ClientGone
from unstall.proxy.forwarding import Headers
from unstall.proxy.response import Response
from unstall.proxy.watchdog import Watchdog
from unstall.wire.json import Json, dumps

_SLICE_BYTES = 256 * 1024
_MARGIN_SECONDS = 10  # For the request's way to us and the reply's way back.


class Downstream:
    def __init__(self, receive: Receive, send: Send, settings: Settings, patience: float) -> None:
        self._receive, self._send = receive, send
        self.watchdog = Watchdog(settings, min(settings.keep_alive, patience / 3), self._on_quiet)
        self.began = self.watchdog.now()
        # A reply that is not streamed must leave by then. A stream holds its client with keep-alives.
        self.deadline = self.began + patience - min(patience / 5, _MARGIN_SECONDS)
        self.body_ended = False
        self.started = False  # The status and the headers have left.
        # Asked at the first write for the status and the headers, with the body's length if that write is the last.
        self.head: Callable[[int | None], tuple[int, Headers]] | None = None
        self.keep_alive: Callable[[], bytes] | None = None
        self._disconnect_task: asyncio.Task[None] | None = None
        self._keep_alive_task: asyncio.Task[None] | None = None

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
            self._disconnect_task = asyncio.create_task(self._watch_for_disconnect())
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

    async def relay(self, rest: Response) -> None:
        """Pass the rest of a reply on unread, and end ours."""
        while piece := await rest.read():
            await self.write(piece)
        await self.write(b"", last=True)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Send `data`, after the headers if they have not left. Waits while the client is behind with its reading."""
        if self._keep_alive_task and self._keep_alive_task is not asyncio.current_task():
            await asyncio.shield(self._keep_alive_task)
        watchdog = self.watchdog
        watchdog.waiting_for = "write"
        if last:
            watchdog.stop()  # From here on, the server reports a disconnect even if the client stays.
        if not self.started and self.head:
            self.started = True
            status, headers = self.head(len(data) if last else None)
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        start = 0
        while len(data) - start > _SLICE_BYTES:
            piece, start = data[start : start + _SLICE_BYTES], start + _SLICE_BYTES
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # Other streams get their turn.
        if data or last:
            await self._send({"type": "http.response.body", "body": data[start:], "more_body": not last})
        watchdog.waiting_for = "upstream"
        watchdog.progress_at = watchdog.wrote_at = watchdog.now()

    async def refuse(self, status: int, body: Json, headers: Headers) -> None:
        kind = (b"content-type", b"application/json")
        self.head = lambda length: (status, [kind, (b"content-length", b"%d" % (length or 0)), *headers])
        await self.write(dumps(body), last=True)

    def close(self) -> None:
        """Without a last write, the server then breaks the connection."""
        self.watchdog.stop()
        self.head = self.keep_alive = None
        for task in (self._disconnect_task, self._keep_alive_task):
            if task:
                task.cancel()
        # A cancelled task refers back to this object, which would then wait for the garbage collector.
        self._disconnect_task = self._keep_alive_task = None

    async def _watch_for_disconnect(self) -> None:
        # After a disconnect the server's `send` returns as if nothing had happened; only `receive` tells.
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.watchdog.interrupt(ClientGone())

    def _on_quiet(self) -> None:
        if self._keep_alive_task is None and self.keep_alive:
            self._keep_alive_task = asyncio.create_task(self._send_keep_alive())

    async def _send_keep_alive(self) -> None:
        if self.keep_alive and (data := self.keep_alive()):
            progress_at = self.watchdog.progress_at  # Our own bytes are no sign of life from the upstream.
            await self.write(data)
            self.watchdog.progress_at = progress_at
        self._keep_alive_task = None
