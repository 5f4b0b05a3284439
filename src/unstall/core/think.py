"""What content can start with that is no answer: think blocks, and leftover closing tags and control tokens."""

import re

from unstall.core.markup import CONTROL_TOKENS, THINK_TAGS

# What closes each opening tag. A leftover opens nothing.
_CLOSERS = {
    **{token: "" for tokens in CONTROL_TOKENS.values() for token in tokens},
    **{tags.closer: "" for tags in THINK_TAGS},
    **{tags.opener: tags.closer for tags in THINK_TAGS},
}
_MARKS = tuple(_CLOSERS)
_PARTIAL_MARKS = frozenset(mark[:length] for mark in _MARKS for length in range(1, len(mark)))
_FIRST_CHARS = frozenset(mark[0] for mark in _MARKS)
_BLANKS = re.compile(r"\s*")
_BLANK_CHARS = 256


class InlineThought:
    """Sorts content into thought and visible text, the same way wherever the pieces are cut."""

    __slots__ = ("_blank", "_pending", "_speaking", "blocks", "closer", "inside", "leftover")

    def __init__(self) -> None:
        self.blocks = 0
        self.closer = ""  # The latest block's closing tag.
        self.inside = False
        self.leftover = False
        self._speaking = False
        self._pending = ""  # What may be the start of a tag.
        self._blank = ""  # The indentation before the first visible character.

    def feed(self, piece: str) -> tuple[str, str]:
        """Return (thought, visible). Nothing is visible before the first non-blank character outside the markup."""
        if self._speaking:
            return "", piece
        text, self._pending, at = self._pending + piece, "", 0
        thoughts: list[str] = []
        while True:
            if self.inside:
                if (end := text.find(self.closer, at)) < 0:
                    starts = range(max(at, len(text) - len(self.closer)), len(text))
                    end = next((start for start in starts if self.closer.startswith(text[start:])), len(text))
                    self._pending = text[end:]
                    return "".join([*thoughts, text[at:end]]), ""
                thoughts.append(text[at:end])
                self.inside, at = False, end + len(self.closer)
            start = _after_blanks(text, at)
            if not text.startswith(_MARKS, start):
                return "".join(thoughts), self._visible(text[at:start], text[start:])
            mark = next(mark for mark in _MARKS if text.startswith(mark, start))
            self._blank, at = "", start + len(mark)
            if _CLOSERS[mark]:
                self.closer, self.inside, self.blocks = _CLOSERS[mark], True, self.blocks + 1
            else:
                self.leftover = True

    def flush(self) -> str:
        """The content has ended: what looked like the start of a tag was visible text after all."""
        if self.inside or not self._pending:
            return ""
        text, self._pending, self._speaking = self._blank + self._pending, "", True
        return text

    def _visible(self, blank: str, text: str) -> str:
        blank = "" if self.leftover else self._blank + blank
        if not text or text in _PARTIAL_MARKS:
            self._blank, self._pending = blank[-_BLANK_CHARS:], text
            return ""
        self._speaking = True
        return blank + text


def _after_blanks(text: str, at: int) -> int:
    match = _BLANKS.match(text, at)
    return match.end() if match else at


def may_be_markup(content: str) -> bool:
    """Whether it takes an `InlineThought` to tell that the content has visible text."""
    first = content.lstrip()[:1]
    return not first or first in _FIRST_CHARS


def without_thought(content: str) -> str:
    inline = InlineThought()
    return inline.feed(content)[1] + inline.flush()
