"""What the status page says of a model, or of all of them, summed from the metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from unstall.telemetry.metrics import Counts, Metrics


class Figures:
    def __init__(self, parts: Iterable[Counts]) -> None:
        turns, stalls, causes, tokens = (Counter[str]() for _ in range(4))
        self.judged = self.retries = self.unmetered = 0
        for counts in parts:
            for (name, *labels), count in counts.items():
                if name == "turns":
                    turns[labels[0]] += count
                elif name == "judged_turns":
                    self.judged += count
                elif name == "stalls":
                    causes[labels[0]] += count
                    stalls[labels[1]] += count
                elif name == "extra_tokens":
                    tokens[labels[1]] += count
                elif name == "steps":
                    self.retries += count
                elif name == "unmetered_retries":
                    self.unmetered += count
        self.turns, self.stalls, self.causes = turns.total(), stalls.total(), causes
        self.recovered, self.observed = stalls["recovered"], stalls["observed"]
        self.tried = self.recovered + stalls["exhausted"] + stalls["failed"]
        self.extra_input, self.extra_output = tokens["input"], tokens["output"]


def in_all(metrics: Metrics) -> Figures:
    return Figures(metrics.counts.values())


def by_model(metrics: Metrics) -> dict[tuple[str, str], Figures]:
    """By the upstream and the model."""
    parts = defaultdict(list)
    for (upstream, _, model), counts in metrics.counts.items():
        parts[upstream, model].append(counts)
    return {model: Figures(each) for model, each in parts.items()}


def of_upstream(metrics: Metrics, name: str) -> Figures:
    return Figures(counts for (upstream, *_), counts in metrics.counts.items() if upstream == name)
