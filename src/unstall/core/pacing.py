"""Whether and when a turn may send a retry, by the retry budget and the upstream's `Retry-After`."""

from collections.abc import Callable

from unstall.core.budget import Budget
from unstall.core.headers import ReplyHead

MAX_WAIT_SECONDS = 10  # For a `Retry-After`. A longer one ends the recovery.
MAX_WAITS = 2


class Pacing:
    def __init__(self, budget: Budget, limit: int, clock: Callable[[], float]) -> None:
        self.budget, self._limit, self._clock = budget, limit, clock
        self._waits = 0
        self._sent = self._prepaid = 0  # Retries, as the budget counts them: also those that were refused.
        self._began = 0.0

    def delay(self) -> float:
        """The seconds that are left of the upstream's `Retry-After`."""
        return max(self.budget.paused_until - self._clock(), 0)

    def objection(self, delay: float, deadline: float) -> str | None:
        """Why no retry may be sent in `delay` seconds."""
        now = self._clock()
        too_long = self.budget.paused_until > now + min(delay, MAX_WAIT_SECONDS) + 0.001
        if too_long or (delay and now + delay >= deadline):
            return "retry_after"
        return None if self._sent or self.budget.allows(self._limit, now) else "retry_budget"

    def note_retry(self) -> None:
        if not self._sent:
            self._began = self._clock()
            self._prepaid = self.budget.prepay(self._limit, self._began)
        self._sent += 1

    def note_failure(self) -> None:
        """The recovery has ended without a winner."""
        self.budget.note_failure(self._sent - self._prepaid, self._limit, self._began, self._clock())

    def will_wait(self, refusal: ReplyHead, deadline: float) -> bool:
        """Note a retry's `Retry-After`, and say whether this turn waits it out to ask again."""
        if (wait := refusal.retry_after()) is None:
            return False
        self.budget.pause(self._clock() + wait, refusal.status)
        self._waits += 1
        return self._waits <= MAX_WAITS and not self.objection(wait, deadline)
