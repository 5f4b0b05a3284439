"""One reply from the upstream, as far as it has come."""

from collections import deque
from collections.abc import Callable

from unstall.core import loops
from unstall.core.headers import ReplyHead
from unstall.core.reader import Reader
from unstall.core.skim import Skimmer
from unstall.wire import sse
from unstall.wire.json import UNREADABLE, Json, dumps, loads

_EVENT_OVERHEAD = 48  # Python's own bytes for each object, which add up in a flood of tiny events.


class Attempt:
    """Every byte that was fed is in `held`, then `unread`, then the unfinished event, until it is taken.

    So whatever goes wrong in reading, `take_all` can still give the client exactly what the upstream sent.
    """

    def __init__(self, reader: Reader, clock: Callable[[], float] = lambda: 0.0) -> None:
        """Only attempt 1 needs a `clock`, for the pieces that take `Turn.shortcut`."""
        self.reader, self.skimmer = reader, Skimmer(reader, clock)
        self.head = ReplyHead(0, [])  # Until the headers come.
        self.streamed = False
        self.upstream_done = False  # Nothing more will come from the upstream.
        self.broken = False  # The stream broke off, or went silent.
        self.reading_done = False  # We read no more. That can come first: after the last event, nothing matters.
        self.held: deque[bytes] = deque()  # Events that were read, or the pieces of a body that is not streamed.
        self.unread: deque[bytes] = deque()
        self._held_bytes, self._next_loop_check = 0, loops.CHECK_EVERY
        self._splitter = sse.Splitter()
        self.blank = True  # Nothing but white space has come.

    @property
    def size(self) -> int:
        """About how many bytes of the reply are kept in memory."""
        return self._held_bytes + self.reader.size + self.unfinished_bytes

    @property
    def unfinished_bytes(self) -> int:
        return len(self._splitter.rest)

    def open(self, head: ReplyHead) -> None:
        self.head, self.streamed = head, head.streamed

    def feed(self, piece: bytes) -> bytes:
        """Return what this adds to a stream: nothing if the reply is a JSON body."""
        if not self.streamed:
            self._hold(piece)
            if not self.blank or piece.isspace():
                return b""
            self.blank = False
            # Some upstreams label their events as JSON, or not at all. That shows at the first byte that is not blank.
            if self.head.status != 200 or piece.lstrip()[0] not in sse.FIRST_BYTES:
                return b""
            self.streamed, piece = True, self.take()
        self.unread += self._splitter.feed(piece)
        return piece

    def read_next(self) -> int:
        """Read the oldest unread event, and return its kind."""
        self._hold(raw := self.unread.popleft())
        return self.skimmer.read(raw)

    def finish(self) -> None:
        """Read what is left: a body that is not streamed, or a last event that lacks its blank line."""
        self.reading_done = True
        if not self.streamed:
            (self.reader.body if self.head.status == 200 else self.reader.error_body)(b"".join(self.held))
        elif self._splitter.rest and (self.reader.ending or _is_whole(bytes(self._splitter.rest))):
            self.unread.append(self._splitter.flush())
            self.read_next()
        self.skimmer.catch_up()

    @property
    def loop_check_is_due(self) -> bool:
        reader = self.reader
        return reader.size + len(self.skimmer.gathered) >= self._next_loop_check and not (
            reader.output or reader.ending
        )

    def has_begun_to_loop(self) -> bool:
        if not self.loop_check_is_due:
            return False
        self.skimmer.catch_up()
        self._next_loop_check = self.reader.size + loops.CHECK_EVERY
        return self.reader.loops()

    def end_at_cap(self) -> None:
        """Take no more from the upstream, and end the stream as a spent cap would."""
        self._splitter = sse.Splitter()
        self.feed(self.reader.cap_ending())
        self.upstream_done = True
        while self.unread:
            self.read_next()

    def break_off(self) -> None:
        """The stream has broken, or gone silent. An event that it left unfinished is not read."""
        self.broken = self.reading_done = True
        self.skimmer.catch_up()

    def rewrite(self, change: Callable[[list[Json]], bool]) -> None:
        """Let `change` edit a reply that is held whole. If it says that it did, read the reply again."""
        payloads = map(sse.payload, self.held) if self.streamed else [loads(b"".join(self.held))]
        objects = [data for data in payloads if data is not None]
        if change(objects):
            self.take()
            self.reader = type(self.reader)()
            for data in objects:
                self._hold(raw := sse.encode(data) if self.streamed else dumps(data))
                (self.reader.event if self.streamed else self.reader.body)(raw)

    def take(self, count: int | None = None) -> bytes:
        """The oldest `count` of the held events, or all of them."""
        if count is None or count == len(self.held):
            data, self._held_bytes = b"".join(self.held), 0
            self.held.clear()
        else:
            data = b"".join([self.held.popleft() for _ in range(count)])
            self._held_bytes -= len(data) + count * _EVENT_OVERHEAD
        return data

    def take_all(self) -> bytes:
        data = b"".join((self.take(), *self.unread, self._splitter.flush()))
        self.unread.clear()
        return data

    def _hold(self, raw: bytes) -> None:
        self.held.append(raw)
        self._held_bytes += len(raw) + _EVENT_OVERHEAD


def _is_whole(event: bytes) -> bool:
    """A gateway can end its reply properly though its own upstream broke off in the middle of an event."""
    try:
        sse.payload(event)
    except UNREADABLE:
        return False
    return True
