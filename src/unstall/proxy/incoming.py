"""Reading the body of a watched request, within the limits on memory."""

import asyncio
import io
from dataclasses import dataclass

from unstall.core.commands import Failure
from unstall.proxy.downstream import Downstream
from unstall.wire.compression import decompress, measure


@dataclass
class MemoryLimit:
    """The bytes of requests and replies that all exchanges together keep in memory."""

    limit: int
    used: int = 0


class Reservation:
    """One exchange's part of the memory limit."""

    __slots__ = ("_memory", "_size", "request")

    def __init__(self, memory: MemoryLimit) -> None:
        self._memory, self._size = memory, 0
        self.request = 0

    def hold(self, reply: int = 0) -> bool:
        """Note the request and `reply` bytes as held; False when that is over the limit."""
        memory, size = self._memory, self.request + reply
        memory.used += size - self._size
        self._size = size
        return memory.used <= memory.limit

    def release(self) -> None:
        self.request = 0
        self.hold()


async def read_request(
    client: Downstream, headers: dict[bytes, bytes], limit: int, reservation: Reservation
) -> tuple[bytes, bytes | None]:
    """The body as it came, and its content. The content is None when it cannot be decoded or there is no room for it.

    In the latter case, the body may not have ended, and this is only its start.
    """
    _check(int(headers.get(b"content-length", 0)), limit)
    buffer = io.BytesIO()  # Unlike a list that is joined, it never holds the body twice.
    while not client.body_ended:
        reservation.request += buffer.write(await client.read())
        _check(reservation.request, limit)
        if not reservation.hold():
            return buffer.getvalue(), None
    body = buffer.getvalue()
    encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
    if encoding == "identity":
        return body, body
    # Measured first, so that no large content takes memory before both limits have allowed it.
    if (measured := await asyncio.to_thread(measure, body, encoding, limit)) is None:
        return body, None
    size, content = measured
    _check(size, limit)
    reservation.request += size
    if not reservation.hold():
        return body, None
    return body, content or await asyncio.to_thread(decompress, body, encoding)


def _check(size: int, limit: int) -> None:
    if size > limit:
        raise Failure(413, "request_too_large", f"the request body is over {limit} bytes (max_request_bytes)")
