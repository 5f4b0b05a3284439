"""What the status page shows and the metrics do not know: when things happened."""

import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from unstall.core.outcome import Outcome
from unstall.telemetry.metrics import Metrics
from unstall.telemetry.status.figures import in_all

LATEST_STALLS = 20
MINUTES = 24 * 60


class Tally(NamedTuple):
    answered: int = 0
    stalls: int = 0
    recovered: int = 0


class History:
    def __init__(self, metrics: Metrics, clock: Callable[[], float] = time.time) -> None:
        self.metrics, self.clock = metrics, clock
        self.began = clock()
        self.stalls: deque[tuple[float, Outcome]] = deque(maxlen=LATEST_STALLS)
        self._marks: deque[tuple[int, Tally]] = deque(maxlen=MINUTES)  # The totals as each minute with a turn began.
        self._minute = -1.0

    def before_counting(self, outcome: Outcome) -> None:
        """Call this before the metrics count the turn, so that a new minute starts from the totals without it."""
        now = self.clock()
        if now // 60 != self._minute:
            self._minute = now // 60
            self._marks.append((int(self._minute), self._totals()))
        if outcome.cause:
            self.stalls.appendleft((now, outcome))

    def periods(self, count: int, minutes: int) -> list[Tally]:
        """The last `count` periods of so many `minutes`, the oldest first."""
        sums = [Tally()] * count
        first = int(self.clock() // 60) // minutes - count + 1
        for (minute, before), (_, after) in pairwise([*self._marks, (0, self._totals())]):
            if 0 <= (index := minute // minutes - first) < count:
                sums[index] = Tally(*(n + new - old for n, new, old in zip(sums[index], after, before, strict=True)))
        return sums

    def _totals(self) -> Tally:
        figures = in_all(self.metrics)
        return Tally(figures.answered, figures.stalls, figures.recovered)
