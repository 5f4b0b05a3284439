"""Every case with what each strategy made of it, for reading. What a model wrote stays in code blocks."""

import json
from textwrap import indent

from bench.recovery.cases import Case
from bench.recovery.reply import Reply
from bench.recovery.results import Results
from bench.recovery.scores import Scores


def replies(results: Results, scores: Scores) -> str:
    pages: dict[str, list[str]] = {}
    for name, items in scores.items():
        for item in items:
            lines = [
                f"{retry}: {_shown(generation.reply())}"
                for retry in item.retries
                if (generation := results.generation(retry))
            ]
            page = pages.setdefault(item.case.task.id, _opening(item.case))
            page += [f"**{name}: {item.grade.verdict}**", _block([*lines, f"client got: {_shown(item.reply)}"])]
    return "\n\n".join(part for page in pages.values() for part in page) + "\n"


def _opening(case: Case) -> list[str]:
    lines = []
    for message in case.task.request["messages"]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        lines.append(f"{message['role']}: {message['content'] or _shown(Reply(calls=calls))}")
    lines += [f"expected: {json.dumps(case.task.expected)}", f"stall: {case.stall.reasoning!r}"]
    return [f"## {case.task.id}, on {case.api}, after {case.cause}", _block(lines)]


def _shown(reply: Reply) -> str:
    parts = [f"[thought {len(reply.reasoning)} characters]"] if reply.reasoning else []
    parts += [repr(reply.text)] if reply.text else []
    parts += [f"{call['name']}({call['arguments']})" for call in reply.calls]
    return " ".join([*parts, *([] if reply.finish == "stop" else [f"[{reply.finish}]"])]) or "nothing"


def _block(lines: list[str]) -> str:
    return indent("\n".join(lines), "    ")
