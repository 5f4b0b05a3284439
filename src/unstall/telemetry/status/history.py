"""What the status page shows and the metrics do not know: when things happened, and the latest turn of each kind."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from unstall.core.outcome import Outcome
from unstall.telemetry.metrics import Metrics
from unstall.telemetry.status import words
from unstall.telemetry.status.figures import in_all
from unstall.telemetry.status.words import Words

LATEST_STALLS = 10  # Of each list.
LATEST_TURNS = 20  # Of each upstream, which show how it is doing now.
MINUTES = 24 * 60

Kind = Literal["failure", "unrecovered", "hint", "left_alone"]


class Tally(NamedTuple):
    judged: int = 0
    stalls: int = 0
    recovered: int = 0


class Finding(NamedTuple):
    """Turns of which the same can be said."""

    kind: Kind
    words: Words
    turns: Counter[str]  # By upstream.
    when: float  # These two are the latest one's.
    outcome: Outcome


class Health(NamedTuple):
    """Of an upstream's latest turns."""

    turns: int
    failed: int
    in_a_row: int  # Failures since the last turn that worked.
    failure: Outcome | None  # The latest.

    @property
    def is_down(self) -> bool:
        return self.in_a_row >= min(self.turns, 3) > 0

    @property
    def is_failing(self) -> bool:
        return self.is_down or 4 * self.failed >= self.turns > 0


class History:
    def __init__(self, metrics: Metrics, clock: Callable[[], float] = time.time) -> None:
        self.metrics, self.clock = metrics, clock
        self.began = clock()
        # Apart, so that no run of recoveries pushes out the stalls that someone will ask about.
        self.recovered: deque[tuple[float, Outcome]] = deque(maxlen=LATEST_STALLS)
        self.unrecovered: deque[tuple[float, Outcome]] = deque(maxlen=LATEST_STALLS)
        self.findings: dict[tuple[Kind, Words], Finding] = {}
        # The newest first, with None for a turn that worked.
        self._latest: dict[str, deque[Outcome | None]] = defaultdict(partial(deque, maxlen=LATEST_TURNS))
        self._marks: deque[tuple[int, Tally]] = deque(maxlen=MINUTES)  # The totals as each minute with a turn began.
        self._minute = -1.0

    def before_counting(self, outcome: Outcome) -> None:
        """Call this before the metrics count the turn, so that a new minute starts from the totals without it."""
        now = self.clock()
        if now // 60 != self._minute:
            self._minute = now // 60
            self._marks.append((int(self._minute), self._totals()))
        if outcome.result == "healthy":
            return self._latest[outcome.upstream].appendleft(None)
        if outcome.result != "cancelled" or not outcome.status:  # Clients give up on an upstream that hangs.
            self._latest[outcome.upstream].appendleft(None if outcome.is_judged else outcome)
        if outcome.is_stall:
            (self.recovered if outcome.result == "recovered" else self.unrecovered).appendleft((now, outcome))
        for kind, said in _findings(outcome):
            turns = self.findings[kind, said].turns if (kind, said) in self.findings else Counter()
            turns[outcome.upstream] += 1
            self.findings[kind, said] = Finding(kind, said, turns, now, outcome)

    def health(self, upstream: str) -> Health:
        latest = self._latest[upstream]
        failures = [*filter(None, latest)]
        return Health(len(latest), len(failures), len([*takewhile(bool, latest)]), next(iter(failures), None))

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
        return Tally(figures.judged, figures.stalls, figures.recovered)


def _findings(outcome: Outcome) -> Iterator[tuple[Kind, Words]]:
    if not outcome.is_judged:
        yield "failure", words.of_failure(outcome)
    elif outcome.result == "left_alone" and outcome.reason != "other_output":
        yield "left_alone", words.of_left_alone(outcome)
    elif outcome.is_stall and outcome.result != "recovered":
        yield "unrecovered", words.of_unrecovered(outcome)
    hints = (
        outcome.is_stall and outcome.cause,
        outcome.cut_short and "cut_short",
        outcome.extra.unmetered and "unmetered",
    )
    for hint in hints:
        if isinstance(hint, str) and hint in words.HINTS:
            yield "hint", words.HINTS[hint]
