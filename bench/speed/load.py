"""The load generator: it sends pre-built bytes, keeps what comes back, and notes when it came.

It does not use httpx, which needs more CPU for a request than the faster peers do, and so would be what is measured.
`check` sends each workload through httpx as well, untimed.
"""

import asyncio
import gc
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

import httptools
import uvloop

from bench.speed.lanes import Lane

TIME_LIMIT = 60


# asyncio takes the repr of its main task's result, which would spell out every body.
@dataclass(repr=False)
class Exchange:
    sent: float
    status: int = 0
    body: bytes = b""
    ends: list[int] = field(default_factory=list)  # how much of the body had come at each of `times`
    times: list[float] = field(default_factory=list)
    failure: str = ""


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.done = asyncio.Event()
        self.exchange = Exchange(0)
        self.parts: list[bytes] = []
        self.size = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    async def ask(self, head: bytes, body: bytes, sent: float) -> Exchange:
        previous = self.exchange.body
        self.exchange, self.parts, self.size = Exchange(sent), [], 0
        self.done.clear()
        self.transport.writelines((head, body))
        await self.done.wait()
        received = b"".join(self.parts)
        # Equal replies share one object, so keeping them all costs no memory.
        self.exchange.body = previous if received == previous else received
        return self.exchange

    def data_received(self, data: bytes) -> None:
        before, now = self.size, monotonic()
        self.parser.feed_data(data)
        if self.size > before:
            self.exchange.ends.append(self.size)
            self.exchange.times.append(now)

    def on_body(self, body: bytes) -> None:
        self.parts.append(body)
        self.size += len(body)

    def on_message_complete(self) -> None:
        self.exchange.status = self.parser.get_status_code()
        if not self.parser.should_keep_alive():
            self.transport.close()
        self.done.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.done.is_set():
            self.exchange.failure = f"connection lost in mid-reply ({exc})"
            self.done.set()


async def drive(lane: Lane, port: int, headers: dict[str, str], began: float) -> list[Exchange]:
    head = lane.whole_head(port, headers)
    exchanges: list[Exchange] = []
    client = None
    try:
        async with asyncio.timeout(lane.workload.seconds + TIME_LIMIT):
            await asyncio.sleep(lane.start)
            while not exchanges or monotonic() < began + lane.workload.seconds:
                if lane.workload.pause:
                    await asyncio.sleep(lane.workload.pause)
                # Connecting counts, or a full accept queue would cost a peer nothing.
                sent = monotonic()
                if client is None or client.transport.is_closing():
                    _, client = await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port)
                exchanges.append(await client.ask(head, lane.body, sent))
    except OSError as error:
        exchanges.append(Exchange(monotonic(), failure=repr(error)))
    finally:
        if client:
            client.transport.abort()
    return exchanges


def generate(lanes: list[Lane], port: int, headers: dict[str, str]) -> tuple[list[list[Exchange]], float]:
    """Each lane's exchanges, and the seconds that they took together."""

    async def drive_all() -> tuple[list[list[Exchange]], float]:
        began = monotonic()
        exchanges = await asyncio.gather(*(drive(lane, port, headers, began) for lane in lanes))
        return exchanges, monotonic() - began

    # A collection in mid-sample would show up as a peer's latency.
    gc.disable()
    try:
        return uvloop.run(drive_all())
    finally:
        gc.enable()
