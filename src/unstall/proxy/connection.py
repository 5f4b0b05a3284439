"""A client's connection: uvicorn's, with what it lacks for a shared proxy."""

import asyncio
import sys
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_CHECKS = 4  # For each time-out.
_MAX_HEAD_BYTES = 2**20  # The parser has no limit of its own. Counted in whole reads, so far above any real head.


class Connection(HttpToolsProtocol):
    """Is cut when its client stops reading or never finishes its headers, and keeps the body of an `h2c` request."""

    def __init__(self, *args: Any, client_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._interval = client_timeout / _CHECKS
        self._drained = self._strikes = 0
        self._head_bytes = 0  # Received since the last piece of a body or the end of a request; trailers count too.
        self._mark: object = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._interval, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drained += 1
        super().resume_writing()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    # Java's client offers HTTP/2 with `Upgrade: h2c`, and the parser skips the body of any request that offers an
    # upgrade. So we take the offer over, as uvicorn would a WebSocket's, and parse the request again without it.

    def _should_upgrade(self) -> bool:
        return self._get_upgrade() not in (None, b"websocket")

    def data_received(self, data: bytes) -> None:
        self._data = data
        self._head_bytes += len(data)
        super().data_received(data)
        self._data = b""
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.transport.abort()

    def handle_websocket_upgrade(self) -> None:
        offer = sys.exception()
        assert isinstance(offer, httptools.HttpParserUpgrade)
        lines = [b"%b %b HTTP/1.1" % (self.scope["method"].encode(), self.url)]
        lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", self._data[offer.args[0] :]]))

    def _check(self) -> None:
        unread = self.transport.get_write_buffer_size()
        between_requests = self.cycle is None or self.cycle.response_complete
        waiting = unread or (between_requests and self.timeout_keep_alive_task is None)
        mark = (id(self.cycle), unread, self._drained)
        self._strikes = self._strikes + 1 if waiting and mark == self._mark else 0
        self._mark = mark if waiting else None
        if self._strikes >= _CHECKS:
            self.transport.abort()  # `close` would wait for ever for the buffer to drain.
        else:
            self._timer = self.loop.call_later(self._interval, self._check)
