"""One sample: a workload through one hop, checked and reduced to figures."""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bench.speed.lanes import Lane, lanes
from bench.speed.load import Exchange, generate
from bench.speed.peers import Hop
from bench.speed.upstream import Served, Upstream
from bench.speed.verify import lane_faults, read
from bench.speed.workloads import MB, Workload

PERCENTILES = {"p50": 0.5, "p99": 0.99, "max": 1.0}
# A peer still logs and closes connections after the last byte has left, and that is part of its cost.
SETTLE_SECONDS = 0.02


@dataclass
class Sample:
    connections: int
    requests: int
    figures: dict[str, float]
    faults: list[str] = field(default_factory=list)


def measure(workload: Workload, hop: Hop, upstream: Upstream, seed: int) -> Sample:
    if hop.peer.slow and workload.slow_connections:
        workload = replace(workload, connections=workload.slow_connections)
    plan = lanes(workload, seed)
    upstream.swap([lane.script for lane in plan])
    hop.reset_peak()
    cpu = hop.cpu_seconds()
    exchanges, seconds = generate(plan, hop.port, hop.headers[workload.api])
    time.sleep(SETTLE_SECONDS)
    cpu, peak = hop.cpu_seconds() - cpu, hop.peak_memory()
    notes = upstream.swap([])

    faults: list[str] = []
    delays: dict[str, list[float]] = defaultdict(list)
    good = 0
    for index, (lane, asked) in enumerate(zip(plan, exchanges, strict=True)):
        found = lane_faults(lane, asked, len(notes[index]), hop.peer)
        faults += found
        if not found and index < workload.connections:
            good += len(asked)
            for name, delay in lane_delays(lane, asked, notes[index]):
                delays[name].append(delay)

    figures = {"per_second": good * workload.units / seconds}
    for name, values in delays.items():
        values.sort()
        figures |= {f"{name}_{p}_ms": values[math.ceil(q * len(values)) - 1] * 1e3 for p, q in PERCENTILES.items()}
    if hop.processes and good:
        figures |= {
            "cpu_us": cpu * 1e6 / (good * workload.units),
            "request_cpu_ms": cpu * 1e3 / good,
            "memory_mb": peak / MB,
            "growth_mb": (peak - hop.idle_memory) / MB,
        }
    return Sample(workload.connections, sum(map(len, exchanges)), figures, faults)


def measure_start(hop: Hop) -> Sample:
    figures = {"cpu_us": hop.cpu_seconds() * 1e6, "start_ms": hop.start_seconds * 1e3}
    return Sample(0, 0, figures | {"memory_mb": hop.peak_memory() / MB})


def lane_delays(lane: Lane, asked: list[Exchange], served: list[Served]) -> Iterator[tuple[str, float]]:
    for exchange in asked:
        yield "first_byte", exchange.times[0] - exchange.sent
        yield "last_byte", exchange.times[-1] - exchange.sent
    if lane.workload.stall:
        for stalled, retry in zip(served[::2], served[1::2], strict=True):
            yield "retry", retry.arrived - stalled.written[-1]
    elif lane.workload.stream:
        for exchange, played in zip(asked, served, strict=True):
            yield from (("event", delay) for delay in event_delays(lane, exchange, played))


def event_delays(lane: Lane, exchange: Exchange, played: Served) -> Iterator[float]:
    """From the upstream's write of each delta to the client's read of it, on the clock that both processes share."""
    attempt = lane.script.attempts[0]
    sent, got = (read(lane.workload.api, True, body) for body in (attempt.body, exchange.body))
    for offset, chars in zip(sent.offsets, sent.chars, strict=True):
        # Matched by the output so far, since a gateway may write the events anew.
        arrived = exchange.times[bisect_left(exchange.ends, got.offsets[bisect_left(got.chars, chars)])]
        yield arrived - played.written[bisect_left(attempt.ends, offset)]
