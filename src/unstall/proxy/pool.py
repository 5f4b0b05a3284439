"""Connections to the upstream: aiohttp's pool, with stricter rules for using a connection again.

A request that the upstream may have read is never sent twice, so it must not go out on a connection that is about to
close. And bytes that nobody asked for must never become the next client's reply.
"""

import asyncio
import contextlib
import errno
import socket
import ssl
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, cast

import aiohttp
import httptools
from aiohttp.connector import Connection

IDLE_SECONDS = 4  # Many servers close an idle connection after 5 s.
PROBATION_SECONDS = 1  # Some promise keep-alive, and close the connection within this time of a reply all the same.
_DISTRUST_SECONDS = 600
_BYTES_ACKED = slice(120, 128)  # In Linux's `struct tcp_info`.

# The connection of the current task's latest request. aiohttp's reply forgets its own as soon as the body has come.
current: ContextVar[Monitor | None] = ContextVar("current", default=None)


class Pool(aiohttp.TCPConnector):
    """Uses a connection right after a reply only once the upstream has kept one open after that kind of reply."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=tls)
        self._kept_open_after: set[Hashable] = set()
        self._distrusted_until = 0.0
        self._on_probation: dict[Hashable, tuple[Connection, Monitor]] = {}

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(req, *args, **kwargs)
            if not (transport := connection.transport):
                raise aiohttp.ServerDisconnectedError
            monitor = transport.get_protocol()
            if not isinstance(monitor, Monitor):
                try:
                    monitor = Monitor(transport, self._distrust)
                except OSError:  # No file descriptor is left.
                    connection.close()
                    raise
            elif not self._may_reuse(connection, monitor):
                continue
            monitor.begin_request()
            current.set(monitor)
            if not "".join(req.headers.values()).isascii():
                monitor.write_next_head_in_latin1()
            return connection

    def end_probations(self) -> None:
        for kind in list(self._on_probation):
            self._end_probation(kind)

    def _may_reuse(self, connection: Connection, monitor: Monitor) -> bool:
        """When the answer is no, the connection has been closed or set aside."""
        kind, now = monitor.reply_kind, time.monotonic()
        if monitor.is_clean():
            wait = monitor.idle_since + PROBATION_SECONDS - now
            if wait <= 0 and now >= self._distrusted_until:
                self._kept_open_after.add(kind)
            if wait <= 0 or kind in self._kept_open_after:
                return True
            if kind not in self._on_probation:  # One is enough, and an idle connection can cost the upstream a thread.
                self._on_probation[kind] = connection, monitor
                asyncio.get_running_loop().call_later(wait, self._end_probation, kind)
                return False
        monitor.abort()
        connection.close()
        return False

    def _end_probation(self, kind: Hashable) -> None:
        if kind in self._on_probation:
            connection, monitor = self._on_probation.pop(kind)
            if monitor.is_clean() and time.monotonic() >= self._distrusted_until:
                self._kept_open_after.add(kind)
            monitor.abort()
            connection.close()

    def _distrust(self) -> None:
        self._kept_open_after.clear()
        self._distrusted_until = time.monotonic() + _DISTRUST_SECONDS


class Monitor(asyncio.Protocol):
    """Sits between a socket and aiohttp, which tells neither what follows a reply nor how a connection ended."""

    def __init__(self, transport: asyncio.Transport, on_early_close: Callable[[], None]) -> None:
        self._transport, self._on_early_close = transport, on_early_close
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        # The transport's own socket cannot be read from, and under TLS it is closed before we are told.
        self._socket: socket.socket = transport.get_extra_info("socket").dup()
        self._socket.setblocking(False)
        self._encrypted = transport.get_extra_info("ssl_object") is not None
        # Finds the end of each reply. None once the connection is unfit for another request.
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._reply_due = self._answered = self._saw_eof = self._aborted = False
        self._acked_before: bytes | None = None
        self.idle_since = 0.0  # When the last reply ended.
        self.reply_kind: Hashable = None  # None keeps the connection from being used again.
        self.request_unread = False  # The upstream had closed the connection before the request reached it.
        self.on_lost: Callable[[bool], None] | None = None  # Is told whether the upstream closed it in good order.
        # Is offered each read that begins between two chunks of a body, until it refuses one. aiohttp gets the rest.
        self.bypass: Callable[[bytes], bool] | None = None
        self._between_chunks = False
        transport.set_protocol(self)

    def begin_request(self) -> None:
        self._reply_due, self._answered, self.reply_kind = True, False, None
        self._acked_before = self._acked() if self.idle_since else None

    def write_next_head_in_latin1(self) -> None:
        self._inner.connection_made(cast(asyncio.Transport, _Latin1Head(self._transport, self._inner)))

    def is_clean(self) -> bool:
        """Whether exactly one whole reply has come, and nothing since: not even what the event loop has yet to read."""
        if self._parser is None or self._reply_due or self.reply_kind is None:
            return False
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def on_message_begin(self) -> None:
        if not self._reply_due:
            self._parser = None

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        self._between_chunks = False
        if self._parser and self._parser.get_status_code() >= 200:
            self._reply_due, self.idle_since = False, time.monotonic()
            if not self._parser.should_keep_alive():
                self._parser = None

    def data_received(self, data: bytes) -> None:
        if self.bypass and self._between_chunks and self._parser and self.bypass(data):
            return None
        self.bypass = None  # Nothing may overtake these bytes.
        if self._parser and not self._reply_due:
            return self.abort()
        self._answered = True
        try:
            if self._parser:
                self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self._parser = None  # Whether the reply is still of use is for aiohttp to say.
        self._between_chunks &= data.endswith(b"\n")  # Otherwise the line with the next chunk's size has begun.
        self._inner.data_received(data)
        if self._parser is None and self._transport.is_closing():
            self.abort()  # To close TLS in good order would wait for the upstream.

    def eof_received(self) -> bool | None:
        self._saw_eof = not self._transport.is_closing()  # TLS reports one also when it is we who close.
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        with self._socket:
            # The event loop can take a reset for an end of file, and miss an end of file under TLS.
            reset = bool(exc) or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET
            with contextlib.suppress(OSError):
                # A failed write ends the reading too, although the upstream may have said why it hung up: a 401, say.
                while reset and self._reply_due and not self._encrypted and (data := self._socket.recv(2**16)):
                    self.data_received(data)
                self._saw_eof = self._saw_eof or not self._socket.recv(1, socket.MSG_PEEK)
            in_order = self._saw_eof and not (reset or self._aborted)
            if in_order and self._acked_before and not self._answered:
                # An orderly close acknowledges every byte that had arrived by then.
                self.request_unread = self._acked() == self._acked_before
        between_replies = self._parser and not (self._answered and self._reply_due)
        if (in_order or reset) and between_replies and time.monotonic() < self.idle_since + PROBATION_SECONDS:
            self._on_early_close()
        self._parser = None
        if self.on_lost:
            self.on_lost(in_order)
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def abort(self) -> None:
        """Close at once. Unlike a close by aiohttp, this is never mistaken for the upstream's doing."""
        self._parser, self._aborted = None, True
        self._transport.abort()

    def _acked(self) -> bytes | None:
        """How many of our bytes the upstream has acknowledged, where the system tells."""
        if sys.platform != "linux":
            return None
        count = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)[_BYTES_ACKED]
        return count if any(count) else None


class _Latin1Head:
    """A transport for one write. aiohttp encodes headers in UTF-8, where only Latin-1 gives the client's bytes back."""

    def __init__(self, transport: asyncio.Transport, protocol: asyncio.Protocol) -> None:
        self._transport, self._protocol = transport, protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        head, end, body = bytes(data).partition(b"\r\n\r\n")
        self._protocol.connection_made(self._transport)
        self._transport.write(head.decode().encode("latin-1") + end + body)

    def writelines(self, pieces: Iterable[bytes]) -> None:
        self.write(b"".join(pieces))
