"""Runs one turn through the real driver and core, with no socket on either side."""

import asyncio
import json
from functools import cache

from tests.stress.client import Got
from unstall.config.settings import Settings
from unstall.core.outcome import Outcome
from unstall.core.request import read_head
from unstall.core.turn import Turn
from unstall.proxy.downstream import Downstream
from unstall.proxy.driver import Driver
from unstall.proxy.failure import Failure
from unstall.proxy.forwarding import watched_api
from unstall.proxy.incoming import MemoryLimit, Reservation
from unstall.proxy.response import Response
from unstall.proxy.upstream import Sender

_STORED = b'{"output": [{"type": "function_call", "name": "run", "arguments": "{}"}]}'


class DryRun:
    """`respond(body)` gives the reply to each attempt, and whether the connection breaks after it."""

    def __init__(self, wire, body, respond, policy=None, *, piece=2**16, quiet=False):
        self._respond, self._piece, self._quiet = respond, piece, quiet
        self.got, self.share = Got(), Reservation(MemoryLimit(2**40))
        self.outcome = Outcome(wire.api)
        if head := read_head(body):
            settings = _settings(json.dumps(policy or {}))
            self.outcome.mode = settings.mode
            asyncio.run(self._run(Turn(watched_api("POST", wire.path), body, head, settings, self.outcome), settings))

    async def _run(self, turn, settings):
        self._client = client = Downstream(None, self._to_client, settings, 300)
        try:
            if rest := await Driver(turn, client, Sender(self), self.share, settings).run("/", [], turn.body):
                await client.relay(rest)
        except Failure:
            self.outcome.settle("error")  # An exchange would also make a 502 or a broken connection of it.
        finally:
            client.close()

    async def send(self, method, url, headers, body):
        if method == "GET":
            return _Response(200, "application/json", self._pieces(_STORED, breaks=False))
        reply, breaks = self._respond(body)
        return _Response(reply.status, reply.kind, self._pieces(reply.body, breaks))

    async def _pieces(self, body, breaks):
        for at in range(0, len(body), self._piece):
            if self._quiet and self._client.keep_alive and (beat := self._client.keep_alive()):
                await self._client.write(beat)
            yield body[at : at + self._piece]
        if breaks:
            raise Failure(502, "upstream_cut", "")

    async def _to_client(self, message):
        assert not self.got.whole, "a write after the last"
        if "status" in message:
            self.got.status_code, self.got.headers = message["status"], dict(message["headers"])
        else:
            self.got.content += message["body"]
            self.got.whole = not message["more_body"]


class _Response(Response):
    def __init__(self, status, kind, pieces):
        self.status, self.headers, self.ended = status, [(b"content-type", kind.encode())], False
        self._pieces = pieces

    async def read(self):
        piece = await anext(self._pieces, b"")
        self.ended = not piece
        return piece

    def close(self):
        pass


@cache
def _settings(policy):
    return Settings(upstream="http://127.0.0.1:1", **json.loads(policy))
