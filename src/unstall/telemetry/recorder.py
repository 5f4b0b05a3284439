"""Turns each outcome into a log line, metrics and the status page's figures. None holds a prompt or a reply."""

import re
import traceback

from structlog.typing import FilteringBoundLogger

from unstall.core.outcome import Outcome
from unstall.telemetry.metrics import Metrics
from unstall.telemetry.status.history import History

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")
_WENT_WRONG = ("exhausted", "failed", "error")


class Telemetry:
    def __init__(self, log: FilteringBoundLogger) -> None:
        self.log = log
        self.metrics = Metrics()
        self.history = History(self.metrics)

    def record(self, outcome: Outcome, headers: dict[bytes, bytes]) -> None:
        self.history.before_counting(outcome)
        self.metrics.record(outcome)
        fields: dict[str, object] = {
            "outcome": outcome.result,
            "api": outcome.api,
            "model": outcome.model,
            "mode": outcome.mode,
            "streamed": outcome.streamed,
            "status": outcome.status,
            "attempts": outcome.attempts,
            "seconds": round(outcome.seconds, 3),
        }
        if outcome.reason:
            fields["reason"] = outcome.reason
        if outcome.cause:
            fields.update(
                cause=outcome.cause,
                steps=outcome.steps,
                step_downs=outcome.step_downs,
                billed_input_tokens=outcome.billed.input,
                billed_output_tokens=outcome.billed.output,
                unmetered=outcome.billed.unmetered,
                recovery_seconds=round(outcome.recovery_seconds or 0, 3),
            )
        if outcome.repaired:
            fields["repaired"] = True
        if request_id := headers.get(b"x-request-id"):
            fields["request_id"] = request_id[:128].decode("latin-1")
        if (parent := headers.get(b"traceparent")) and (trace := _TRACEPARENT.match(parent)):
            fields["trace_id"] = trace[1].decode()
        (self.log.warning if outcome.result in _WENT_WRONG else self.log.info)("turn", **fields)

    def crash(self, error: Exception) -> None:
        """Log a bug in unstall by its type and place, without its message, which could quote a request."""
        frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        self.log.error("crash", error=type(error).__name__, frames=frames)
