"""The retry budget, which bounds the cost of stalls over many turns. It follows gRPC's retry throttling."""

import hashlib
import secrets
from collections import OrderedDict
from dataclasses import dataclass

MAX_BUDGETS = 10_000
_SECONDS_PER_RETRY = 30  # Time pays off one failed retry in so long, so that a model that has mended gets its chance.
_RETRIES_PER_RECOVERY = 4  # So a model that recovers one stall in three is never held back for long.


@dataclass(slots=True)
class Budget:
    """Of one key, upstream and model. Its debt is the failed retries that are not paid off yet."""

    debt: float = 0
    counted_at: float = 0
    paused_until: float = 0  # From the upstream's `Retry-After`.
    paused_by: int = 0  # That reply's status.

    def allows(self, limit: int, now: float) -> bool:
        self._add(0, now)
        return not limit or self.debt + 1 <= limit

    def note_failure(self, now: float) -> None:
        self._add(1, now)

    def note_recovery(self, failures: int, now: float) -> None:
        """`failures` are those that this turn had on its way, which turn out to have been worth it."""
        self._add(-failures - _RETRIES_PER_RECOVERY, now)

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
