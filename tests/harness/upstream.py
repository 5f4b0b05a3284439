"""A scripted upstream that speaks raw HTTP/1.1, so that a test controls every byte and every way to fail."""

import asyncio
import contextlib
import itertools
import json
import socket
import struct
from dataclasses import dataclass, field

SSE, JSON = "text/event-stream", "application/json"

# In place of a piece of a body. A number is a pause in seconds, an `asyncio.Event` is awaited, a function is called.
CUT = "cut"  # Close the connection without ending the body.
RESET = "reset"
SHUT = "shut"  # Close only our direction, and go on reading.
HANG = "hang"  # Send nothing more.


@dataclass
class Reply:
    pieces: list
    kind: str | None = JSON
    status: int = 200
    headers: list = field(default_factory=list)
    before: list = field(default_factory=list)  # Played before the headers; bytes go out as they are.
    sized: bool | None = None  # With a Content-Length; by default, JSON in one piece is.

    @property
    def body(self):
        return b"".join(piece for piece in self.pieces if isinstance(piece, bytes))


def json_reply(value, status=200, **options):
    return Reply([json.dumps(value).encode()], JSON, status, **options)


def refusal(message="Bad request", status=400, **fields):
    return json_reply({"error": {"message": message, "type": "invalid_request_error", **fields}}, status)


@dataclass
class Request:
    method: str
    target: str
    pairs: list
    body: bytes
    dropped: asyncio.Event  # Its connection was closed by the other side.

    @property
    def headers(self):
        return dict(self.pairs)

    @property
    def json(self):
        return json.loads(self.body)


class Upstream:
    """Answers with the replies given to `script`, in order, or with what `respond(request)` returns."""

    def __init__(self):
        self.requests = []
        self.replies = []
        self.respond = lambda request: self.replies.pop(0) if self.replies else refusal("unscripted", 500)
        self.connections = set()

    def script(self, *replies):
        self.replies += replies

    async def start(self, tls=None, port=0):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", port, ssl=tls, limit=2**20, backlog=4096)
        self.port = self._server.sockets[0].getsockname()[1]
        self.origin = f"http://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        self._server.close()
        for task in self.connections:
            task.cancel()
        await asyncio.gather(*self.connections)

    async def asked(self, count):
        """Wait for the `count`th request, and return it."""
        async with asyncio.timeout(20):
            while len(self.requests) < count:
                await asyncio.sleep(0.002)
        return self.requests[count - 1]

    async def _serve(self, reader, writer):
        self.connections.add(asyncio.current_task())
        dropped, playing = asyncio.Event(), None
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while True:  # Reading goes on during a reply, to see the connection close.
                    request = await self._read(reader, dropped)
                    self.requests.append(request)
                    playing = asyncio.create_task(self._play(request, self.respond(request), writer))
        finally:
            dropped.set()
            if playing:
                playing.cancel()
            writer.transport.abort()
            self.connections.discard(asyncio.current_task())

    async def _read(self, reader, dropped):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip("\r\n").split("\r\n")
        pairs = [(name.lower(), value.strip(" ")) for name, _, value in (line.partition(":") for line in lines)]
        body = await reader.readexactly(int(dict(pairs).get("content-length", 0)))
        if dict(pairs).get("transfer-encoding") == "chunked":
            while chunk := (await reader.readexactly(int(await reader.readuntil(b"\r\n"), 16) + 2))[:-2]:
                body += chunk
        return Request(*first.split()[:2], pairs, body, dropped)

    async def _play(self, request, reply, writer):
        sized = reply.kind == JSON and len(reply.pieces) == 1 if reply.sized is None else reply.sized
        headers = [("Content-Type", reply.kind)] * bool(reply.kind) + reply.headers
        headers.append(("Content-Length", len(reply.body)) if sized else ("Transfer-Encoding", "chunked"))
        head = f"HTTP/1.1 {reply.status} X\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers) + "\r\n"
        pieces = [] if request.method == "HEAD" else reply.pieces
        if not sized:
            pieces = (
                b"%x\r\n%b\r\n" % (len(p), p) if isinstance(p, bytes) else p for p in [*filter(None, pieces), b""]
            )
        with contextlib.suppress(OSError):
            for piece in itertools.chain(reply.before, [head.encode("latin-1")], pieces):
                if writer.is_closing():
                    return
                if isinstance(piece, bytes):
                    writer.write(piece)
                    await writer.drain()
                elif isinstance(piece, asyncio.Event):
                    await piece.wait()
                elif callable(piece):
                    piece()
                elif piece == HANG:
                    return
                elif piece == CUT:
                    return writer.close()
                elif piece == SHUT:
                    return writer.write_eof()
                elif piece == RESET:
                    linger = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    return writer.transport.abort()
                else:
                    await asyncio.sleep(piece)
