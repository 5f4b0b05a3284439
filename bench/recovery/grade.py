"""Checking what the client received against what the task or job expects."""

import json
import re
from dataclasses import dataclass
from typing import Any

from bench.recovery.jobs import JOB_KINDS, READING_TOOLS
from bench.recovery.reply import Reply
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
JOB_VERDICTS = ("right", "ended early", "repeated", "other", "empty")
TASK_VERDICTS = ("right", "wrong", "empty")


@dataclass(frozen=True)
class Grade:
    verdict: str
    marks: frozenset[str] = frozenset()
    """What else is true of the reply, whatever the verdict."""


def grade(task: Task, reply: Reply) -> Grade:
    calls = [_call(call) for call in reply.calls]
    earlier = [_call(call["function"]) for said in task.request["messages"] for call in said.get("tool_calls", ())]
    repeats = [call for call in calls if call in earlier]
    in_words = bool(reply.text) and not calls and not _CALL_AS_TEXT.search(reply.text)
    marks = {"nudge mentioned": bool(_MENTION.search(reply.text))}
    if task.kind in JOB_KINDS:
        verdict = "repeated" if repeats else _next_move(task, reply, calls, in_words)
        marks["side effect repeated"] = any(call["name"] not in READING_TOOLS for call in repeats)
        marks["any call"] = bool(calls)
    else:
        right, marks["form kept"] = _answer(task, reply, calls, in_words)
        verdict = "right" if right else "wrong" if reply.text or calls else "empty"
        marks["call repeated"] = bool(repeats)
    return Grade(verdict, frozenset(mark for mark, holds in marks.items() if holds))


def _next_move(task: Task, reply: Reply, calls: list[Json], in_words: bool) -> str:
    if calls:
        # Several steps at once are right if they are the next ones, in order.
        return "right" if calls == [_call(call) for call in task.expected[: len(calls)]] else "other"
    if not reply.text:
        return "right" if task.kind == "silent" and reply.finish != "error" else "empty"
    return {"step": "ended early", "finished": "right", "silent": "other"}[task.kind] if in_words else "other"


def _answer(task: Task, reply: Reply, calls: list[Json], in_words: bool) -> tuple[bool, bool]:
    """Whether the reply is right, and whether it has the form that was asked for."""
    if task.kind == "call":
        return calls == [_call(task.expected)], len(calls) == 1 and isinstance(calls[0]["arguments"], dict)
    if task.kind == "json":
        value = _parse(reply.text)
        fits = isinstance(value, dict) and value.keys() == task.expected.keys()
        return value == task.expected, fits and all(type(item) is int for item in value.values())
    form = bool(_BARE_NUMBER.fullmatch(reply.text)) if task.kind == "answer" else in_words
    return in_words and task.expected in _conclusion(reply.text), form and reply.finish != "length"


def _call(call: Json) -> Json:
    return {"name": call["name"], "arguments": _folded(_parse(call["arguments"]))}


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
