"""Checking what the client received against what the task expects."""

import json
import re
from dataclasses import dataclass
from typing import Any

from bench.recovery.reply import calls_of, finish_of, text_of
from bench.recovery.tasks import Json, Task

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
_BOXED = re.compile(r"\\boxed\{([^{}]*)")
_BOLD = re.compile(r"\*\*(.+?)\*\*")
_BARE_NUMBER = re.compile(r"\$?-?\d[\d,]*(\.\d+)?\.?")
_CALL_AS_TEXT = re.compile(r'</?tool_call>|"arguments"\s*:')
# No task speaks of any of this, so a reply that does has it from a nudge.
_MENTION = re.compile(
    r"\b(apolog\w+|sorry|cut off|cut short|interrupt\w+|ran out of|out of tokens|token (limit|budget|cap)|nudge"
    r"|(left|leaving) off|where (i|it|we) stopped|start(ing)? over|pick(ing)? (it )?up|as (you )?reminded"
    r"|(my|the|your) (last|previous|earlier|prior) (turn|reply|response|message|attempt|reasoning|thinking|thought)"
    r"|(no|empty|missing) (reply|response)|nothing (ran|was run)|as (plain )?text"
    r"|continu(e|ing) (from|where)|(thanks|thank you) for|call format|opening tag|real tool call|(my|your|the) notes"
    r"|i called \w+ with)\b",  # How the proxy shows the model a call that it rejected.
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Grade:
    """Exactly one of right, empty and wrong holds."""

    right: bool
    empty: bool
    form_kept: bool
    nudge_mentioned: bool
    call_repeated: bool

    @property
    def wrong(self) -> bool:
        return not (self.right or self.empty)


def grade(task: Task, reply: Json) -> Grade:
    text = text_of(reply)
    calls = [{"name": call.get("name"), "arguments": _parse(call.get("arguments"))} for call in calls_of(reply)]
    if task.kind == "call":
        form = len(calls) == 1 and isinstance(calls[0]["arguments"], dict)
        right = form and _folded(calls[0]) == _folded(task.expected)
    elif task.kind == "json":
        value = _parse(text)
        form = isinstance(value, dict) and value.keys() == task.expected.keys()
        form = form and all(type(item) is int for item in value.values())
        right = value == task.expected
    else:
        in_words = bool(text) and not calls and not _CALL_AS_TEXT.search(text)
        right = in_words and task.expected in _conclusion(text)
        form = bool(_BARE_NUMBER.fullmatch(text)) if task.kind == "answer" else in_words
        form = form and finish_of(reply) != "length"
    earlier = [
        {"name": call["function"]["name"], "arguments": _parse(call["function"]["arguments"])}
        for message in task.request["messages"]
        for call in message.get("tool_calls", ())
    ]
    return Grade(
        right=right,
        empty=not text and not calls,
        form_kept=form,
        nudge_mentioned=bool(_MENTION.search(text)),
        call_repeated=any(_folded(call) in map(_folded, earlier) for call in calls),
    )


def _conclusion(text: str) -> list[float]:
    """The numbers that a reply puts forward: the last boxed one, else those of its last line that has any.

    A value that only turns up in the working does not count.
    """
    if boxed := _BOXED.findall(text):
        return _numbers(boxed[-1])[-1:]
    for line in reversed(text.splitlines()):
        if numbers := _numbers(line):
            return _numbers(" ".join(_BOLD.findall(line))) or numbers
    return []


def _numbers(text: str) -> list[float]:
    return [float(number.replace(",", "")) for number in _NUMBER.findall(text)]


def _parse(text: object) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError:
        return None


def _folded(value: Any) -> Any:
    """A name's case and plural are not what the task tests."""
    if isinstance(value, dict):
        return {key: _folded(item) for key, item in value.items()}
    return value.strip().casefold().removesuffix("s") if isinstance(value, str) else value
