"""Server-sent events: cutting a byte stream into events without losing a byte, and writing events."""

from typing import Final

from unstall.wire.json import Json, Malformed, dumps, loads

DONE: Final[Json] = {}  # What `payload` makes of `data: [DONE]`. Compare by identity.
FIRST_BYTES = b"deir:"  # Of `data`, `event`, `id`, `retry` and a comment.
KEEP_ALIVE = b": keep-alive\n\n"

_BLANK_LINES = (b"\n", b"\r\n", b"\r")
_LF, _CR = b"\n\r"


class Splitter:
    """The events returned so far, followed by `rest`, are exactly the bytes fed so far."""

    __slots__ = ("_last", "rest")

    def __init__(self) -> None:
        self.rest = bytearray()
        self._last = _LF

    def feed(self, chunk: bytes) -> list[bytes]:
        rest, last = self.rest, self._last
        whole = not rest and last == _LF and chunk.find(b"\n\n") == len(chunk) - 2 > 0
        if whole and chunk[0] != _LF and _CR not in chunk:  # Nearly every read is one event.
            return [chunk]
        events = []
        for line in chunk.splitlines(keepends=True):
            rest += line
            # A line feed after a carriage return is the second half of a line ending that was split over two reads.
            if line in _BLANK_LINES and (last == _LF or (last == _CR and line != b"\n")):
                events.append(rest.take_bytes())
            last = line[-1]
        self._last = last
        return events

    def flush(self) -> bytes:
        return self.rest.take_bytes()


def payload(event: bytes) -> Json | None:
    """The object that an event carries, `DONE`, or None for an event without data, such as a comment."""
    lines = []
    for line in event.removeprefix(b"\xef\xbb\xbf").splitlines():
        if line[:5] == b"data:":
            lines.append(line[5:])
    data = b"\n".join(lines).strip()
    if not data:
        return None
    if data == b"[DONE]":
        return DONE
    value = loads(data)
    if not isinstance(value, dict):
        raise Malformed("an event's data is not an object")
    return value


def encode(data: Json, name: str = "") -> bytes:
    if data is DONE:
        return b"data: [DONE]\n\n"
    # The name comes from the upstream's JSON, where a line break is legal.
    label = b"event: %b\n" % name.encode() if name and name.isprintable() else b""
    return b"%bdata: %b\n\n" % (label, dumps(data))
