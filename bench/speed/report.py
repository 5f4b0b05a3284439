"""Markdown tables: every figure, then the goals."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import get_args

from bench.speed.measure import Sample
from bench.speed.workloads import TARGETS, Api, Workload

Results = dict[str, dict[str, list[Sample]]]  # by workload, then peer
Rows = Iterator[list[str]]

# Portkey's figure over unstall's must reach the factor.
_GOALS = (
    ("1kb", "cpu_us", 5),
    ("400kb", "cpu_us", 20),
    ("50-streams", "cpu_us", 3),
    ("1000-streams", "cpu_us", 3.5),
    ("1000-streams", "memory_mb", 4),
)
FACTORS = (
    *((f"{api}-{name}", figure, factor) for api in get_args(Api) for name, figure, factor in _GOALS),
    ("start-up", "start_ms", 1.2),
)
MOST_OVER_CHAT = {"responses": 1.5, "messages": 1.25}
MOST_GROWTH = 10
MOST_RETRY_MS = 5
# Resident memory moves in whole allocator arenas, so a ratio to less than this would be noise.
LEAST_GROWTH_MB = 1.0
RATIOS = {"unstall / nginx": "nginx", "unstall / floor": "floor"}
LATENCIES = ("first_byte_p50_ms", "first_byte_p99_ms", "event_p50_ms", "event_p99_ms")
LEGEND = (
    "Medians, with the lowest and highest repeat in brackets. Latency is what a peer adds to the direct connection "
    "of the same repeat; `*` marks a whole latency, where there is nothing to subtract."
)


def report(workloads: list[Workload], results: Results) -> str:
    latencies = ["first byte p50, ms", "first byte p99, ms", "event p50, ms", "event p99, ms"]
    sections = [
        table(
            "All figures",
            ["workload", "peer", "connections", "unit", "CPU, µs", *latencies, "per second", "memory, MB", "errors"],
            figure_rows(workloads, results),
            LEGEND,
        ),
        table("Start-up", ["peer", "until its first reply, ms", "CPU, µs", "memory, MB"], start_rows(results)),
        table(
            "Targets",
            ["workload", "figure", "Portkey", "unstall", *RATIOS, "Portkey / unstall", "goal", "result"],
            target_rows(results),
        ),
        table(
            "Against Chat",
            ["workload", "Chat CPU, µs", "CPU, µs", "ratio", "goal", "result"],
            api_rows(results),
        ),
        table(
            "Ten times the size", ["workload", "figure", "1x", "10x", "ratio", "goal", "result"], growth_rows(results)
        ),
        table(
            "Delay of other streams' events",
            ["workload", "peer", "p50, ms", "p99, ms", "longest, ms"],
            hold_up_rows(results),
        ),
        table("From stall to retry", ["workload", "p50, ms", "p99, ms", "goal", "result"], retry_rows(results)),
        errors(results),
    ]
    return "\n".join(filter(None, sections))


def errors(results: Results) -> str:
    return table("Errors", ["workload", "peer", "first error"], error_rows(results)) or "Every reply was right.\n"


def figure_rows(workloads: list[Workload], results: Results) -> Rows:
    for workload in workloads:
        by_peer = results.get(workload.name, {}) if workload.kind != "start-up" else {}
        for peer, samples in by_peer.items():
            direct = by_peer.get("direct", []) if peer != "direct" else []
            yield [
                *(workload.name, peer, f"{samples[0].connections:,}", workload.unit, cell(samples, "cpu_us")),
                *(added(samples, direct, figure) for figure in LATENCIES),
                *(cell(samples, "per_second"), cell(samples, "memory_mb")),
                f"{sum(len(s.faults) for s in samples):,} of {sum(s.requests for s in samples):,}",
            ]


def start_rows(results: Results) -> Rows:
    for peer, samples in results.get("start-up", {}).items():
        yield [peer, *(cell(samples, figure) for figure in ("start_ms", "cpu_us", "memory_mb"))]


def target_rows(results: Results) -> Rows:
    for name, figure, factor in FACTORS:
        portkey, ours, *relays = (results.get(name, {}).get(p, []) for p in ("portkey", "unstall", *RATIOS.values()))
        if portkey and ours:
            lead = ratio(portkey, ours, figure)
            over = [number(ratio(ours, relay, figure)) for relay in relays]
            figures = [cell(portkey, figure), cell(ours, figure), *over, number(lead)]
            yield [name, figure, *figures, f"at least {factor}", verdict(lead >= factor, portkey + ours)]


def api_rows(results: Results) -> Rows:
    for name in (workload.name.removeprefix("chat-") for workload in TARGETS if workload.api == "chat"):
        for api, most in MOST_OVER_CHAT.items():
            chat, other = (results.get(f"{each}-{name}", {}).get("unstall") for each in ("chat", api))
            if chat and other:
                yield [f"{api}-{name}", *comparison(chat, other, "cpu_us", most)]


def growth_rows(results: Results) -> Rows:
    for name in (name.removesuffix("-1x") for name in results if name.endswith("-1x")):
        small, large = (results.get(f"{name}-{size}", {}).get("unstall") for size in ("1x", "10x"))
        if small and large:
            for figure, floor in (("request_cpu_ms", 0), ("last_byte_p50_ms", 0), ("growth_mb", LEAST_GROWTH_MB)):
                yield [name, figure, *comparison(small, large, figure, MOST_GROWTH, floor)]


def hold_up_rows(results: Results) -> Rows:
    for name in (name for name in results if "-hold-up-" in name):
        for peer, samples in results[name].items():
            yield [name, peer, *(cell(samples, f"event_{p}_ms") for p in ("p50", "p99", "max"))]


def retry_rows(results: Results) -> Rows:
    for name in (name for name in results if "-retry-" in name):
        samples = results[name]["unstall"]
        goal = [f"under {MOST_RETRY_MS}", verdict(middle(samples, "retry_p50_ms") < MOST_RETRY_MS, samples)]
        yield [name, cell(samples, "retry_p50_ms"), cell(samples, "retry_p99_ms"), *goal]


def error_rows(results: Results) -> Rows:
    for name, by_peer in results.items():
        for peer, samples in by_peer.items():
            if faults := [fault for sample in samples for fault in sample.faults]:
                yield [name, peer, faults[0].replace("|", "\\|")]


def comparison(base: list[Sample], other: list[Sample], figure: str, most: float, floor: float = 0) -> list[str]:
    times = ratio(other, base, figure, floor)
    goal = [f"at most {most}", verdict(times <= most, base + other)]
    return [cell(base, figure), cell(other, figure), number(times), *goal]


def verdict(met: bool, samples: list[Sample]) -> str:
    if any(sample.faults for sample in samples):
        return "void: wrong replies"
    return "met" if met else "missed"


def values(samples: list[Sample], figure: str) -> list[float]:
    return [sample.figures[figure] for sample in samples if figure in sample.figures]


def middle(samples: list[Sample], figure: str) -> float:
    return median(values(samples, figure) or [float("nan")])


def ratio(over: list[Sample], under: list[Sample], figure: str, floor: float = 0) -> float:
    return middle(over, figure) / max(middle(under, figure), floor)


def added(samples: list[Sample], direct: list[Sample], figure: str) -> str:
    ours, base = values(samples, figure), values(direct, figure)
    if len(ours) != len(base):
        return spread(ours) + "*" * bool(ours)
    return spread([through - without for through, without in zip(ours, base, strict=True)])


def cell(samples: list[Sample], figure: str) -> str:
    return spread(values(samples, figure))


def spread(repeats: list[float]) -> str:
    if len(repeats) < 2:
        return "".join(map(number, repeats))
    return f"{number(median(repeats))} ({number(min(repeats))} to {number(max(repeats))})"


def number(value: float) -> str:
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}".replace("nan", "")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join(filter(None, (f"## {title}", note, "".join(lines)))) if len(lines) > 2 else ""
