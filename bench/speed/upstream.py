"""The scripted upstream: a process that plays pre-built bytes, and notes when it did."""

import asyncio
import gc
import multiprocessing
import os
from collections import defaultdict
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import monotonic
from typing import cast

import httptools
import uvloop

from bench.speed.lanes import CODECS, MARKED, Script

# A gateway writes the JSON anew and may leave out fields that it does not know; below this share, input was lost.
LEAST_REQUEST_SHARE = 0.8
REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 28\r\n\r\nunmarked or shortened input\n"


@dataclass
class Served:
    arrived: float  # the request's first byte
    written: list[float]


Notes = dict[int, list[Served]]  # by lane


class Stage:
    def __init__(self, scripts: list[Script]) -> None:
        self.scripts = scripts
        self.notes: Notes = defaultdict(list)


class Player(asyncio.Protocol):
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.arrived = monotonic()
        self.url = self.encoding = b""
        self.parts: list[bytes] = []

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-encoding":
            self.encoding = value

    def on_body(self, body: bytes) -> None:
        self.parts.append(body)

    def on_message_complete(self) -> None:
        body, self.parts = b"".join(self.parts), []
        if codec := CODECS.get(self.encoding.decode()):
            body = codec.decompress(body)
        mark = MARKED.search(self.url) or MARKED.search(body)
        lane = int(mark[1]) if mark else len(self.stage.scripts)
        if lane >= len(self.stage.scripts) or len(body) < self.stage.scripts[lane].request_size * LEAST_REQUEST_SHARE:
            self.transport.write(REFUSAL)
            return
        script, notes = self.stage.scripts[lane], self.stage.notes[lane]
        wire = script.attempts[len(notes) % len(script.attempts)].wire
        notes.append(Served(self.arrived, []))
        self.play(wire, script.gap, notes[-1].written)

    def play(self, wire: list[bytes], gap: float, written: list[float]) -> None:
        if self.transport.is_closing():
            return
        written.append(monotonic())
        self.transport.write(wire[len(written) - 1])
        if len(written) < len(wire):
            asyncio.get_running_loop().call_later(gap, self.play, wire, gap, written)


async def listen(pipe: Connection) -> None:
    loop, stage, closed = asyncio.get_running_loop(), Stage([]), asyncio.Event()

    def swap() -> None:
        try:
            stage.scripts = pipe.recv()
        except EOFError:
            closed.set()
            return
        notes, stage.notes = stage.notes, defaultdict(list)
        gc.collect()
        pipe.send(notes)

    async with await loop.create_server(lambda: Player(stage), "127.0.0.1", 0, backlog=4096) as server:
        pipe.send(server.sockets[0].getsockname()[1])
        loop.add_reader(pipe, swap)
        # uvloop has just made the pipe non-blocking, and a large message takes several reads.
        os.set_blocking(pipe.fileno(), True)
        await closed.wait()


def serve(pipe: Connection) -> None:
    # A collection in mid-sample would show up as a peer's latency.
    gc.disable()
    gc.freeze()
    uvloop.run(listen(pipe))


class Upstream:
    """The benchmark's handle on that process."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.port: int = self.pipe.recv()

    def swap(self, scripts: list[Script]) -> Notes:
        """Play these scripts from now on, and return the notes on the previous ones."""
        self.pipe.send(scripts)
        return cast(Notes, self.pipe.recv())

    def close(self) -> None:
        self.process.terminate()
        self.process.join()
        self.pipe.close()
