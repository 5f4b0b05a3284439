"""The proxy's upstream during a trial: it replays attempt 1 and forwards the retries."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from bench.recovery import BenchError
from bench.recovery.apis import APIS, payloads
from bench.recovery.cases import Case
from bench.recovery.reply import Reply
from bench.recovery.results import Generation, digest, generation_name
from bench.recovery.strategies import Strategy
from bench.recovery.upstream import Upstream


@dataclass
class Replay:
    """One trial as the shim saw it. A proxy forwards `headers` on every attempt, which ties them to the trial."""

    strategy: Strategy
    case: Case
    api: str
    headers: dict[str, str]
    replayed: bool = False
    asked: Counter[str] = field(default_factory=Counter)
    retries: dict[str, Generation] = field(default_factory=dict)
    failure: BenchError | None = None
    """Set while a retry is under way too, so that a trial which the proxy abandoned is not scored."""


class Shim:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._replays: dict[str, Replay] = {}

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        app = web.Application(client_max_size=64 << 20)
        app.add_routes(web.post(f"/v1{api.PATH}", self._attempt) for api in APIS.values())
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await asyncio.shield(runner.cleanup())

    @contextmanager
    def replay(self, strategy: Strategy, case: Case) -> Iterator[Replay]:
        # Unguessable, because the shim puts the user's key in its place.
        key = f"Bearer {uuid.uuid4().hex}"
        self._replays[key] = Replay(strategy, case, strategy.only_api or case.api, {"Authorization": key})
        try:
            yield self._replays[key]
        finally:
            del self._replays[key]

    async def _attempt(self, request: web.Request) -> web.Response:
        replay = self._replays.get(request.headers.get("Authorization", ""))
        if replay is None:
            return web.json_response({"error": {"message": "no such trial"}}, status=404)
        body, strategy = await request.json(), replay.strategy
        streamed = bool(body.get("stream"))
        if not replay.replayed:
            replay.replayed = True
            return _rendered(replay, replay.case.stall, replay.case.first, streamed)
        if strategy.hidden_cap:
            parameters = self._upstream.results.parameters
            body |= APIS[replay.api].request({parameters.cap_field: parameters.cap})
        name = generation_name(replay.case.task, body, replay.asked[digest(body)])
        replay.asked[digest(body)] += 1
        earlier, replay.failure = replay.failure, BenchError("the proxy gave up on a slow retry; lower --concurrency")
        try:
            generation = await self._upstream.generate(name, replay.api, body, is_retry=True)
        except BenchError as error:
            replay.failure = error
            return web.json_response({"error": {"message": str(error)}}, status=502)
        replay.failure = earlier
        replay.retries[name] = generation
        if generation.status == 200 and (strategy.hidden_cap or strategy.hidden_reasoning or strategy.hidden_server):
            return _rendered(replay, generation.reply(), generation, streamed)
        return _response(generation.body, generation.headers, generation.status)


def _rendered(replay: Replay, reply: Reply, like: Generation, streamed: bool) -> web.Response:
    if replay.strategy.hidden_reasoning:
        reply = reply.with_hidden_reasoning()
    if replay.strategy.hidden_cap:
        reply = reply.with_clean_stop()
    if not streamed:
        return web.json_response(APIS[replay.api].whole(reply))
    recognisable = like.api == replay.api and not replay.strategy.hidden_server
    headers, events = (like.headers, payloads(like.body)) if recognisable else ({}, [])
    return _response(APIS[replay.api].stream(reply, events), headers | {"content-type": "text/event-stream"})


def _response(body: str, headers: dict[str, str], status: int = 200) -> web.Response:
    response = web.Response(body=body.encode(), headers=headers, status=status)
    response.enable_chunked_encoding()
    return response
