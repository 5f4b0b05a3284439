"""Turns each outcome into a log line, metrics and the status page's figures, and a stalled turn's into a capture."""

import asyncio
import traceback
from functools import cached_property
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from unstall.core.outcome import Outcome
from unstall.telemetry import line
from unstall.telemetry.metrics import Metrics
from unstall.telemetry.status.history import History
from unstall.telemetry.tape import Shelf, Tape
lazy from unstall.telemetry.captures import Captures

type Capture = tuple[Tape, Path]  # A stalled turn's tape, and the folder for it.

_WENT_WRONG = ("exhausted", "failed", "error")


class Telemetry:
    def __init__(self, log: FilteringBoundLogger) -> None:
        self.log = log
        self.metrics = Metrics()
        self.history = History(self.metrics)
        self.shelf = Shelf()

    def report(self, outcome: Outcome, headers: dict[bytes, bytes], capture: Capture | None) -> None:
        """Record a turn in the loop's next round. Under load, records cost less in a row than between replies."""
        asyncio.get_running_loop().call_soon(self.record, outcome, headers, capture)

    def record(self, outcome: Outcome, headers: dict[bytes, bytes], capture: Capture | None = None) -> None:
        """`headers` are the client's."""
        self.history.before_counting(outcome)
        self.metrics.record(outcome)
        fields = line.fields(outcome, headers)
        if capture and (path := self._captures.save(*capture, fields)):
            fields["capture"] = str(path)
        (self.log.warning if outcome.result in _WENT_WRONG else self.log.info)("turn", **fields)

    def crash(self, error: Exception) -> None:
        """Log a bug in unstall by its type and place, without its message, which could quote a request."""
        frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        self.log.error("crash", error=type(error).__name__, frames=frames)

    @cached_property
    def _captures(self) -> Captures:
        return Captures(lambda: self.log, self.crash)  # A reload brings a new log.
