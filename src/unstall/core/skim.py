"""Recognises a reasoning delta without decoding it, since that is what most events are.

An event that is the last reasoning delta over again, but for its text and its numbers, means the same. So the texts of
such events are only gathered, and the reader later gets them as one event.
"""

from collections.abc import Callable

from unstall.core import loops
from unstall.core.reader import THOUGHT, Reader

_TEXT = b"\0"  # Stands for the text in an event. JSON never has this byte.
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_PADDING = b" "  # Anthropic pads its events to hide their length.


class Skimmer:
    __slots__ = ("_clock", "_find", "_latest", "_reader", "gathered", "pattern", "took_at")

    def __init__(self, reader: Reader, clock: Callable[[], float]) -> None:
        self._reader, self._find, self._clock = reader, reader.THOUGHT_TEXT.search, clock
        self.pattern = b""  # Of the last event, if that was a plain reasoning delta.
        self.gathered = bytearray()  # Still escaped for JSON.
        self.took_at = 0.0
        self._latest = b""

    def takes(self, raw: bytes) -> bool:
        """Whether `raw` is exactly one more reasoning delta. If so, it needs no other reading."""
        if not (found := self._find(raw)) or len(self.gathered) >= loops.CHECK_EVERY:
            return False
        event = raw.replace(found[1], _TEXT)
        if event.translate(_ZEROS, _PADDING) != self.pattern:
            return False
        self.gathered += found[2]
        self._latest, self.took_at = event, self._clock()
        return True

    def read(self, raw: bytes) -> int:
        """As `Reader.event`."""
        if self.pattern and self.takes(raw):
            return THOUGHT
        self.catch_up()
        reader, self.pattern = self._reader, b""
        size, kind = reader.size, reader.event(raw)
        # Not a thought in tags, which any text can close, and not an event of which the reader keeps more than text.
        plain = kind == THOUGHT and not reader.inline.closer and reader.size - size < len(raw) and raw.endswith(b"\n")
        if plain and _TEXT not in raw and (found := self._find(raw)):
            self.pattern = raw.replace(found[1], _TEXT).translate(_ZEROS, _PADDING)
        return kind

    def catch_up(self) -> None:
        """Give the reader what was gathered."""
        if self.gathered:
            self._reader.event(self._latest.replace(_TEXT, b'"%b"' % self.gathered.take_bytes()))
