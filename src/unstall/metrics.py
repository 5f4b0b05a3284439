"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from unstall.core.outcome import Outcome

MAX_MODELS = 100
OTHER_MODEL = "(other)"


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._models: set[str] = set()
        turn, stall = ("api", "model"), ("api", "model", "cause")

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"unstall_{name}", meaning, labels, registry=registry)

        self._turns = counter("turns", "Watched turns.", *turn, "outcome", "reason")
        self._stalls = counter("stalls", "Turns whose first attempt stalled.", *stall, "outcome")
        self._attempts = counter("attempts", "Generations asked of the upstream.", *turn)
        self._steps = counter("steps", "Retries, by step and whether they recovered the turn.", *stall, "step", "won")
        self._tokens = counter("extra_tokens", "Tokens billed for retries.", *stall, "direction")
        self._unmetered = counter("unmetered_attempts", "Attempts of stalled turns that reported no usage.", *stall)
        self._seconds = Histogram(
            "unstall_recovery_seconds",
            "From a stall until a retry committed.",
            stall,
            buckets=(0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 300),
            registry=registry,
        )

    def label(self, outcome: Outcome) -> str:
        """Clients choose the name, so only the first few that the upstream accepts get a label of their own."""
        model = outcome.model.encode(errors="replace").decode()
        if model and outcome.status == 200 and len(self._models) < MAX_MODELS:
            self._models.add(model)
        return model if model in self._models else OTHER_MODEL

    def record(self, outcome: Outcome) -> None:
        turn = (outcome.api, self.label(outcome))
        self._turns.labels(*turn, outcome.result, outcome.reason or "").inc()
        self._attempts.labels(*turn).inc(outcome.attempts)
        if not outcome.cause:
            return
        stall, recovered = (*turn, outcome.cause), outcome.result == "recovered"
        self._stalls.labels(*stall, outcome.result).inc()
        for number, step in enumerate(outcome.steps, 1):
            self._steps.labels(*stall, step, str(recovered and number == len(outcome.steps)).lower()).inc()
        self._tokens.labels(*stall, "input").inc(outcome.extra_input)
        self._tokens.labels(*stall, "output").inc(outcome.extra_output)
        self._unmetered.labels(*stall).inc(outcome.unmetered)
        if recovered:
            self._seconds.labels(*stall).observe(outcome.recovery_seconds or 0)
