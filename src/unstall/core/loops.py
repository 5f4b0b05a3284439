"""Whether reasoning has come to repeat itself exactly. In a table, a count or a list, something changes each time."""

CHECK_EVERY = 1000  # Characters of reasoning.
TAIL_BYTES = 48_000  # Enough for the longest round that we look for, three times over.
_LOOP_CHARS = 4000
_LOOP_CHARS_WITHOUT_WORDS = 6500  # A grid of zeros can be long, and meant.
_ROUNDS = 3
_PROBE_CHARS = 64
_CANDIDATES = 32


def ends_in_loop(text: str) -> bool:
    """Each earlier place where the last few characters stand gives a possible length of one round."""
    size = len(text)
    if size < _LOOP_CHARS:
        return False
    probe, end = text[-_PROBE_CHARS:], size - 1
    for _ in range(_CANDIDATES):
        if (found := text.rfind(probe, size - size // _ROUNDS - _PROBE_CHARS, end)) < 0:
            break
        period, end = size - _PROBE_CHARS - found, found + _PROBE_CHARS - 1
        has_words = any(map(str.isalpha, text[-period:]))
        span = max(_ROUNDS * period, _LOOP_CHARS if has_words else _LOOP_CHARS_WITHOUT_WORDS)
        if span <= size and text[size - span : size - period] == text[size - span + period :]:
            return True
    return False
