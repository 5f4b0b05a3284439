"""The guards: what a retry that was held must pass before the client may see it."""

import re
from typing import Any

from unstall.core import schema
from unstall.core.markup import OTHER_ROLE, WRITTEN_CALLS
from unstall.core.policy import matches
from unstall.core.reader import Call, Reader
from unstall.core.request import Request
from unstall.wire.json import UNREADABLE, dig, dumps, loads

_UNPARSED = object()
_SHELLS = ("bash", "*shell*", "exec_command")
_STDIN = "write_stdin"  # Codex polls a process by writing nothing to it.


def failed_guard(
    request: Request, last_round: list[Call] | None, retry: Reader, repeatable: tuple[str, ...]
) -> str | None:
    """The name of the first guard that a whole retry with output fails, which is a key of `nudge.CORRECTIONS`."""
    calls, text = retry.calls(), str(retry.text)
    called = {call.name for call in calls}
    if retry.ending == "cap" and (calls or request.schema is not None):
        return "cut_off"
    if retry.ending == "broken_call" and request.has_tools and not calls:
        return "bad_arguments"
    if any(not call.name or (call.is_json and not isinstance(_arguments(call), dict)) for call in calls):
        return "bad_arguments"
    done = None if last_round is None else [*_earlier_calls(request.job_calls, repeatable), *last_round]
    if risky := side_effects(calls, repeatable):
        if done is None:
            return "unchecked_call"
        ran = [(call.name, _arguments(call)) for call in done]
        if any((call.name, _arguments(call)) in ran for call in risky):
            return "repeated_call"
    if request.schema is not None and text and not calls:
        if request.schema is not schema.NOT_JSON and (
            (value := _parsed(text)) is _UNPARSED or not schema.may_fit(value, request.schema)
        ):
            return "bad_format"
    elif written := [call for call in _written_calls(text, request.tool_names) if call.name not in called]:
        return "repeat_as_text" if any(_may_have_run(c, done, repeatable) for c in written) else "call_as_text"
    elif request.has_tools and OTHER_ROLE.search(text.strip()):
        return "other_role"
    if request.forced_tool and request.forced_tool not in called:
        return "missing_call"
    if request.forced_tool == "" and not calls and retry.output != "other_output":
        return "missing_call"
    return None


def is_whole_answer(request: Request, draft: Reader) -> bool:
    """Whether a draft, which no upstream has held to the format, can stand as the reply."""
    value = _parsed(str(draft.text))
    return value is not _UNPARSED and not draft.calls() and schema.surely_fits(value, request.schema)


def side_effects(calls: list[Call], repeatable: tuple[str, ...]) -> list[Call]:
    """The calls that must not run twice."""
    return [call for call in calls if not matches(call.name, repeatable) or _types_into_a_process(call)]


def _earlier_calls(calls: list[Call], repeatable: tuple[str, ...]) -> list[Call]:
    """The job's side effects. A shell command may run again after another tool has, as tests do after an edit."""
    calls = side_effects(calls, repeatable)
    edited = max((place for place, call in enumerate(calls) if not matches(call.name, _SHELLS)), default=0)
    return [call for place, call in enumerate(calls) if place >= edited or not matches(call.name, _SHELLS)]


def _may_have_run(written: Call, done: list[Call] | None, repeatable: tuple[str, ...]) -> bool:
    """Whether a call that was written as text may repeat a side effect."""
    if done is None:
        return written.name == _STDIN or not matches(written.name, repeatable)
    ran = [call for call in side_effects(done, repeatable) if call.name == written.name]
    return not all(_differs(written.arguments, _arguments(call)) for call in ran)


def _differs(written: str, arguments: Any) -> bool:
    """Whether `written`, in any notation, gives another value to one of these arguments."""
    text = _squeezed(written)
    if not isinstance(arguments, dict):
        return isinstance(arguments, str) and _squeezed(arguments) not in text
    return any(
        re.search(rf"""\b{re.escape(key)}["']?\s?[:=>]""", written) and not _has_value(text, value)
        for key, value in arguments.items()
    )


def _has_value(text: str, value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(_has_value(text, each) for each in (value.values() if isinstance(value, dict) else value))
    spelled = _squeezed(value if isinstance(value, str) else dumps(value).decode().removesuffix(".0"))
    ends = (*"\"',)]}<", ".0", "\0")
    return any(start + spelled + end in text + "\0" for start in "\"'=:>,[" for end in ends)


def _squeezed(text: str) -> str:
    """Without what notations differ in: case, white space and escapes."""
    return re.sub(r"\\[nrt]|[\s\\]", "", text).lower()


def _written_calls(text: str, offered: list[str]) -> list[Call]:
    """The first that each tool has in each form. Its arguments are the text from that paragraph on."""
    starts: dict[tuple[str, object], int] = {}
    for form in WRITTEN_CALLS:
        for found in form.finditer(text):
            starts.setdefault((found[1], form), found.start())
    return [
        Call(name, text[max(text.rfind("\n\n", 0, start), 0) :], is_json=False)
        for (name, _), start in starts.items()
        if name in offered
    ]


def _types_into_a_process(call: Call) -> bool:
    return call.name == _STDIN and bool(dig(_arguments(call), "chars"))


def _arguments(call: Call) -> Any:
    return _parsed(call.arguments.strip() or "{}") if call.is_json else call.arguments.strip()


def _parsed(text: str) -> Any:
    try:
        return loads(text)
    except UNREADABLE:
        return _UNPARSED
