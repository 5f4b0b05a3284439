"""What it takes to make one reply of two attempts, whichever the API."""

from abc import ABC, abstractmethod
from typing import Any

from unstall.wire.json import Json, error

# No word here may suggest a time-out, an overload or a 5xx: pi and opencode would retry.
EXHAUSTED_ERROR = error(
    "The model thought but gave no answer, and unstall could not get one by asking again.", "stall_not_recovered"
)


class Splice(ABC):
    """Continues from what the client has seen of attempt 1, with a retry or with attempt 1's own ending."""

    def __init__(self, held: list[bytes], teed: bool) -> None:
        self.held = held  # Attempt 1's events that the client has not seen; its body when it is not streamed.
        self.teed = teed
        self.nudged = False  # The winner was nudged, so what it signed is bound to words that the client never had.
        self.echoes = False  # The winner's thinking is an echo of our prefill.

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    def begin(self, winner: Any) -> bytes:
        """A retry has committed, with the reading `winner`: finish what attempt 1 left open."""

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
    def fail(self, problem: Json, report: Json) -> bytes:
        """An ending that clients show as an error and do not retry."""


def is_anthropic(block: Json) -> bool:
    """Whether a block of reasoning is, or is about to be, signed by Anthropic."""
    if dialect := block.get("format"):
        return str(dialect).startswith("anthropic")
    # OpenRouter's default format is Anthropic's.
    return bool(block.get("signature")) or block.get("type") == "reasoning.encrypted"
