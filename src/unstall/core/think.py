"""Inline thinking: a `<think>`, `<thinking>` or `<thought>` block at the start of the content."""

_OPENERS = ("<think>", "<thinking>", "<thought>")


class InlineThought:
    """Sorts content into thought and visible text, the same way wherever the pieces are cut."""

    __slots__ = ("_blank", "_pending", "_speaking", "closer", "inside")

    def __init__(self) -> None:
        self.closer = ""  # The closing tag, once a block has opened.
        self.inside = False
        self._speaking = False
        self._pending = ""  # What may be the start of a tag.
        self._blank = ""  # The indentation before the first visible character.

    def feed(self, piece: str) -> tuple[str, str]:
        """Return (thought, visible). Nothing is visible before the first non-blank character outside the block."""
        if self._speaking:
            return "", piece
        text, self._pending, thought = self._pending + piece, "", ""
        if not self.closer:
            start = text.lstrip()
            if opener := next((tag for tag in _OPENERS if start.startswith(tag)), None):
                self.closer, self.inside, self._blank, text = "</" + opener[1:], True, "", start[len(opener) :]
            elif start and any(tag.startswith(start) for tag in _OPENERS):
                self._blank, self._pending = (self._blank + text[: -len(start)])[-256:], start
                return "", ""
        if self.inside:
            thought, closed, text = text.partition(self.closer)
            if not closed:
                cut = thought.rfind("<", -len(self.closer))
                if cut >= 0 and self.closer.startswith(thought[cut:]):
                    thought, self._pending = thought[:cut], thought[cut:]
                return thought, ""
            self.inside = False
        text = self._blank + text
        if not text.strip():
            self._blank = text[-256:]
            return thought, ""
        self._speaking = True
        return thought, text

    def flush(self) -> str:
        """The content has ended: what looked like the start of an opening tag was visible text after all."""
        if self.closer or not self._pending:
            return ""
        text, self._pending, self._speaking = self._blank + self._pending, "", True
        return text


def without_thought(content: str) -> str:
    inline = InlineThought()
    return inline.feed(content)[1] + inline.flush()
