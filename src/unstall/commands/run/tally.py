"""What came through the proxy, in the few lines that end a run."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

lazy from unstall.core.outcome import Outcome

_SETTLE_SECONDS = 1
_MOST_REASONS = 3


class Tally:
    """The proxy's thread counts, and the main thread reads."""

    def __init__(self) -> None:
        self.writes = False  # Whether the proxy has captures or a log, which it writes in the background.
        self._changed = threading.Condition()
        self._requests = self._in_flight = self._extra_tokens = self._unmetered = self._recovered = 0
        self._turns: Counter[str] = Counter()  # By upstream.
        self._unrecovered: Counter[str] = Counter()  # By reason, as are the errors.
        self._errors: Counter[str] = Counter()
        self._refusals: dict[str, None] = {}

    @contextmanager
    def request(self) -> Iterator[None]:
        self._requests += 1
        self._in_flight += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def count(self, outcome: Outcome) -> None:
        with self._changed:
            self._turns[outcome.upstream] += 1
            self._extra_tokens += outcome.extra.input + outcome.extra.output
            self._unmetered += outcome.extra.unmetered
            if outcome.result == "recovered":
                self._recovered += 1
            elif outcome.is_stall:
                self._unrecovered[outcome.reason or outcome.result] += 1
            elif outcome.result == "error":
                self._errors[
                    outcome.reason if outcome.status < 400 and outcome.reason else f"HTTP {outcome.status}"
                ] += 1

    def refuse(self, why: str) -> None:
        with self._changed:
            self._refusals[why] = None

    def settle(self) -> None:
        """A turn is counted just after its reply has left, and the command can end sooner than that."""
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight, _SETTLE_SECONDS)

    def lines(self, hint: str, notes: list[str]) -> list[str]:
        with self._changed:
            notes = [*dict.fromkeys(notes), *self._refusals]
            if not self._requests:
                return [f"no request came through. {' '.join(notes) or hint}"]
            if not self._turns:
                return [f"{_several(self._requests, 'request')} came through, but no turn was watched.", *notes]
            return [*self._figures(), *notes]

    def _figures(self) -> Iterator[str]:
        upstreams, stalls = ", ".join(filter(None, self._turns)), self._recovered + self._unrecovered.total()
        figures = [_several(self._turns.total(), "turn") + (f" to {upstreams}" if upstreams else "")]
        figures += [_several(stalls, "stall"), f"{self._recovered} recovered"] if stalls else ["no stall"]
        if stalls or self._extra_tokens or self._unmetered:
            unmetered = f" and {_several(self._unmetered, 'attempt')} of unknown cost" if self._unmetered else ""
            figures.append(_several(self._extra_tokens, "extra token") + unmetered)
        yield ", ".join(figures) + "."
        if self._errors:
            yield f"{_several(self._errors.total(), 'turn')} failed: {_reasons(self._errors)}."
        if self._unrecovered and set(self._unrecovered) != {"observed"}:
            advice = "Run again with --capture DIR, and give a file from there to `unstall doctor --replay`."
            yield f"not recovered: {_reasons(self._unrecovered)}. {advice}"


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _reasons(counts: Counter[str]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in counts.most_common(_MOST_REASONS))
