"""What it takes to make one reply of two attempts, whichever the API."""

from abc import ABC, abstractmethod
from typing import Any

from unstall.core.attempt import Attempt
from unstall.core.outcome import Outcome
from unstall.core.reader import Reader
from unstall.core.usage import shown_usage
from unstall.wire import sse
from unstall.wire.json import Json, dumps, loads

ENDING_EVENTS = 100  # An ending is among the last few. A buffered attempt can have too many to decode again.
_EVENTS_AT_ONCE = 500  # Splicing more in one go would hold up the other turns.


class Splice[R: Reader](ABC):
    """Continues from what the client has seen of attempt 1: with the winning retry, or with attempt 1's own ending."""

    def __init__(self, first: R, held: list[bytes], teed: bool) -> None:
        self.first = first
        self.held = held  # Attempt 1's events that the client has not seen; its body when it is not streamed.
        self.teed = teed  # The client has had attempt 1's reasoning as it came.
        self.nudged = False  # The winner was nudged, so what it signed is bound to words that the client never had.
        self.repeats_thought = False  # The winner's thinking repeats the thought that our request ended in.
        self.hides_usage = False  # It is we who asked for the winner's usage, and the client does not expect it.

    @property
    def shows_first_thought(self) -> bool:
        return self.teed

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    def open(self, winner: R) -> bytes:
        """A retry has committed: finish what attempt 1 left open."""

    @abstractmethod
    def event(self, data: Json) -> bytes:
        """One event of the winner. Its ending is kept for `finish`."""

    @abstractmethod
    def finish(self, usage: Json | None, report: Json) -> bytes:
        """The winner's ending."""

    @abstractmethod
    def body(self, data: Json) -> Json:
        """The winner's whole reply, when it is not streamed."""

    @abstractmethod
    def give_up(self, report: Json) -> bytes:
        """Attempt 1's own ending."""

    @abstractmethod
    def fail(self, error: Json, report: Json) -> bytes:
        """An ending that clients show as an error and do not retry."""

    def begin(self, winner: Any, *, nudged: bool, repeats_thought: bool, hides_usage: bool) -> bytes:
        self.nudged, self.repeats_thought, self.hides_usage = nudged, repeats_thought, hides_usage
        return self.open(winner)

    def take_events(self, winner: Attempt) -> bytes:
        """Splice the oldest of the winner's held events."""
        out = []
        for _ in range(min(len(winner.held), _EVENTS_AT_ONCE) if winner.streamed else 0):
            if (data := sse.payload(raw := winner.take(1))) is not None:
                out.append(self.event(data))
            elif not winner.reading_done and raw.lstrip().startswith(b":"):  # The upstream's own keep-alive.
                out.append(sse.KEEP_ALIVE)
        return b"".join(out)

    def take_ending(self, winner: Attempt, outcome: Outcome) -> bytes:
        usage = shown_usage(self.first, winner.reader, self.shows_first_thought, outcome.billed.cost)
        if winner.streamed:
            return self.finish(usage, outcome.report())
        body = self.body(loads(winner.take()))
        return dumps(body | ({"usage": usage} if usage else {}) | {"unstall": outcome.report()})

    def own_body(self, report: Json) -> bytes:
        """Attempt 1's whole reply, when it is not streamed."""
        return dumps(loads(b"".join(self.held)) | {"unstall": report})
