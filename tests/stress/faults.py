"""Many mixed and faulty turns at once. The proxy runs in this process, so that its tasks and budget can be seen."""

import asyncio
import time
from collections import Counter

import psutil

from tests.harness.proxy import running_proxy
from tests.stress import Report
from tests.stress.process import eventually
from tests.stress.stories import MODELS, make_turn
from tests.stress.traffic import running_traffic
from unstall.config.settings import Settings


async def run(turns=10_000, concurrency=2_000, seed=1, keep_alive=2.0, timeout=300.0, settle=60.0):
    async with running_traffic(timeout) as traffic:
        settings = Settings(upstream=traffic.url, port=0, models=MODELS, keep_alive=keep_alive, connect_timeout=timeout)
        async with running_proxy(settings) as proxy:
            before, began = _in_use(proxy), time.monotonic()
            with traffic.through(proxy.port):
                await traffic.at_once((make_turn(seed, number) for number in range(turns)), concurrency)
            seconds = time.monotonic() - began
            await eventually(lambda: not _in_use(proxy) - before, settle)
            left = [f"left over: {count} {what}" for what, count in (_in_use(proxy) - before).items()]
            figures = {
                "turns": traffic.endings.total(),
                "most in flight": traffic.peak,
                "seconds": round(seconds, 1),
                "endings": dict(traffic.endings),
                "outcomes in the log": dict(Counter(line["outcome"] for line in proxy.lines())),
            }
            return Report(figures, traffic.problems + left)


def _in_use(proxy):
    sockets = len(psutil.Process().net_connections("tcp"))
    return Counter(sockets=sockets, tasks=len(asyncio.all_tasks()), bytes=proxy.app.proxy.memory.used)
