"""Collecting stalls and running trials; whatever the results folder already has is not asked again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import httpx
from tqdm import tqdm

from bench.recovery import BenchError, apis
from bench.recovery.cases import Case, Slot
from bench.recovery.proxy import Proxies
from bench.recovery.results import Trial, generation_name
from bench.recovery.shim import Shim
from bench.recovery.strategies import Strategy
from bench.recovery.upstream import Upstream


@dataclass
class Runner:
    upstream: Upstream
    proxies: Proxies
    concurrency: asyncio.Semaphore
    _failure: BenchError | None = None

    async def collect(self, slots: Sequence[Slot]) -> None:
        await _all("stalls", [self._fill(slot) for slot in slots])

    async def try_all(self, strategies: Sequence[Strategy], cases: Sequence[Case]) -> None:
        shim = Shim(self.upstream)
        async with AsyncExitStack() as stack:
            origin = await stack.enter_async_context(shim.serve())
            pending = []
            for strategy in strategies:
                fingerprint, saved = self.proxies.fingerprint(strategy), self.upstream.results.trials(strategy.name)
                done = {trial.stall for trial in saved.values() if trial.fingerprint == fingerprint}
                if left := [case for case in cases if case.digest() not in done]:
                    url = await stack.enter_async_context(self.proxies.serve(strategy, origin))
                    pending += [(url, strategy, fingerprint, case) for case in left]
            await _all("trials", [self._try(shim, *trial) for trial in pending])

    async def _fill(self, slot: Slot) -> None:
        for task, request in slot.candidates():
            async with self._turn():
                first = await self.upstream.generate(generation_name(task, request), slot.api, request)
            if slot.case(task, first):
                return

    async def _try(self, shim: Shim, url: str, strategy: Strategy, fingerprint: str, case: Case) -> None:
        results = self.upstream.results
        async with self._turn():
            with shim.replay(strategy, case) as replay:
                cap = None if strategy.hidden_cap else results.parameters.cap
                body = results.parameters.body(replay.api, case.task, cap)
                try:
                    url += apis.APIS[replay.api].PATH
                    response = await self.proxies.client.post(url, json=body, headers=replay.headers)
                    reply = apis.read(replay.api, response.raise_for_status().text)
                except (httpx.HTTPError, ValueError) as error:
                    failure = BenchError(f"the proxy failed on {case.task.id} with {strategy.name}: {error!r}")
                    raise replay.failure or failure from None
            # A proxy hides an upstream's failure behind attempt 1's ending; scoring that would blame the strategy.
            if replay.failure:
                raise replay.failure
            if not replay.replayed:
                raise BenchError(f"the proxy never asked its upstream on {case.task.id} with {strategy.name}")
        retries = [generation.reply() for generation in replay.retries.values()]
        tokens = sum(retry.input_tokens for retry in retries), sum(retry.output_tokens for retry in retries)
        trial = Trial(fingerprint, case.digest(), reply, [*replay.retries], *tokens)
        results.add_trial(strategy.name, case.task, trial)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """After a failure nothing new starts, but what is under way is paid for and may finish."""
        async with self.concurrency:
            if self._failure:
                raise self._failure
            try:
                yield
            except BenchError as error:
                self._failure = self._failure or error
                raise


async def _all(title: str, work: Sequence[Awaitable[None]]) -> None:
    with tqdm(total=len(work), desc=title, disable=None) as bar:

        async def counted(piece: Awaitable[None]) -> None:
            await piece
            bar.update()

        for result in await asyncio.gather(*map(counted, work), return_exceptions=True):
            if result is not None:
                raise result
