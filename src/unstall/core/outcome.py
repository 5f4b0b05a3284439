"""The one record of a turn. The log line, the metrics, our headers and the `unstall` object are all made from it."""

from dataclasses import dataclass, field
from typing import Literal

from unstall.core.reading import Cause, Reading
from unstall.wire.json import Json, dig

Result = Literal[
    "healthy",  # Attempt 1 had text or a tool call.
    "left_alone",  # It had neither, or we could not tell, but it is no stall; see the reason.
    "observed",  # A stall, with recovery turned off.
    "recovered",
    "exhausted",  # A stall whose every retry stalled too, or failed a check.
    "failed",  # A stall whose recovery was cut short; see the reason.
    "error",  # Attempt 1 failed, or the request was refused.
    "cancelled",  # The client left.
]


@dataclass(slots=True)
class Outcome:
    api: str
    model: str = ""
    mode: str = ""
    streamed: bool = False
    status: int = 0  # Attempt 1's, or 0 when there is none.
    result: Result | None = None
    reason: str | None = None
    cause: Cause | None = None  # Attempt 1's, when it stalled.
    steps: list[str] = field(default_factory=list)  # One for each retry that the upstream took.
    step_downs: int = 0
    repaired: bool = False
    # Tokens are counted only in turns that stalled: after a commit we no longer read.
    billed_input: int = 0
    billed_output: int = 0
    billed_cost: float = 0
    extra_input: int = 0  # The retries' share of the billed tokens.
    extra_output: int = 0
    metered: int = 0  # Attempts whose usage the upstream reported.
    metered_retries: int = 0
    seconds: float = 0.0
    recovery_seconds: float | None = None  # From the stall until a retry committed or recovery ended.

    @property
    def attempts(self) -> int:
        return 1 + len(self.steps)

    @property
    def unmetered(self) -> int:
        """Attempts of a stalled turn with no usage: also a retry that was dropped before it could report any."""
        return self.attempts - self.metered if self.cause else 0

    @property
    def unmetered_retries(self) -> int:
        return len(self.steps) - self.metered_retries

    @property
    def retried(self) -> bool:
        return self.result in ("recovered", "exhausted", "failed") or self.reason == "meant_silence"

    def settle(self, result: Result, reason: str | None = None) -> None:
        self.result, self.reason = result, reason

    def bill(self, reading: Reading) -> None:
        """Count the latest attempt."""
        taken, made = reading.tokens()
        made += reading.unlisted_tokens()
        if isinstance(cost := dig(reading.usage, "cost"), float):
            self.billed_cost += cost
        self.metered += reading.usage is not None
        self.billed_input += taken
        self.billed_output += made
        if self.steps:
            self.metered_retries += reading.usage is not None
            self.extra_input += taken
            self.extra_output += made

    def report(self) -> Json:
        """The `unstall` object."""
        billed = {
            "input_tokens": self.billed_input,
            "output_tokens": self.billed_output,
            "total_tokens": self.billed_input + self.billed_output,
        }
        report = {
            "outcome": self.result,
            "cause": self.cause,
            "steps": self.steps,
            "attempts": self.attempts,
            "billed_usage": billed if self.metered else None,
        }
        return report | {key: value for key in ("reason", "unmetered") if (value := getattr(self, key))}
