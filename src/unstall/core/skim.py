"""Recognises a reasoning delta without decoding it, since that is what most events are.

An event that is the last reasoning delta over again, but for its text and its numbers, means the same. So the texts of
such events are only gathered, and the reader later gets them as one event.
"""

from collections.abc import Callable

from unstall.core import loops
from unstall.core.reader import THOUGHT, Reader

_MARK = b"\0"  # Stands for the text in an event. JSON never has this byte.
_TEXT = b'"%b"' % _MARK
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_PADDING = b" "  # Anthropic pads its events to hide their length.
_QUOTE, _BACKSLASH = b'"\\'


class Skimmer:
    __slots__ = ("_after", "_before", "_clock", "_find", "_reader", "gathered", "pattern", "took_at")

    def __init__(self, reader: Reader, clock: Callable[[], float]) -> None:
        self._reader, self._find, self._clock = reader, reader.THOUGHT_TEXT.search, clock
        self.pattern = b""  # Of the last event, if that was a plain reasoning delta.
        self.gathered = bytearray()  # Still escaped for JSON.
        self.took_at = 0.0
        self._before = self._after = b""  # What the latest delta has around its text.

    def takes(self, raw: bytes) -> bool:
        """Whether `raw` is exactly one more reasoning delta. If so, it needs no other reading."""
        if len(self.gathered) >= loops.CHECK_EVERY:
            return False
        before, after = self._before, self._after
        text = raw[len(before) : -len(after)]
        # Usually only the text has changed, and needed no escape. That is much cheaper to see.
        if not (text and raw.startswith(before) and raw.endswith(after)) or _QUOTE in text or _BACKSLASH in text:
            if not (found := self._find(raw)) or _pattern(event := raw.replace(found[1], _TEXT)) != self.pattern:
                return False
            self._before, _, self._after = event.partition(_MARK)
            text = found[2]
        self.gathered += text
        self.took_at = self._clock()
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
        if plain and _MARK not in raw and (found := self._find(raw)):
            self.pattern = _pattern(event := raw.replace(found[1], _TEXT))
            self._before, _, self._after = event.partition(_MARK)
        return kind

    def catch_up(self) -> None:
        """Give the reader what was gathered."""
        if self.gathered:
            text = self.gathered.take_bytes()
            self._reader.event(self._before + text + self._after.replace(_MARK, text))


def _pattern(event: bytes) -> bytes:
    return event.translate(_ZEROS, _PADDING)
