"""The one record of a turn. The log line, the metrics, our headers and the `unstall` object are all made from it."""

from typing import Literal

from msgspec import Struct

from unstall.core.policy import Cause, Step
from unstall.core.reader import Reader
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


class Bill(Struct, frozen=True):
    """What an attempt of a stalled turn cost, or several together."""

    step: Step | None = None  # None for attempt 1.
    input: int = 0
    output: int = 0
    cost: float = 0
    unmetered: int = 0  # Attempts that reported no usage, such as a retry that was dropped early.

    @classmethod
    def of(cls, step: Step | None, reader: Reader) -> Bill:
        taken, made = reader.tokens()
        cost = dig(reader.usage, "cost")
        made += reader.unlisted_tokens()
        return cls(step, taken, made, cost if isinstance(cost, float) else 0, int(reader.usage is None))


class Outcome(Struct, frozen=True):
    api: str
    model: str = ""
    mode: str = ""
    streamed: bool = False
    status: int = 0  # Attempt 1's, or 0 when there is none.
    result: Result = "cancelled"
    reason: str | None = None
    cause: Cause | None = None  # Attempt 1's, when it stalled.
    bills: tuple[Bill, ...] = ()  # One for each attempt, but only if the turn stalled: a commit ends our reading.
    step_downs: int = 0
    repaired: bool = False
    seconds: float = 0.0
    recovery_seconds: float | None = None  # From the stall until a retry committed or recovery ended.
    upstream: str = ""  # Its name.

    @property
    def billed(self) -> Bill:
        return _total(self.bills)

    @property
    def extra(self) -> Bill:
        """The retries' share."""
        return _total(self.bills[1:])

    @property
    def steps(self) -> list[Step]:
        return [bill.step for bill in self.bills if bill.step]

    @property
    def attempts(self) -> int:
        return len(self.bills) or 1

    def report(self) -> Json:
        """The `unstall` object."""
        billed = self.billed
        usage = {"input_tokens": billed.input, "output_tokens": billed.output}
        report = {
            "outcome": self.result,
            "cause": self.cause,
            "steps": self.steps,
            "attempts": self.attempts,
            "billed_usage": {**usage, "total_tokens": sum(usage.values())}
            if billed.unmetered < self.attempts
            else None,
        }
        optional = {"reason": self.reason, "unmetered": billed.unmetered}
        return report | {key: value for key, value in optional.items() if value}


def _total(bills: tuple[Bill, ...]) -> Bill:
    return Bill(
        None, *(sum(getattr(bill, part) for bill in bills) for part in ("input", "output", "cost", "unmetered"))
    )
