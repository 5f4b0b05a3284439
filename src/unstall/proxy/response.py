"""Reading a reply's body from the upstream. Everything that we take from aiohttp's internals is here."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import httpx
from aiohttp.client_proto import ResponseHandler
from httpx_aiohttp.transport import AiohttpResponseStream

from unstall.proxy.failure import Failure
from unstall.proxy.forwarding import reply_headers

BROKEN = (httpx.TransportError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError)
# The loop reads a busy socket many times in a row. Queued, a burst is flow-controlled, and other streams get a turn.
_BURST_BYTES = 32 * 1024

Take = Callable[[bytes], bool]  # Is given a piece of a body, and says whether it can take the next at once.


class Response:
    """A reply whose headers have come."""

    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = reply_headers(response.headers.raw)
        self.ended = False
        self.close = response.stream.aclose  # type: ignore[union-attr]  # Not the response's: it keeps the request.
        self._next: Callable[[], Awaitable[bytes]]
        self._content: Any = None
        if isinstance(response.stream, AiohttpResponseStream):
            # The transport's own iterator cuts reads into 16 KB, and drops what had come before a connection broke.
            self._content = response.stream._aiohttp_response.content
            self._next = self._content.readany
        else:
            chunks = response.aiter_bytes()
            self._next = lambda: anext(chunks, b"")

    async def pump(self, take: Take) -> bool:
        """Give `take` each piece of the body. True when it asks for a pause; False at the body's end."""
        content = self._content
        while chunk := await self._read():
            if not take(chunk):
                return True
            if content and _trickles(content, chunk) and not content._buffer and await _Tap(content, take).run():
                return True
        return False

    async def read_all(self, limit: int) -> bytes:
        """The body, or about `limit` bytes of it."""
        body = bytearray()
        while len(body) < limit and (chunk := await self._read()):
            body += chunk
        return bytes(body)

    async def _read(self) -> bytes:
        """The next piece of the body; empty at its end."""
        try:
            chunk = await self._next()
        except BROKEN as error:
            error.__traceback__ = None  # The stream keeps its error, and these frames would close a cycle.
            if self._content and (rest := _drained(self._content)):
                return rest
            raise Failure(502, "upstream_cut", "the upstream broke off its reply") from None
        self.ended = not chunk
        return chunk


def tappable(connector: aiohttp.TCPConnector) -> aiohttp.TCPConnector:
    """`Response` can read only from the connections of a connector that has been through here."""
    protocol: type[ResponseHandler] = _Protocol
    connector._factory = functools.partial(protocol, loop=asyncio.get_running_loop())
    return connector


class _Tap:
    """Hands pieces on in the socket's own callback. To queue each one and wake a task costs a tenth more per event."""

    def __init__(self, content: Any, take: Take) -> None:
        self._content, self._take = content, take
        self._paused: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    async def run(self) -> bool:
        """True when `take` asks for a pause; False at a burst, or when the body has ended or broken."""
        self._content._protocol.tap, self._content.__class__ = self, _Unmetered
        try:
            return await self._paused
        finally:
            self._remove()

    def drain(self) -> None:
        content, paused = self._content, self._paused
        if not paused.done():  # It is when the task has just been cancelled.
            try:
                if (chunk := _drained(content)) and not self._take(chunk):
                    paused.set_result(True)
                elif _trickles(content, chunk):
                    return
                else:
                    paused.set_result(False)
            except Exception as error:
                paused.set_exception(error)
        self._remove()  # At once: the next read must be queued, and may be another request's.

    def _remove(self) -> None:
        self._content.__class__ = aiohttp.StreamReader
        if self._content._protocol.tap is self:
            self._content._protocol.tap = None


class _Unmetered(aiohttp.StreamReader):
    """A body that a tap empties after every read from the socket, so that it needs no flow control."""

    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> bool:
        self._buffer.append(data)
        return False

    def end_http_chunk_receiving(self) -> None:
        pass


class _Protocol(ResponseHandler):
    tap: _Tap | None = None

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.tap:
            self.tap.drain()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self.tap:
            self.tap.drain()

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp resumes a connection after every read, paused or not, and runs its parser once more to do so.
        if self._reading_paused:
            super().resume_reading(resume_parser)


def _trickles(content: Any, latest: bytes) -> bool:
    over = content._eof or content._exception or content._protocol.transport is None
    return not over and len(latest) < _BURST_BYTES


def _drained(content: Any) -> bytes:
    pieces = b"".join(content._buffer)
    content._buffer.clear()
    return pieces
