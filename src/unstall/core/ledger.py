"""Keeps a turn's outcome up to date while the turn runs."""

from collections.abc import Callable
from copy import replace

from unstall.core.attempt import Attempt
from unstall.core.client import ClientRequest
from unstall.core.outcome import Outcome, Result
from unstall.core.plan import Plan
from unstall.core.policy import Cause
from unstall.core.reader import Call
from unstall.core.sent import Sent

_TOOLS, _TOOL_CHARS = 8, 64  # The client chooses both, and they go into the log.


class Ledger:
    def __init__(self, client: ClientRequest, clock: Callable[[], float]) -> None:
        self._outcome = client.outcome()
        self._clock = clock
        self._recovering_since: float | None = None
        self._open: tuple[Plan, Attempt] | None = None  # The retry that is under way, and so not in the outcome yet.

    def outcome(self, first: Attempt) -> Outcome:
        """The turn as it stands."""
        outcome = self._outcome
        if self._open:
            outcome = replace(outcome, sent=(*outcome.sent, self._sent(*self._open, outcome.reason)))
        return replace(outcome, status=first.head.status, streamed=first.streamed)

    def settle(self, result: Result, reason: str | None = None, message: str | None = None) -> None:
        seconds = self._outcome.recovery_seconds
        if seconds is None and self._recovering_since is not None:
            seconds = self._clock() - self._recovering_since
        self._outcome = replace(self._outcome, result=result, reason=reason, message=message, recovery_seconds=seconds)

    def note_repair(self) -> None:
        self._outcome = replace(self._outcome, result="undecided", reason=None, repaired=True)

    def note_stall(self, cause: Cause, first: Attempt, cap: int | None, after: list[Call] | None) -> None:
        """`after` are the calls whose results the request ends in."""
        tools = tuple(dict.fromkeys(call.name[:_TOOL_CHARS] for call in after or ()))[-_TOOLS:]
        sent = Sent.of(first, None, self._outcome.model, cap)
        self._outcome = replace(self._outcome, cause=cause, after_tools=tools, sent=(sent,))

    def forget_stall(self) -> None:
        self._outcome = replace(self._outcome, cause=None, after_tools=(), sent=())

    def note_recovery(self) -> None:
        self._recovering_since = self._clock()

    def open_retry(self, plan: Plan, attempt: Attempt) -> None:
        self._open, self._outcome = (plan, attempt), replace(self._outcome, step_downs=plan.step_downs)

    def close_retry(self, reason: str | None, *, generated: bool = True) -> None:
        """Add the retry that has ended to the outcome, if one was under way."""
        if not self._open:
            return
        retry, self._open = self._open, None
        sent = self._sent(*retry, reason)
        self._outcome = replace(self._outcome, sent=(*self._outcome.sent, sent if generated else sent.refused()))

    def _sent(self, plan: Plan, attempt: Attempt, reason: str | None) -> Sent:
        model = plan.policy.fallback_model if plan.step == "fallback" else None
        return Sent.of(attempt, plan.step, model or self._outcome.model, plan.cap, reason)
