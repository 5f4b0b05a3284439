"""The order of a run: start and warm the peers as they are needed, then let them take turns."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.speed.check import check
from bench.speed.lanes import lanes
from bench.speed.measure import Sample, measure, measure_start
from bench.speed.peers import PEERS, Hop
from bench.speed.upstream import Upstream
from bench.speed.workloads import WARM_UPS, Workload, warming

# Of a peer's warm-up, spent again on each workload before its first sample.
WORKLOAD_WARM_UP = 0.1


@dataclass
class Schedule:
    upstream: Upstream
    folder: Path
    seed: int
    repeats: int
    warm_up: float  # a factor on each peer's own time
    launcher: list[str]  # what runs unstall: a Python, perhaps under a profiler
    hops: dict[tuple[str, ...], Hop] = field(default_factory=dict)

    def run(self, workload: Workload) -> dict[str, list[Sample]]:
        names = workload.peers
        hops = {} if workload.kind == "start-up" else {name: self.warm_hop(name, workload) for name in names}
        samples: dict[str, list[Sample]] = {name: [] for name in names}
        for repeat in range(self.repeats):
            # Rotated, so that no peer always goes first.
            turn = repeat % len(names)
            for name in names[turn:] + names[:turn]:
                if hops:
                    samples[name].append(measure(workload, hops[name], self.upstream, self.seed + repeat))
                else:
                    with closing(self.start(name, workload.flags)) as hop:
                        samples[name].append(measure_start(hop))
        for name, hop in hops.items():
            samples[name][-1].faults += check(workload, hop, self.upstream, self.seed)
        return samples

    def start(self, name: str, flags: tuple[str, ...]) -> Hop:
        peer = PEERS[name]
        if name == "unstall":
            peer = replace(peer, command=(*self.launcher, *peer.command, *flags))
        (first,) = lanes(Workload("", connections=1), self.seed)
        self.upstream.swap([first.script])
        return Hop(peer, self.upstream.port, self.folder / f"{name}.log", first)

    def warm_hop(self, name: str, workload: Workload) -> Hop:
        key, seconds = (name, *workload.flags), PEERS[name].warm_up * self.warm_up
        if workload.fresh and key in self.hops:
            self.hops.pop(key).close()
        if key not in self.hops:
            hop = self.hops[key] = self.start(name, workload.flags)
            for general in WARM_UPS:
                measure(replace(general, seconds=seconds / len(WARM_UPS)), hop, self.upstream, self.seed)
            hop.reset_peak()
            hop.idle_memory = hop.peak_memory()
        measure(warming(workload, seconds * WORKLOAD_WARM_UP), self.hops[key], self.upstream, self.seed)
        return self.hops[key]

    def close(self) -> None:
        for hop in self.hops.values():
            hop.close()
