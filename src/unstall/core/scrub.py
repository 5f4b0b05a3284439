"""What must not reach the client in a retry: a thought that lacks its opening tag, and the word for silence."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from unstall.core.markup import ANY_CLOSER, ANY_OPENER
from unstall.core.nudge import SILENCE
from unstall.core.reader import Reader
from unstall.wire.json import Json

# In backticks or quotes, or after an opening tag, the answer is speaking of the tag.
_CLOSER = re.compile(rf"""(?<![`"'])(?:{ANY_CLOSER})|(?:{ANY_CLOSER})(?![`"'])""")
_OPENER = re.compile(ANY_OPENER)
_WORD = re.compile(SILENCE.replace("_", r"\\?_"), re.IGNORECASE)  # Markdown escapes an underscore.
_TEXT_KEYS = frozenset({"content", "text", "delta", "reasoning", "reasoning_content", "reasoning_text", "summary"})


def has_stray_thought(text: str) -> bool:
    closer = _CLOSER.search(text)
    return closer is not None and not _OPENER.search(text, 0, closer.start())


def may_be_thought(first: Reader, retry: Reader, thinks_less: bool) -> bool:
    """Whether the text that a retry has begun could still end in a closing tag, so that it cannot be streamed.

    A server that is told not to think stops looking for the tag, but its model may think all the same.
    """
    unparsed = thinks_less and bool(first.reasoning()) and not retry.thought
    return unparsed or retry.text.lstrip().startswith(b"<") or has_stray_thought(str(retry.text))


def after_thought(text: str) -> str:
    *thoughts, answer = _CLOSER.split(text)
    return answer.lstrip() if thoughts else text


def means_silence(retry: Reader) -> bool:
    """Whether a retry answers with the word, however it is dressed. Beside a real call, the word is only noise."""
    if calls := retry.calls():
        return any(_WORD.search(call.arguments) for call in calls)
    text = str(retry.text)
    return bool(_WORD.search(text)) or re.findall(r"[^\W_]+", text[:99].upper()) == SILENCE.split("_")


def without_word(text: str) -> str:
    return _WORD.sub("nothing", text)


def rewrite(events: list[Json], change: Callable[[str], str]) -> bool:
    """Apply `change` to every text of a whole reply, in place, and say whether any changed.

    A text that came in deltas is changed as a whole, which the first delta then holds.
    """
    texts: dict[object, list[tuple[Json, str]]] = {}
    for number, data in enumerate(events):
        if "_call" not in str(data.get("type")):  # A call's arguments come as deltas too.
            for path, holder, key in _texts(data, ()):
                whose = (
                    (data.get("type"), data.get("item_id"), data.get("index"))
                    if "delta" in path
                    else (number, id(holder))
                )
                texts.setdefault((whose, path), []).append((holder, key))
    changed = False
    for pieces in texts.values():
        text = "".join(holder[key] for holder, key in pieces)
        if (new := change(text)) != text:
            changed = True
            for holder, key in pieces:
                holder[key], new = new, ""
    return changed


def _texts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Json, str]]:
    if isinstance(value, list):
        for each in value:
            yield from _texts(each, path)
    elif isinstance(value, dict):
        for key, each in value.items():
            if key == "input":  # A call's arguments, as an object.
                continue
            if not isinstance(each, str):
                yield from _texts(each, (*path, key))
            elif each and key in _TEXT_KEYS:
                yield (*path, key), value, key
