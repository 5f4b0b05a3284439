"""The reasoning that goes back to the model: defused, without repetition, and within a limit."""

import re
from dataclasses import dataclass
from functools import cached_property

from unstall.core.markup import ANY_CLOSER, ANY_OPENER

# Text that a chat template or a tokenizer would take for structure.
_SPECIAL = re.compile(
    rf"{ANY_OPENER}|{ANY_CLOSER}"
    r"|</?(?:[\w-]+:)?(?:think|thinking|thought|tool_calls?|tool_response|s|bos|eos|start_of_turn|end_of_turn)>"
    r"|<[|\uff5c][^\s<>]{1,60}>|<[^\s<>|]{1,60}\|>"
    r"|\[/?(?:INST|THINK|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|gMASK)\]",
    re.IGNORECASE,
)
_WHOLE_SENTENCES = re.compile(r"(?s).*(?:[.!?](?=\s)|(?<!\d)[.!?]\Z|[\n\u3002\uff01\uff1f])")
_FRAGMENT_CHARS = 300
_MID_SENTENCE = frozenset(",;([+=")
_GAP = "\n[...]\n"
_LOOP_CHARS = 256  # A repetition shorter than this may be meant, like a rule or a row of zeros.
_LONGEST_PERIOD = 4000
_PROBE = 32


@dataclass(frozen=True)
class Carry:
    """Reasoning, accumulated over the attempts of a turn."""

    limit: int
    thoughts: tuple[str, ...] = ()

    def adding(self, reasoning: str, *, halve: bool = False, always: bool = False) -> Carry:
        """`always` keeps what would be taken for junk or a repeat: a draft can be just `77`, or `no`."""
        # Trimmed loosely first, so that the work on endless reasoning is bounded.
        text = _without_loops(defused(trimmed(reasoning, 4 * self.limit))).strip()
        if halve:
            text = text[(len(text) + 1) // 2 :]
        if always and text:
            return Carry(self.limit, (*self.thoughts, text))
        junk = len(set(text)) < 2 or not any(map(str.isalnum, text))
        if junk or any(text in earlier for earlier in self.thoughts):
            return self
        return Carry(self.limit, (*(earlier for earlier in self.thoughts if earlier not in text), text))

    @cached_property
    def text(self) -> str:
        seen: set[str] = set()
        paragraphs = []
        for paragraph in "\n\n".join(self.thoughts).split("\n\n"):
            if len(paragraph) < 80 or paragraph not in seen:
                paragraphs.append(paragraph)
                seen.add(paragraph)
        return trimmed("\n\n".join(paragraphs), self.limit)


def defused(text: str) -> str:
    # A space, not nothing: what stood on either side must not join into a new tag.
    return _SPECIAL.sub(" ", text)


def breaks_off(text: str) -> bool:
    last = text.rstrip()[-1:]
    return last.isalnum() or last in _MID_SENTENCE


def without_last_fragment(text: str) -> str:
    """A cap can cut a number in half, and a model that sees a broken sentence speaks of "where I left off"."""
    whole = _WHOLE_SENTENCES.match(text, max(len(text) - _FRAGMENT_CHARS, 0))
    return text[: whole.end()] if whole and text[: whole.end()].strip() else text


def trimmed(text: str, limit: int) -> str:
    """The start, which sets out the problem, and mostly the end, which is where the work stands."""
    if len(text) <= limit:
        return text
    head = limit // 5
    if head < len(_GAP):
        return text[len(text) - limit :]
    return text[:head] + _GAP + text[head + len(_GAP) - limit :]


def _without_loops(text: str) -> str:
    """Of anything that is repeated back to back, keep one round; of a few characters, none."""
    kept, start, at = [], 0, 0
    while at + _PROBE < len(text):
        period = text.find(text[at : at + _PROBE], at + 1, at + _LONGEST_PERIOD) - at
        unit = text[at : at + period]
        if period > 0 and text.startswith(unit * 3, at):
            begin, end = at, at + 3 * period
            while begin > start and text[begin - 1] == text[begin - 1 + period]:
                begin -= 1
            block = unit * (1 + _LOOP_CHARS // period)
            while text.startswith(block, end):
                end += len(block)
            while end < len(text) and text[end] == text[end - period]:
                end += 1
            if end - begin >= _LOOP_CHARS:
                kept.append(text[start : begin + (period if period > 8 else 0)])
                start = at = end
        at += _LOOP_CHARS // 2
    return " ".join([*kept, text[start:]])
