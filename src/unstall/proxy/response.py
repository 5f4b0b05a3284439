"""A reply from the upstream, read piece by piece."""

from collections.abc import Callable
from contextlib import suppress

import aiohttp

from unstall.core.commands import Failure
from unstall.proxy.forwarding import reply_headers
from unstall.proxy.pool import Monitor

SLICE_BYTES = 256 * 1024  # The most that is written in one go, in either direction.
# aiohttp raises a RuntimeError for a read from a connection that has closed.
BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError)


class Response:
    """A reply whose headers have come."""

    def __init__(self, reply: aiohttp.ClientResponse, monitor: Monitor) -> None:
        self.status = reply.status
        self.headers = reply_headers(reply.raw_headers)
        self._reply, self._monitor = reply, monitor
        self._rescued = bytearray()  # Taken from aiohttp, and not read yet.
        if not reply.content.is_eof():
            monitor.on_lost = self._on_lost

    async def read(self, bypass: Callable[[bytes], bool] | None = None) -> bytes:
        """The next piece of the body; empty at its end. Raises `Failure` after the last piece of a broken body.

        While this waits, `bypass` may take whole chunks straight from the socket, with their framing.
        """
        content = self._reply.content
        try:
            if not (piece := content.read_nowait()) and not content.is_eof():
                self._monitor.bypass = bypass
                try:
                    piece = await content.readany()
                finally:
                    self._monitor.bypass = None
        except BROKEN as error:
            error.__traceback__ = None  # aiohttp keeps the error, and with these frames it would keep the request.
            if self._rescued:
                return self._rescued.take_bytes()
            raise Failure(502, "upstream_cut", "the upstream broke off its reply") from None
        return piece or self._rescued.take_bytes()

    def whole_body(self) -> bytes:
        """The body, if all of it came with the headers. `read` still gives it too."""
        content = self._reply.content
        body = content.read_nowait() if content.is_eof() and not content.exception() else b""
        self._rescued += body
        return body

    def close(self) -> None:
        """Cancel what is left of the reply."""
        if self._monitor.on_lost == self._on_lost:  # The connection may have gone on to another request.
            self._monitor.on_lost = None
        self._reply.close()

    def _on_lost(self, in_order: bool) -> None:
        content = self._reply.content
        with suppress(*BROKEN):  # Once aiohttp knows of a break, it withholds what had come before.
            while piece := content.read_nowait():
                self._rescued += piece
        # aiohttp would take a reset for the end of a body without a length, and wait for ever after a bad chunk.
        if not (in_order or content.is_eof()):
            self._reply.close()
