"""Collecting stalls and running trials; whatever the results folder already has is not asked again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

import httpx
from tqdm import tqdm

from bench.recovery import BenchError, apis
from bench.recovery.cases import Case, Slot
from bench.recovery.proxy import Proxies
from bench.recovery.results import Trial, generation_name
from bench.recovery.shim import Shim
from bench.recovery.strategies import Strategy
from bench.recovery.tasks import Task
from bench.recovery.upstream import Upstream

type _Work = list[tuple[Task, Callable[[], Awaitable[None]]]]


@dataclass(frozen=True)
class Runner:
    upstream: Upstream
    proxies: Proxies
    concurrency: int

    async def collect(self, slots: Sequence[Slot]) -> None:
        await self._all("stalls", [(next(slot.candidates())[0], partial(self._fill, slot)) for slot in slots])

    async def try_all(self, strategies: Sequence[Strategy], cases: Sequence[Case]) -> None:
        shim = Shim(self.upstream)
        async with AsyncExitStack() as stack:
            origin = await stack.enter_async_context(shim.serve())
            pending: _Work = []
            for strategy in strategies:
                fingerprint, saved = self.proxies.fingerprint(strategy), self.upstream.results.trials(strategy.name)
                done = {trial.stall for trial in saved.values() if trial.fingerprint == fingerprint}
                if left := [case for case in cases if case.digest() not in done]:
                    url = await stack.enter_async_context(self.proxies.serve(strategy, origin))
                    pending += [
                        (case.task, partial(self._try, shim, url, strategy, fingerprint, case)) for case in left
                    ]
            await self._all("trials", pending)

    async def _fill(self, slot: Slot) -> None:
        for task, request in slot.candidates():
            first = await self.upstream.generate(generation_name(task, request), slot.api, request)
            if slot.case(task, first):
                return

    async def _try(self, shim: Shim, url: str, strategy: Strategy, fingerprint: str, case: Case) -> None:
        results = self.upstream.results
        with shim.replay(strategy, case) as replay:
            cap = None if strategy.hidden_cap else results.parameters.cap
            body = results.parameters.body(replay.api, case.task, cap)
            try:
                url += apis.APIS[replay.api].PATH
                # forge-guardrails promises keep-alive, and closes the connection after a stream.
                headers = replay.headers | ({"connection": "close"} if strategy.settings is None else {})
                response = await self.proxies.client.post(url, json=body, headers=headers)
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

    async def _all(self, title: str, work: _Work) -> None:
        """After a failure nothing new starts, but what is under way is paid for and may finish."""

        async def worker() -> None:
            tools = None
            while work:
                # Tools open a prompt, so staying with the same ones lets a local server reuse its cache.
                same = (place for place, (task, _) in enumerate(work) if task.request.get("tools") == tools)
                task, do = work.pop(next(same, 0))
                tools = task.request.get("tools")
                try:
                    await do()
                except Exception:
                    work.clear()
                    raise
                bar.update()

        with tqdm(total=len(work), desc=title, disable=None) as bar:
            for result in await asyncio.gather(*(worker() for _ in range(self.concurrency)), return_exceptions=True):
                if result is not None:
                    raise result
