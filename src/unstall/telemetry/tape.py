"""A turn's traffic with the upstream, kept in memory until it is known whether the turn is to be captured."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from unstall.core.commands import Command, Event, Failure, Signal
from unstall.core.headers import Headers, ReplyHead

MAX_TAPED_BYTES = 128 * 2**20


class Shelf:
    """The memory of all tapes. It is apart from the turns' own limit, so that a capture never costs a recovery."""

    def __init__(self) -> None:
        self.used, self._lock = 0, threading.Lock()  # The thread that writes a tape gives its room back.

    def take(self, size: int) -> bool:
        with self._lock:
            fits = self.used + size <= MAX_TAPED_BYTES
            self.used += size if fits else 0
            return fits

    def give_back(self, size: int) -> None:
        with self._lock:
            self.used -= size


@dataclass(slots=True)
class Track:
    """One request, and as much of its reply as was read."""

    method: str
    url: str
    headers: Headers
    body: bytes
    began: float = field(default_factory=time.time)
    head: ReplyHead | None = None
    reply: bytearray = field(default_factory=bytearray)
    whole: bool = False
    error: str | None = None
    head_at: float = 0
    last_at: float = 0


class Tape:
    def __init__(self, shelf: Shelf, content: bytes) -> None:
        """`content` is the client's request, decompressed."""
        self.tracks: list[Track] = []
        self.dropped = False  # It has no tracks, and takes none.
        self._shelf, self._content, self._size = shelf, content, 0

    def request(self, method: str, url: str, headers: Headers, body: bytes) -> None:
        # The turn holds the client's own request anyway, so that takes room only in `keep`.
        if self._has_room(len(body) if self.tracks else 0):
            self.tracks.append(Track(method, url, headers, body if self.tracks else self._content))

    def before(self, handle: Callable[[Event], list[Command]]) -> Callable[[Event], list[Command]]:
        """`handle`, with each event taped first."""

        def taping(event: Event) -> list[Command]:
            if self.tracks and event is not Signal.TIMER and event is not Signal.RESUME:
                self._note(self.tracks[-1], event)
            return handle(event)

        return taping

    def keep(self) -> bool:
        """Take room for outliving the turn, and say whether the tape is whole."""
        return self._has_room(len(self._content))

    def drop(self) -> None:
        self._shelf.give_back(self._size)
        self.tracks, self.dropped, self._content, self._size = [], True, b"", 0

    def _note(self, track: Track, event: Event) -> None:
        track.last_at = time.time()
        if isinstance(event, bytes):
            if self._has_room(len(event)):
                track.reply += event
        elif isinstance(event, ReplyHead):
            track.head, track.head_at = event, track.last_at
        elif isinstance(event, Failure):
            track.error = event.code
        else:
            track.whole = True

    def _has_room(self, size: int) -> bool:
        if not self.dropped and self._shelf.take(size):
            self._size += size
        else:
            self.drop()
        return not self.dropped
