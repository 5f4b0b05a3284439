"""Collecting stalls and running trials; whatever the results file already has is skipped."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from tqdm import tqdm

from bench.recovery import BenchError
from bench.recovery.proxy import serve_proxy
from bench.recovery.reply import is_stall
from bench.recovery.results import FirstAttempt, Results, Trial, shares
from bench.recovery.shim import Shim
from bench.recovery.strategies import Strategy
from bench.recovery.tasks import KINDS, Json, Task, make_task
from bench.recovery.upstream import Upstream

TASKS_PER_STALL = 5
"""A kind that stalls more rarely than this is given up, so that a run's cost is bounded."""


@dataclass
class Runner:
    upstream: Upstream
    loopback: aiohttp.ClientSession
    results: Results
    slots: asyncio.Semaphore
    _failure: BenchError | None = None

    async def collect(self, count: int) -> list[FirstAttempt]:
        """The first stalls of each kind, in task order; fewer than `count` if a kind runs out of tasks."""
        with tqdm(total=count, initial=len(self.results.sample(count)), desc="stalls", disable=None) as bar:

            async def fill(tasks: Iterable[Task]) -> None:
                for task in tasks:
                    async with self._slot():
                        body = self.results.parameters.body(task, self.results.parameters.cap)
                        reply = await self.upstream.complete(body)
                    self.results.add(FirstAttempt(task, reply))
                    if is_stall(reply):
                        bar.update()
                        return

            # One worker for each missing stall, drawing on its kind's tasks: nothing is asked that is not needed.
            workers = []
            for kind, share in shares(count).items():
                tasks = [make_task(self.results.parameters.seed, kind, i) for i in range(share * TASKS_PER_STALL)]
                fresh = iter([task for task in tasks if task.id not in self.results.first_attempts])
                workers += [fill(fresh) for _ in range(share - len(self.results.stalls(kind)))]
            await _all(workers)
        sample = self.results.sample(count)
        if not sample:
            tried = len(self.results.first_attempts)
            raise BenchError(f"none of {tried} tasks stalled; lower --cap, and check that --model is one that reasons")
        for kind, share in shares(count).items():
            if (found := len(self.results.stalls(kind))) < share:
                tqdm.write(f"Only {found} of {share} stalls for '{KINDS[kind]}'; a lower --cap gives more.")
        return sample

    async def try_all(self, strategies: Sequence[Strategy], stalls: Sequence[FirstAttempt]) -> None:
        shim = Shim(self.upstream, self.results.parameters)
        pending = [
            (s, stall) for s in strategies for stall in stalls if (s.name, stall.task.id) not in self.results.trials
        ]
        async with AsyncExitStack() as stack:
            shim_url = await stack.enter_async_context(shim.serve())
            proxies: dict[str, str] = {}
            fingerprints = {strategy.name: strategy.fingerprint() for strategy in strategies}
            for strategy, _ in pending:
                if strategy.settings is not None and strategy.name not in proxies:
                    proxy = serve_proxy(self.loopback, strategy, shim_url)
                    proxies[strategy.name] = await stack.enter_async_context(proxy)
            total = len(strategies) * len(stalls)
            bar = stack.enter_context(tqdm(total=total, initial=total - len(pending), desc="trials", disable=None))

            async def trial(strategy: Strategy, stall: FirstAttempt) -> None:
                async with self._slot():
                    start = time.monotonic()
                    if strategy.settings is None:
                        reply, retries = await self._with_ample_cap(stall.task)
                    else:
                        reply, retries = await self._through(proxies[strategy.name], shim, strategy, stall)
                    seconds = time.monotonic() - start
                name = strategy.name
                self.results.add(Trial(name, fingerprints[name], stall.task.id, reply, retries, seconds))
                bar.update()

            await _all([trial(*job) for job in pending])

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """After a failure nothing new starts, but what is under way is paid for and may finish."""
        async with self.slots:
            if self._failure:
                raise self._failure
            try:
                yield
            except BenchError as error:
                self._failure = self._failure or error
                raise

    async def _with_ample_cap(self, task: Task) -> tuple[Json, list[Json]]:
        reply = await self.upstream.complete(self.results.parameters.body(task, self.results.parameters.ample_cap))
        return reply, [reply]

    async def _through(self, url: str, shim: Shim, strategy: Strategy, stall: FirstAttempt) -> tuple[Json, list[Json]]:
        parameters = self.results.parameters
        body = parameters.body(stall.task, None if strategy.hidden_cap else parameters.cap)
        with shim.replay(strategy, stall.reply) as replay:
            try:
                async with self.loopback.post(f"{url}/chat/completions", json=body, headers=replay.headers) as response:
                    response.raise_for_status()
                    reply: Json = await response.json()
            except (aiohttp.ClientError, TimeoutError) as error:
                failure = BenchError(f"unstall failed on {stall.task.id} with {strategy.name}: {error}")
                raise replay.failure or failure from None
        # The proxy hides an upstream's failure behind attempt 1's ending; scoring that would blame the strategy.
        if replay.failure:
            raise replay.failure
        return reply, replay.retries


async def _all(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    for result in await asyncio.gather(*jobs, return_exceptions=True):
        if result is not None:
            raise result
