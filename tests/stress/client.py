"""An HTTP client on bare sockets, which can be slow, leave, or close half its connection."""

import asyncio
import contextlib
import json
import socket
import struct

import httptools


class Got:
    """What has come of a reply. It has as much of `httpx.Response` as `Wire.read` needs."""

    def __init__(self):
        self.status_code = 0
        self.headers = {}
        self.content = bytearray()
        self.whole = False  # The body ended as HTTP says it should.

    def json(self):
        return json.loads(self.content)

    def on_header(self, name, value):
        self.headers[name.lower()] = value

    def on_body(self, body):
        self.content += body

    def on_message_complete(self):
        self.whole = True


class Client:
    """Keeps connections alive, so that what one turn left on a connection would reach another."""

    def __init__(self, port):
        self._port = port
        self._idle = []

    async def send(self, turn):
        """Fill `turn.got`. When cancelled, leave in the turn's manner."""
        try:
            reader, writer = await self._connection()
        except OSError:
            return
        try:
            await self._write(writer, turn)
            await self._read(reader, turn)
        except OSError:
            pass
        finally:
            if turn.got.whole and turn.got.headers.get(b"connection") != b"close":
                self._idle.append((reader, writer))
            else:
                await self._leave(reader, writer, turn.manner)

    def close(self):
        while self._idle:
            self._idle.pop()[1].close()

    async def _connection(self):
        while self._idle:
            reader, writer = self._idle.pop()
            if not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        return await asyncio.open_connection("127.0.0.1", self._port)

    async def _write(self, writer, turn):
        headers = {"Host": "unstall", "Content-Length": len(turn.body), **turn.headers}
        head = f"POST {turn.wire.path} HTTP/1.1\r\n" + "".join(f"{n}: {v}\r\n" for n, v in headers.items()) + "\r\n"
        data = head.encode() + turn.body
        step = len(data) // 7 if turn.manner in ("slow", "impatient") else len(data)
        for number, piece in enumerate([*turn.before, *(data[at : at + step] for at in range(0, len(data), step))]):
            await asyncio.sleep(0.005 if number else 0)
            if writer.is_closing():
                return
            writer.write(piece)
            await writer.drain()

    async def _read(self, reader, turn):
        parser, slow = httptools.HttpResponseParser(turn.got), turn.manner == "slow"
        while not turn.got.whole:
            # A slow client's reads grow with the reply, so that a long one fills the buffers and yet ends.
            data = await reader.read(200 + len(turn.got.content) // 8 if slow else 2**20)
            if not data:
                return
            parser.feed_data(data)
            turn.got.status_code = parser.get_status_code()
            if slow:
                await asyncio.sleep(0.005)

    async def _leave(self, reader, writer, manner):
        try:
            with contextlib.suppress(OSError):
                if manner == "resets" and not writer.is_closing():
                    linger = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                elif manner == "half-closes" and not writer.is_closing():
                    writer.write_eof()
                    await reader.read()  # Until the proxy has closed its side too.
        finally:
            writer.transport.abort()
