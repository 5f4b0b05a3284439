"""The interface between the core and the driver: a `Turn`, and the `Attempt`s that it takes.

For each attempt, the driver sends `body`, calls `open` with what the reply's headers say, and `feed` with each piece of
its body. Then it calls `finish_reading` and `close`, or else `fail` or `overflow`. It writes to the client whatever
these return, and goes on to `next`, until there is none.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from unstall.apis.responses.read import call_of
from unstall.core.api import Api
from unstall.core.outcome import Outcome
from unstall.core.policy import Policy
from unstall.core.reading import Call
from unstall.core.request import Head, Request
from unstall.wire import sse
from unstall.wire.json import Json


class Reply(NamedTuple):
    """What an attempt's headers say."""

    status: int
    streamed: bool
    readable: bool = True  # It is JSON or events, and not compressed.
    litellm: bool = False
    server: str = ""


@dataclass
class Turn:
    api: Api
    body: bytes
    head: Head
    policy: Policy
    outcome: Outcome
    previous: Json | None = None  # The stored response that this turn continues, once the driver has fetched it.

    @cached_property
    def request(self) -> Request:
        """Parsed on first use, which a healthy turn never comes to."""
        return self.api.request(self.body)

    def last_round(self) -> list[Call] | None:
        """The model's latest calls; None when they are in a stored response that we do not have."""
        if self.request.last_round is None and self.previous is not None:
            return [call for item in self.previous["output"] if (call := call_of(item))]
        return self.request.last_round


class Attempt(ABC):
    is_retry = False

    def __init__(self, turn: Turn, body: bytes) -> None:
        self.turn = turn
        self.body = body
        self.next: Attempt | None = None
        self.reading = turn.api.reading()
        self.reply = Reply(0, streamed=False)
        self.committed = False  # The client is getting this attempt, whatever comes of it.
        self.over = False  # The rest of the reply is of no use.
        self.broken = False  # The client must see a broken connection after the last bytes.
        self.error: Json | None = None  # Sent with status 400 instead of the last bytes, if that is still possible.
        self.backlog: list[bytes] = []  # Events that are due to the client, through `next_batch`.
        self._blank = True  # Nothing but white space has come.
        self._splitter = sse.Splitter()
        self._held: list[bytes] = []
        self._held_size = 0

    @property
    def size(self) -> int:
        """About how many bytes of the reply are kept in memory."""
        return self._held_size + self.reading.size + len(self._splitter.rest)

    @property
    def event_size(self) -> int:
        """The bytes of the event that is not yet complete."""
        return len(self._splitter.rest)

    @abstractmethod
    def open(self, reply: Reply) -> None: ...

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes: ...

    @abstractmethod
    def finish_reading(self) -> bool:
        """The reply has ended. Read the last of it, and say whether `close` needs `turn.previous` to judge it."""

    @abstractmethod
    def close(self) -> bytes:
        """The reply has ended properly."""

    @abstractmethod
    def fail(self, reason: str) -> bytes:
        """The reply did not come, broke off or took too long."""

    @abstractmethod
    def overflow(self) -> bytes:
        """No more can be held."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """What to send to a client that has had nothing for a while. Empty when the silence is not of our making."""

    def next_batch(self) -> bytes:
        """The client's bytes for the next part of the backlog."""
        return b""

    def _events_in(self, chunk: bytes) -> bytes:
        """Hold a piece of what is taken for a JSON body; or return all so far, if it turns out to be events.

        Some upstreams label their events as JSON, or not at all. That shows at the first byte that is not blank.
        """
        self._hold(chunk)
        if self._blank and chunk and not chunk.isspace():
            self._blank = False
            if self.reply.status == 200 and chunk.lstrip()[0] in sse.FIRST_BYTES:
                self.open(self.reply._replace(streamed=True))
                return b"".join(self._take())
        return b""

    def _hold(self, raw: bytes) -> None:
        self._held.append(raw)
        self._held_size += len(raw) + 48  # With the object's own overhead, for a flood of tiny events.

    def _take(self) -> list[bytes]:
        held, self._held, self._held_size = self._held, [], 0
        return held

    def _read_the_rest(self) -> None:
        if not self.reply.streamed:
            if self.reply.status == 200:
                self.reading.body(b"".join(self._held))
        elif rest := self._splitter.flush():  # A last event that lacks its blank line.
            self.reading.event(rest)
            self._hold(rest)
