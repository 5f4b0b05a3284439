"""A client's connection: uvicorn serves it, and we cut it when the client is too slow, for which it has no option."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.zttp_impl import ZttpProtocol

_CHECKS = 4  # In each time-out.


class Connection(asyncio.Protocol):
    """Is cut when its client takes `client_timeout` over a request's headers, or reads nothing for that long."""

    def __init__(self, *, client_timeout: float, app_state: dict[str, Any], **options: Any) -> None:
        state = app_state | {"connection": self}  # The application finds it in each request's scope.
        # Unlike httptools, this parser limits the headers, and keeps the body of a request that offers HTTP/2.
        self._http = ZttpProtocol(app_state=state, **options)
        self._interval = client_timeout / _CHECKS
        self._requests = 0  # Being served.
        self._awaits_headers = True
        self._progress = self._checks_stuck = 0
        self._last_seen: tuple[int, int] | None = None
        self._behind = False  # The client has too much left to read.
        self._on_left: Callable[[], None] | None = None

    def __enter__(self) -> None:
        """While a request is served, its own time-outs apply to what the client sends."""
        self._requests += 1
        self._progress += 1
        self._awaits_headers = False

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests:
            self._on_left = None

    def watch_for_leaving(self, on_left: Callable[[], None]) -> None:
        """For a request whose body has come. It spares each request a task that waits in `receive`."""
        self._on_left = on_left
        self._transport.resume_reading()  # The server may have paused it for a large body.

    def write_chunk(self, chunk: bytes, passes: Callable[[bytes], bool] | None) -> bool:
        """Add `chunk` to a reply that the server is sending in chunks, and return True.

        That needs a client that keeps up, and exactly one chunk, not the last, whose content `passes`.
        """
        size, _, content = chunk[:-2].partition(b"\r\n")
        if not (content and size.lower() == b"%x" % len(content) and chunk.endswith(b"\r\n")):
            return False
        if self._behind or self._transport.is_closing() or (passes and not passes(content)):
            return False
        self._transport.write(chunk)
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(self._transport)
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._check)

    def data_received(self, data: bytes) -> None:
        self._awaits_headers = not self._requests
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._behind = True
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._behind = False
        self._progress += 1
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._http.connection_lost(exc)
        if self._on_left:
            self._on_left()
        del self._http  # Without the cycle, the connection is freed at once.

    def _check(self) -> None:
        unread = self._transport.get_write_buffer_size()
        seen = (unread, self._progress) if unread or self._awaits_headers else None
        self._checks_stuck = self._checks_stuck + 1 if seen and seen == self._last_seen else 0
        self._last_seen = seen
        if self._checks_stuck >= _CHECKS:
            self._transport.abort()  # `close` would wait for ever for the buffer to drain.
        else:
            self._timer = asyncio.get_running_loop().call_later(self._interval, self._check)
