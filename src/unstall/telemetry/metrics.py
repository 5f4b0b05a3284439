"""The counts of all turns since the start, for Prometheus and for the status page.

Prometheus's `rate()` misses the first event of a series that starts at 1. So all of a model's series are exported, at
0, from its first turn on. That needs label values known in advance; reasons are not, so they have their own metric.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, product
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from unstall.apis import APIS
from unstall.config.urls import DEFAULT
from unstall.core.outcome import Outcome, Result
from unstall.core.policy import Cause, Step
from unstall.telemetry.stderr import STDERR

MAX_MODELS = 100
OTHER_MODEL = "(other)"

Counts = Counter[tuple[str, ...]]  # By a metric's name and the values of its labels, without those of `_SOURCE`.

_SOURCE = ("upstream", "api", "model")
_CAUSES = get_args(Cause)
_AFTER_STALL = tuple(result for result in get_args(Result) if result not in ("healthy", "left_alone"))
_COUNTERS: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "turns": ("Watched turns.", {"outcome": get_args(Result)}),
    "judged_turns": ("Turns of which it is known whether they stalled.", {}),
    "attempts": ("Attempts: one for each turn, and its retries.", {}),
    "stalls": ("Turns whose first attempt stalled.", {"cause": _CAUSES, "outcome": _AFTER_STALL}),
    "steps": (
        "Retries, by step and whether they recovered the turn.",
        {"cause": _CAUSES, "step": get_args(Step), "won": ("true", "false")},
    ),
    "extra_tokens": ("Tokens billed for retries.", {"cause": _CAUSES, "direction": ("input", "output")}),
    "unmetered_retries": ("Retries that reported no usage, so their tokens are not counted.", {"cause": _CAUSES}),
}
_BOUNDS = (0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 300)
_BUCKETS = (*(str(float(bound)) for bound in _BOUNDS), "+Inf")
# The reasons that the alert rules look for. They start at 0 too, so that their first event fires the alert.
_ALERTED = (
    *product(("left_alone", "failed"), ("holding_limit",)),
    *product(("failed",), ("retry_budget", "retry_after")),
    *product(("error", "failed", "left_alone"), ("internal_error",)),
    *product(
        ("error",), ("status_5xx", "upstream_cut", "upstream_invalid", "upstream_timeout", "upstream_unreachable")
    ),
)


def printable(model: str) -> str:
    """Without control characters, direction overrides and lone surrogates."""
    return "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in model)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.held = Gauge("unstall_held_bytes", "Bytes of requests and replies held now.", registry=self.registry)
        self.held_limit = Gauge("unstall_held_limit_bytes", "max_held_total_bytes.", registry=self.registry)
        self.upstreams: Callable[[], Iterable[str]] = lambda: [DEFAULT]  # The names, which a reload can change.
        self.counts: dict[tuple[str, str, str], Counts] = {}  # By the labels of `_SOURCE`.
        self._reasons: Counter[tuple[str, str, str]] = Counter()
        self._seconds: dict[tuple[str, ...], float] = {}
        self._labels: dict[tuple[str, str], str] = {}

    def record(self, outcome: Outcome) -> None:
        turn, result = (outcome.upstream, outcome.api, self._label(outcome)), outcome.result
        if (counts := self.counts.get(turn)) is None:
            counts = self.counts[turn] = Counter()
        counts["turns", result] += 1
        counts["judged_turns",] += outcome.is_judged
        counts["attempts",] += outcome.attempts
        if result != "healthy" and (reason := _reason(outcome)):
            self._reasons[outcome.upstream, result, reason] += 1
        if not (cause := outcome.cause):
            return
        if outcome.is_stall:
            counts["stalls", cause, result] += 1
        for number, step in enumerate(outcome.steps, 1):
            won = result == "recovered" and number == len(outcome.steps)
            counts["steps", cause, step, str(won).lower()] += 1
        counts["extra_tokens", cause, "input"] += outcome.extra.input
        counts["extra_tokens", cause, "output"] += outcome.extra.output
        counts["unmetered_retries", cause] += outcome.extra.unmetered
        if result == "recovered":
            seconds = outcome.recovery_seconds or 0
            counts["recovery_seconds", cause, _BUCKETS[bisect_left(_BOUNDS, seconds)]] += 1
            self._seconds[*turn, cause] = self._seconds.get((*turn, cause), 0) + seconds

    def _label(self, outcome: Outcome) -> str:
        """The model's label. Clients can send any name, so only the first few that the upstream accepts get one."""
        key = outcome.upstream, outcome.model
        if key not in self._labels:
            if not outcome.model or outcome.status != 200 or len(self._labels) >= MAX_MODELS:
                return OTHER_MODEL
            self._labels[key] = printable(outcome.model)
        return self._labels[key]

    def collect(self) -> Iterator[Metric]:
        # A scrape runs in a thread, so it works on copies.
        upstreams, seconds = list(self.upstreams()), dict(self._seconds)
        sources: dict[tuple[str, str, str], Counts]
        sources = {(upstream, api.name, OTHER_MODEL): Counter() for upstream in upstreams for api in APIS}
        turns = [(turn, dict(counts)) for turn, counts in (sources | self.counts).items()]
        reasons = {(upstream, *pair): 0 for upstream in upstreams for pair in _ALERTED} | dict(self._reasons)

        for name, (meaning, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"unstall_{name}", meaning, labels=[*_SOURCE, *labels])
            for (turn, counts), values in product(turns, product(*labels.values())):
                counter.add_metric([*turn, *values], counts.get((name, *values), 0))
            yield counter

        counter = CounterMetricFamily(
            "unstall_reasons", "Why turns were not healthy.", labels=["upstream", "outcome", "reason"]
        )
        for values, count in reasons.items():
            counter.add_metric(values, count)
        yield counter

        histogram = HistogramMetricFamily(
            "unstall_recovery_seconds", "From a stall until a retry committed.", labels=[*_SOURCE, "cause"]
        )
        for (turn, counts), cause in product(turns, _CAUSES):
            within = accumulate(counts.get(("recovery_seconds", cause, bucket), 0) for bucket in _BUCKETS)
            histogram.add_metric([*turn, cause], [*zip(_BUCKETS, within, strict=True)], seconds.get((*turn, cause), 0))
        yield histogram

        yield CounterMetricFamily("unstall_dropped_log_lines", "Lines that could not be logged.", STDERR.dropped)


def _reason(outcome: Outcome) -> str | None:
    """The reason as a label. An HTTP status is reduced to its class, so that the number of series stays small."""
    if not (status := outcome.refused_with):
        return outcome.reason
    return "status_429" if status == 429 else f"status_{status // 100}xx"
