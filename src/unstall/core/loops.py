"""Whether reasoning has come to repeat itself exactly. In a table, a count or a list, something changes each time."""

CHECK_EVERY = 1000  # Characters of reasoning.
TAIL_BYTES = 48_000  # Enough for the longest round that we look for, three times over.
_LOOP_CHARS = 4000
_LOOP_CHARS_WITHOUT_WORDS = 6500  # A grid of zeros can be long, and meant.
_ROUNDS = 3
_GLANCE_CHARS = 64
_PROBE_CHARS = 2000  # At most two thirds of the shortest loop, which is how much of it stands one round earlier too.


def ends_in_loop(text: str) -> bool:
    """The nearest earlier place where the end of the text stands gives the length of one round."""
    size = len(text)
    if size < _LOOP_CHARS or text.rfind(text[-_GLANCE_CHARS:], size - size // _ROUNDS - _GLANCE_CHARS, -1) < 0:
        return False
    backwards = text[::-1]  # Only a forward search is sure to take linear time.
    period = backwards.find(backwards[:_PROBE_CHARS], 1)
    if period < 0:
        return False
    has_words = any(map(str.isalpha, backwards[:period]))
    span = max(_ROUNDS * period, _LOOP_CHARS if has_words else _LOOP_CHARS_WITHOUT_WORDS)
    return backwards[: span - period] == backwards[period:span]
