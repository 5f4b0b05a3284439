"""Plays both ends of many turns, with the proxy between them, and keeps the score."""

import asyncio
import contextlib
import itertools
import time
import traceback
import weakref
from collections import Counter

from tests.harness.upstream import CUT, Reply, Upstream, refusal
from tests.stress import verdict
from tests.stress.client import Client
from tests.stress.stories import make_turn


class Traffic:
    def __init__(self, upstream, timeout):
        self.upstream, self.url, self._timeout = upstream, f"{upstream.origin}/v1", timeout
        upstream.respond = self._respond
        self.endings = Counter()
        self.slowest = 0
        self.peak = 0  # The most turns that were in flight at once.
        self._problems = []
        self._turns = {}
        self._closing = weakref.WeakSet()  # Connections that the upstream is about to close, by their `dropped`.
        self._closed = 0
        self._client = None

    @property
    def problems(self):
        # Each stale connection can take one request with it, and nothing else may.
        lost = self.endings["stale"]
        return self._problems + [f"{lost} requests lost on {self._closed} stale connections"] * (lost > self._closed)

    @contextlib.contextmanager
    def through(self, port):
        self._client = Client(port)
        with contextlib.closing(self._client):
            yield

    async def at_once(self, turns, concurrency):
        async def work():
            for turn in turns:
                await self.play(turn)

        turns = iter(turns)
        await asyncio.gather(*(work() for _ in range(concurrency)))

    @contextlib.asynccontextmanager
    async def steadily(self, rate, seed, **options):
        """Start `rate` turns a second for as long as the block runs, and then let them end."""

        async def start():
            began = time.monotonic()
            for number in itertools.count(1):
                group.create_task(self.play(make_turn(seed, number, **options)))
                await asyncio.sleep(began + number / rate - time.monotonic())

        async with asyncio.TaskGroup() as group:
            starter = group.create_task(start())
            yield
            starter.cancel()

    async def play(self, turn):
        began = time.monotonic()
        await self.send(turn)
        self.slowest = max(self.slowest, time.monotonic() - began)
        self.judge(turn)

    async def send(self, turn):
        self._turns[turn.mark] = turn, (asked := asyncio.Event())
        self.peak = max(self.peak, len(self._turns))
        try:
            async with asyncio.timeout(self._timeout), asyncio.TaskGroup() as group:
                sending = group.create_task(self._client.send(turn))
                if turn.ending == "abandoned":
                    await self._abandon(turn, sending, asked)
        except TimeoutError:
            self._problems.append(f"{turn}: not over after {self._timeout} s")
        finally:
            del self._turns[turn.mark]

    def judge(self, turn):
        try:
            self.endings[verdict.judge(turn)] += 1
        except (AssertionError, ValueError, LookupError, TypeError) as error:
            self.endings["wrong"] += 1
            self._problems.append(f"{turn}: {str(error) or traceback.extract_tb(error.__traceback__)[-1].line}")

    async def _abandon(self, turn, sending, asked):
        if turn.patience is not None:
            await asyncio.wait([sending], timeout=turn.patience)
            sending.cancel()
            return
        sending.add_done_callback(lambda _: asked.set())
        await asked.wait()
        await asyncio.sleep(0.01)
        if sending.cancel() and len(turn.seen) == len(turn.replies):
            await turn.seen[-1].dropped.wait()

    def _respond(self, request):
        self.upstream.requests.clear()  # Each turn keeps its own, for only as long as it runs.
        turn, asked = self._turns.get(request.headers["x-request-id"], (None, None))
        if turn is None or request.dropped in self._closing:  # Its client has left, or its connection is stale.
            return Reply([], before=[CUT])
        turn.seen.append(request)
        if len(turn.seen) >= len(turn.replies):
            asked.set()
        if turn.leaves_stale:
            self._closing.add(request.dropped)
            self._closed += 1
        return turn.replies[len(turn.seen) - 1] if len(turn.seen) <= len(turn.replies) else refusal("unscripted", 500)


@contextlib.asynccontextmanager
async def running_traffic(timeout=300):
    upstream = await Upstream().start()
    try:
        yield Traffic(upstream, timeout)
    finally:
        await upstream.stop()
