"""The retry budget, which bounds the cost of stalls over many turns. It follows gRPC's retry throttling."""

import hashlib
import secrets
from collections import OrderedDict
from dataclasses import dataclass
from math import inf

MAX_BUDGETS = 10_000
_SECONDS_PER_RETRY = 30  # Time pays off one failed retry in so long, so that a model that has mended gets its chance.
_RETRIES_PER_RECOVERY = 10  # With two retries a turn, a model that recovers one stall in six breaks even.


@dataclass(slots=True)
class Budget:
    """Of one key, upstream and model. Its debt is the retries of failed recoveries that are not paid off yet.

    It decides only whether a recovery begins. One that needs its whole ladder is as good as any other.
    """

    debt: float = 0
    counted_at: float = 0
    recovered_at: float = -inf
    paused_until: float = 0  # From the upstream's `Retry-After`.
    paused_by: int = 0  # That reply's status.

    def allows(self, limit: int, now: float) -> bool:
        self._add(0, now)
        return not limit or self.debt + 1 <= limit

    def prepay(self, limit: int, now: float) -> int:
        """Past half the limit, a recovery pays for a retry as it begins. Else a crowd could pass on the last one."""
        paid = int(0 < limit / 2 < self.debt)
        self._add(paid, now)
        return paid

    def note_failure(self, retries: int, limit: int, began: float, now: float) -> None:
        # In a burst the recoveries end first, when there is no debt yet for them to pay off.
        if self.recovered_at <= began:
            self._add(retries, now)
            self.debt = min(self.debt, limit)

    def note_recovery(self, now: float) -> None:
        self.recovered_at = now
        self._add(-_RETRIES_PER_RECOVERY, now)

    def pause(self, until: float, status: int) -> None:
        if until >= self.paused_until:
            self.paused_until, self.paused_by = until, status

    def _add(self, debt: float, now: float) -> None:
        self.debt = max(max(self.debt - (now - self.counted_at) / _SECONDS_PER_RETRY, 0) + debt, 0)
        self.counted_at = now


class Budgets:
    """Keeps only a salted hash of each key. The budget that was used longest ago is forgotten first."""

    def __init__(self) -> None:
        self._salt = secrets.token_bytes(16)
        self._budgets: OrderedDict[bytes, Budget] = OrderedDict()

    def get(self, *owner: object) -> Budget:
        name = hashlib.blake2b(ascii(owner).encode(), key=self._salt, digest_size=16).digest()
        budget = self._budgets[name] = self._budgets.pop(name, Budget())
        if len(self._budgets) > MAX_BUDGETS:
            self._budgets.popitem(last=False)
        return budget
