"""The one record of a turn. The log line, the metrics, our headers and the `unstall` object are all made from it."""

from copy import replace
from random import Random
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from unstall.core.policy import Cause, Step
from unstall.core.sent import Bill, Sent
from unstall.wire.json import Json

Result = Literal[
    "healthy",  # Attempt 1 had text or a tool call.
    "left_alone",  # It had neither, or we could not tell, but it is no stall; see the reason.
    "observed",  # A stall, with recovery turned off.
    "recovered",
    "exhausted",  # A stall whose every retry stalled too, or failed a guard.
    "failed",  # A stall whose recovery was cut short; see the reason.
    "error",  # Attempt 1 failed, or the request was refused.
    "cancelled",  # The client left.
]


# Reasons for which a turn is left alone although it may have stalled, since we could not read it to a known ending.
_UNSEEN = (
    "status",
    "unreadable",
    "unreadable_request",
    "no_finish",
    "unknown_finish",
    "holding_limit",
    "internal_error",
)

_random_bits = Random().getrandbits  # An id is no secret, so it can do without a system call.


def new_turn_id() -> str:
    return _random_bits(64).to_bytes(8).hex()


class Outcome(Struct, frozen=True):
    api: str
    model: str = ""
    mode: str = ""
    id: str = ""
    upstream: str = "default"  # Its name.
    streamed: bool = False
    status: int = 0  # Attempt 1's, or 0 when there is none.
    result: Result | Literal["undecided"] = "undecided"
    reason: str | None = None
    message: str | None = None  # Of an error of ours.
    cause: Cause | None = None  # Attempt 1's, when it stalled.
    after_tools: tuple[str, ...] = ()  # The tools whose results came just before the stall.
    sent: tuple[Sent, ...] = ()  # Attempt 1 and each retry, but only if the turn stalled: a commit ends our reading.
    step_downs: int = 0
    repaired: bool = False
    seconds: float = 0.0
    recovery_seconds: float | None = None  # From the stall until a retry committed or recovery ended.

    def closed(self, upstream: str, seconds: float) -> Outcome:
        """The outcome once the exchange is over. Only the client's leaving ends a turn that is still undecided."""
        result = "cancelled" if self.result == "undecided" else self.result
        return replace(self, result=result, upstream=upstream, seconds=seconds)

    @property
    def is_stall(self) -> bool:
        """A silence that was meant took retries, but is no stall."""
        return self.cause is not None and self.result != "left_alone"

    @property
    def is_judged(self) -> bool:
        """Whether we know if it stalled. Only such turns count towards a stall rate."""
        result = self.result
        return result == "healthy" or self.cause is not None or (result == "left_alone" and self.reason not in _UNSEEN)

    @property
    def refused_with(self) -> int | None:
        """The HTTP status that is the reason: attempt 1's, or a retry's."""
        kind, _, status = (self.reason or "").partition("_")
        return int(status or self.status) if kind == "status" else None

    @property
    def bills(self) -> list[Bill]:
        """One for each attempt."""
        return [sent.bill for sent in self.sent if sent.bill]

    @property
    def billed(self) -> Bill:
        return _total(self.bills)

    @property
    def extra(self) -> Bill:
        """The retries' share."""
        return _total(self.bills[1:])

    @property
    def steps(self) -> list[Step]:
        return [sent.step for sent in self.sent if sent.step and sent.bill]

    @property
    def attempts(self) -> int:
        return (len(self.bills) or 1) if self.sent else 1

    @property
    def cut_short(self) -> bool:
        """Whether the cap cut the reply that recovered the turn."""
        return self.result == "recovered" and bool(self.sent) and self.sent[-1].ending == "cap"

    def report(self) -> Json:
        """The `unstall` object."""
        billed = self.billed
        usage = {"input_tokens": billed.input, "output_tokens": billed.output}
        report = {
            "turn": self.id,
            "outcome": self.result,
            "cause": self.cause,
            "steps": self.steps,
            "attempts": self.attempts,
            "billed_usage": {**usage, "total_tokens": sum(usage.values())}
            if any(usage.values()) or not billed.unmetered
            else None,
        }
        optional = {"reason": self.reason, "unmetered": billed.unmetered, "cut_short": self.cut_short}
        return report | {key: value for key, value in optional.items() if value}


def _total(bills: list[Bill]) -> Bill:
    return Bill(*map(sum, zip(*map(astuple, bills), strict=True)))
