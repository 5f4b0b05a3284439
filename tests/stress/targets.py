"""What the fuzzers call. Each target takes any bytes, and raises when the core breaks a rule."""

import itertools
import json
import re

from tests.harness.wires import NUDGES
from tests.stress.cases import Case, Choices
from tests.stress.dry import DryRun
from unstall.apis import APIS
from unstall.core.carry import Carry
from unstall.core.ladder import MAX_STEP_DOWNS
from unstall.core.markup import CONTROL_TOKENS, THINK_TAGS
from unstall.core.think import InlineThought
from unstall.core.verdict import EXHAUSTED
from unstall.wire import sse
from unstall.wire.json import UNREADABLE, dig, loads

TOKENS = (
    *("\n", "\r", "\r\n", "\n\n", " ", "data:", "data: ", ":", "[DONE]", "{}", "x", "\u2028", "\ufeff"),
    *("<think>", "</think>", "<thinking>", "</thinking>", "<thought>", "</thought>", "<", "</", "think", ">", "<|a|>"),
    *("[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|im_end|>", "<|"),
)
_THOUGHT = re.compile(r"\s*<(think|thinking|thought)>(.*?)(</\1>|\Z)(.*)", re.DOTALL)
_LEFTOVERS = "|".join(map(re.escape, itertools.chain((t.closer for t in THINK_TAGS), *CONTROL_TOKENS.values())))
_LEFTOVER = re.compile(rf"\s*(?:{_LEFTOVERS})()()")
_BLOCKS = [re.compile(rf"(?s)\s*{re.escape(t.opener)}(.*?)({re.escape(t.closer)}|\Z)") for t in THINK_TAGS]


def splitter(data):
    """No byte is lost, and the events are those of the standard, wherever the stream is cut."""
    stream, split = data[4:], sse.Splitter()
    found = [raw for piece in _cut(stream, data[:4]) for raw in split.feed(piece)]
    assert b"".join(found) + split.rest == stream
    expected = re.sub(rb"\r\n?", b"\n", stream).split(b"\n\n")[:-1]
    assert _lines(found) == _lines(expected)


def think(data):
    """The scanner agrees with a regular expression over the whole text, wherever the text is cut."""
    text, inline = data[4:].decode(errors="replace"), InlineThought()
    pairs = [inline.feed(piece) for piece in _cut(text, data[:4])]
    thought, visible = "".join(pair[0] for pair in pairs), "".join(pair[1] for pair in pairs) + inline.flush()
    whole, closer = "", ""
    while block := next(filter(None, (form.match(text) for form in (*_BLOCKS, _LEFTOVER))), None):
        whole, closer, text = whole + block[1], block[2], text[block.end() :]
    assert visible.lstrip() == text.lstrip()
    # Of a block that is never closed, what might have become the closing tag is not given out.
    assert thought == whole or (
        not closer and whole.startswith(thought) and inline.closer.startswith(whole[len(thought) :])
    )


def carry(data):
    choices = Choices(data)
    kept = Carry(limit := choices.pick((1, 40, 32_000)))
    for text in data[3:].decode(errors="replace").split("\0"):
        kept = kept.adding(text * choices.pick((1, 50)), halve=choices.one_in(2))
    assert len(kept.text) <= limit and not re.search("</?think>", kept.text)


def readers(data):
    """Any bytes can be read, as a body or as events."""
    for api in APIS:
        api.reader().body(data)
        api.answer.in_body(data)
        reading = api.reader()
        for line in data.splitlines():
            reading.event(b"data: %b\n\n" % line)


def turn(data):
    """A whole turn keeps the promises."""
    case, script, sent = Case(data), [], []

    def respond(body):
        sent.append(body)
        assert len(sent) <= 2 + case.policy.get("max_retries", 2) + MAX_STEP_DOWNS, "too many requests"
        echo = b"instructions" in body and not case.damaged
        script.append(case.next_reply(json.loads(body).get("instructions") if echo else None))
        return script[-1].reply, script[-1].breaks

    run = DryRun(case.wire, case.body, respond, case.policy, piece=case.piece, quiet=case.quiet)
    api = next(api for api in APIS if api.name == case.wire.api)
    for each in script:  # What passes for an ordinary answer at a glance is never taken for a stall.
        if api.answer.in_body(each.reply.body):
            (reading := api.reader()).body(each.reply.body)
            assert reading.output or reading.problem
    if sent:
        assert sent[0] == case.body and run.outcome.result
        assert run.got.headers.get(b"content-length", b"%d" % len(run.got.content)) == b"%d" % len(run.got.content)
        script = script[run.outcome.repaired :]
        (_retried if run.outcome.recovery_seconds is not None else _untouched)(case, script, run.got, run.outcome)
    return run.outcome and run.outcome.result


