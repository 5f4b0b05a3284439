"""The proxy's upstream during a trial: it replays the recorded attempt 1 and forwards the retries."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from bench.recovery import BenchError
from bench.recovery.reply import with_clean_stop, with_hidden_reasoning
from bench.recovery.results import Parameters
from bench.recovery.strategies import Strategy
from bench.recovery.tasks import Json
from bench.recovery.upstream import Upstream

HEADER = "x-bench-trial"


@dataclass
class Replay:
    """One trial as the shim saw it. The proxy forwards `headers` on every attempt, which ties them to the trial."""

    strategy: Strategy
    stall: Json
    headers: dict[str, str]
    replayed: bool = False
    retries: list[Json] = field(default_factory=list)
    failure: BenchError | None = None
    """Set while a retry is under way too, so that a trial which the proxy abandoned is not scored."""


class Shim:
    def __init__(self, upstream: Upstream, parameters: Parameters) -> None:
        self._upstream = upstream
        self._parameters = parameters
        self._replays: dict[str, Replay] = {}

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/v1/chat/completions", self._attempt)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        finally:
            await asyncio.shield(runner.cleanup())

    @contextmanager
    def replay(self, strategy: Strategy, stall: Json) -> Iterator[Replay]:
        # Unguessable, because the shim adds the user's key to what it forwards.
        token = uuid.uuid4().hex
        self._replays[token] = Replay(strategy, stall, {HEADER: token})
        try:
            yield self._replays[token]
        finally:
            del self._replays[token]

    async def _attempt(self, request: web.Request) -> web.Response:
        replay = self._replays.get(request.headers.get(HEADER, ""))
        if replay is None:
            return web.json_response({"error": {"message": "no such trial"}}, status=404)
        if not replay.replayed:
            replay.replayed = True
            return _disguised(replay.stall, replay.strategy)
        body = await request.json()
        if replay.strategy.hidden_cap:
            body[self._parameters.cap_field] = self._parameters.cap
        replay.failure = BenchError("the proxy gave up on a slow retry; resume with a lower --concurrency")
        try:
            status, reply = await self._upstream.post(body)
        except BenchError as error:
            replay.failure = error
            return web.json_response({"error": {"message": str(error)}}, status=502)
        replay.failure = None
        if status != 200:
            return web.json_response(reply, status=status)
        replay.retries.append(reply)
        return _disguised(reply, replay.strategy)


def _disguised(reply: Json, strategy: Strategy) -> web.Response:
    if strategy.hidden_reasoning:
        reply = with_hidden_reasoning(reply)
    return web.json_response(with_clean_stop(reply) if strategy.hidden_cap else reply)
