"""Mixed and faulty turns at a steady rate for a long time. Memory must stay flat."""

import asyncio
import statistics

from tests.stress import Report
from tests.stress.process import serving
from tests.stress.traffic import running_traffic

SAMPLES = 120
# From the second quarter to the last; the first warms up. At the default size, this is 170 bytes a turn.
MAX_GROWTH_MB = 2


async def run(minutes=20.0, rate=20, seed=1):
    async with running_traffic() as traffic, serving(traffic.url) as proxy:
        samples = []
        with traffic.through(proxy.port):
            async with traffic.steadily(rate, seed, pause=1):
                for _ in range(SAMPLES):
                    await asyncio.sleep(minutes * 60 / SAMPLES)
                    samples.append(proxy.megabytes())
        quarters = [
            round(statistics.median(samples[at : at + SAMPLES // 4]), 1) for at in range(0, SAMPLES, SAMPLES // 4)
        ]
        growth = quarters[3] - quarters[1]
        problems = traffic.problems + await proxy.leftovers() + proxy.complaints()
        figures = {
            "turns": traffic.endings.total(),
            "endings": dict(traffic.endings),
            "median resident MB by quarter": quarters,
            "peak resident MB": proxy.megabytes("VmHWM"),
        }
        return Report(figures, problems + [f"memory grew by {growth:.1f} MB"] * (growth > MAX_GROWTH_MB))