def _untouched(case, script, got, outcome):
    (only,) = script
    content = got.content.replace(case.wire.keep_alive, b"")
    if only.breaks:
        assert got.status_code == 502 if got.whole else only.reply.body.startswith(content)
    else:
        assert (got.status_code, got.whole, content) == (only.reply.status, True, only.reply.body)


def _retried(case, script, got, outcome):
    first, last = script[0], script[-1]
    if not got.whole:
        assert case.damaged or outcome.reason == "holding_limit"
        retry_broke = outcome.result == "failed" and len(script) > 1
        assert retry_broke or outcome.cause == "cut", "only what the upstream broke off may break off"
        return
    parts = _parts(case, got.content)
    assert sum(map(_ends, parts)) <= max(sum(map(_ends, _parts(case, each.reply.body))) for each in script) or (
        outcome.result != "recovered" and "on_exhausted" in case.policy
    )
    if outcome.result == "recovered":
        assert any(map(_ends, parts)) or not case.wire.streamed
    elif "on_exhausted" in case.policy and outcome.cause != "cut":
        assert EXHAUSTED.encode() in got.content or outcome.reason == "error"
    elif outcome.reason != "error":
        assert _essence(parts) == _essence(_parts(case, first.reply.body)), "not attempt 1's own ending"
    if not case.damaged:
        assert not (first.visible or first.calls), "a retry after output"
        assert not any(words.encode() in got.content for words in NUDGES)
        if outcome.result == "recovered":
            seen = case.wire.read(got)
            block = _THOUGHT.fullmatch(seen.text)
            calls = [(name, arguments or "{}" * (case.wire.api == "messages")) for name, arguments in last.calls]
            if case.wire.api == "messages":  # Its arguments are an object, or here the text that is none.
                calls = [(name, text if text.endswith("}") else json.dumps(text)) for name, text in calls]
            assert ((block[4] if block else seen.text).strip(), seen.calls) == (last.visible, calls)


def _parts(case, body):
    """The objects of a reply, as far as they can be read."""
    parts = []
    for raw in sse.Splitter().feed(bytes(body) + b"\n\n") if case.wire.streamed else [bytes(body)]:
        try:
            parts.append(dict((sse.payload(raw) if case.wire.streamed else loads(raw)) or {}))
        except (*UNREADABLE, TypeError, ValueError):
            continue
    return [part for part in parts if part]


def _ends(part):
    choices = part["choices"] if isinstance(part.get("choices"), list) else ()
    terminal = part.get("type") in ("response.completed", "response.incomplete", "response.failed", "message_delta")
    return terminal or any(dig(choice, "finish_reason") for choice in choices)


def _essence(parts):
    """Without what we may add to an ending: our report, keep-alives, and the numbers that those shift."""
    for part in parts:
        part.pop("sequence_number", None)
        for holder in (part, part.get("response")):
            if isinstance(holder, dict):
                holder.pop("unstall", None)
    return [_shallow(part) for part in parts if part.get("type") not in ("response.in_progress", "ping")]


def _shallow(value, depth=20):
    if isinstance(value, dict):
        return {key: _shallow(each, depth - 1) for key, each in value.items()}
    return [_shallow(each, depth - 1) for each in value if depth > 0] if isinstance(value, list) else value


def _cut(text, sizes):
    at = 0
    for size in itertools.cycle(sizes or b"\0"):
        if at >= len(text):
            return
        yield text[at : (at := at + 1 + size % 16)]


def _lines(events):
    return [lines for raw in events if (lines := [line for line in raw.splitlines() if line])]


TARGETS = {target.__name__: target for target in (splitter, think, carry, readers, turn)}
