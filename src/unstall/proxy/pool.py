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
from collections.abc import Callable, Hashable, Iterator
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
        self._on_probation: dict[Hashable, Connection] = {}

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(req, *args, **kwargs)
            if not (transport := connection.transport):
                raise aiohttp.ServerDisconnectedError
            monitor = transport.get_protocol()
            if not isinstance(monitor, Monitor):
                monitor = Monitor(transport, self._distrust)
            elif not self._may_reuse(connection, monitor):
                continue
            monitor.begin_request()
            current.set(monitor)
            return connection

    def end_probations(self) -> None:
        while self._on_probation:
            self._on_probation.popitem()[1].close()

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
                self._on_probation[kind] = connection
                asyncio.get_running_loop().call_later(wait, self._end_probation, kind)
                return False
        connection.close()
        return False

    def _end_probation(self, kind: Hashable) -> None:
        if connection := self._on_probation.pop(kind, None):
            if not connection.closed and time.monotonic() >= self._distrusted_until:
                self._kept_open_after.add(kind)
            connection.close()

    def _distrust(self) -> None:
        self._kept_open_after.clear()
        self._distrusted_until = time.monotonic() + _DISTRUST_SECONDS


class Monitor(asyncio.Protocol):
    """Sits between a socket and aiohttp, which tells neither what follows a reply nor how a connection ended."""

    def __init__(self, transport: asyncio.Transport, on_early_close: Callable[[], None]) -> None:
        self._transport, self._on_early_close = transport, on_early_close
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        self._socket = transport.get_extra_info("socket")
        self._encrypted = transport.get_extra_info("ssl_object") is not None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._replies_due = 0
        self._answered = self._closed_in_order = False
        self._acked_before: bytes | None = None
        self.idle_since = 0.0  # When the last reply ended.
        self.reply_kind: Hashable = None  # None keeps the connection from being used again.
        self.request_unread = False  # The upstream had closed the connection before the request reached it.
        self.on_lost: Callable[[bool], None] | None = None  # Is told whether the upstream closed it in good order.
        transport.set_protocol(self)

    def begin_request(self) -> None:
        self._replies_due, self._answered, self.reply_kind = 1, False, None
        self._acked_before = self._acked() if self.idle_since else None

    def is_clean(self) -> bool:
        """Whether exactly one whole reply has come, and nothing since: not even what the event loop has yet to read."""
        if self._parser is None or self._replies_due or self.reply_kind is None:
            return False
        with self._borrowed() as raw:
            try:
                raw.recv(1, socket.MSG_PEEK)
            except OSError as error:
                return isinstance(error, BlockingIOError)
        return False

    def on_message_begin(self) -> None:
        if not self._replies_due:
            self._parser = None

    def on_message_complete(self) -> None:
        if self._parser and self._parser.get_status_code() >= 200:
            self._replies_due, self.idle_since = 0, time.monotonic()

    def data_received(self, data: bytes) -> None:
        if self._parser and not self._replies_due:
            self._parser = None
            self._transport.abort()
            return
        self._answered = True
        try:
            if self._parser:
                self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self._parser = None  # Whether the reply is still of use is for aiohttp to say.
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        # The event loop can report a reset as an end of file.
        self._closed_in_order = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != errno.ECONNRESET
        if self._closed_in_order and self._acked_before and not self._answered:
            # An orderly close acknowledges every byte that had arrived by then.
            self.request_unread = self._acked() == self._acked_before
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not self._encrypted:
            # A failed write ends the reading too, although the upstream may have said why it hung up: a 401, say.
            with contextlib.suppress(OSError, ValueError), self._borrowed() as raw:
                while self._replies_due and (data := raw.recv(2**16)):
                    self.data_received(data)
        unanswered_or_idle = not (self._answered and self._replies_due)
        early = time.monotonic() < self.idle_since + PROBATION_SECONDS
        if (exc or self._closed_in_order) and unanswered_or_idle and early:
            self._on_early_close()
        self._parser = None
        if self.on_lost:
            self.on_lost(self._closed_in_order and not exc)
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def _acked(self) -> bytes | None:
        """How many of our bytes the upstream has acknowledged, where the system tells."""
        if sys.platform != "linux":
            return None
        info: bytes = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
        return info[_BYTES_ACKED] if any(info[_BYTES_ACKED]) else None

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[socket.socket]:
        """The transport's socket, as an object that can be read from."""
        raw = socket.socket(self._socket.family, socket.SOCK_STREAM, 0, self._socket.fileno())
        try:
            raw.setblocking(False)
            yield raw
        finally:
            raw.detach()
