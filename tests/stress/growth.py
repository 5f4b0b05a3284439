"""Looks for time that grows faster than its input: each event of ordinary streams comes again and again."""

import gc
import itertools
import json
import time

from tests.harness.upstream import SSE, Reply
from tests.harness.wires import CHAT, MESSAGES, RESPONSES, chunk, event, events, item_events, thinking_delta
from tests.stress import Report
from tests.stress.dry import DryRun

FACTOR = 8
MAX_SLOWDOWN = 2.5  # For each repeat, in a reply that is `FACTOR` times as long. Quadratic work comes near `FACTOR`.
_THOUGHT = "Hm."
_PLACES = ("index", "output_index", "content_index")


def run(repeats=300, only=""):
    slowdowns = {}
    for wire, in_retry in itertools.product((CHAT, RESPONSES, MESSAGES), (False, True)):
        for name, make in _floods(wire):
            if only in (name := f"{name}, {'retry' if in_retry else 'attempt 1'}"):
                slowdowns[name] = _slowdown(wire, make, in_retry, repeats)
    problems = [f"{name}: {value:.1f} times as slow" for name, value in slowdowns.items() if value > MAX_SLOWDOWN]
    return Report({"floods": len(slowdowns), "worst slowdown": round(max(slowdowns.values()), 2)}, problems)


def _slowdown(wire, make, in_retry, repeats):
    for _ in range(3):  # A busy machine can spoil one measurement.
        short, long = (_seconds(wire, _after_much(wire, make(n), n), in_retry) for n in (repeats, FACTOR * repeats))
        if (slowdown := long / short / FACTOR) <= MAX_SLOWDOWN:
            break
    return slowdown


def _floods(wire):
    """Yields a name and `make(count)`, which gives the events of a reply with `count` repeats."""
    known = []
    for output in ({"text": "<think>a</think>"}, {"text": "\n"}, {"text": "a", "calls": [("run", "{}")]}):
        parts = events(wire.reply(_THOUGHT, id="r", **output).body)
        for at, fresh in itertools.product(range(len(parts)), ((), ("id", "item_id"), _PLACES)):
            if (repeat := ("calls" in output, _renewed(parts[at], fresh, 7))) in known:
                continue
            known.append(repeat)
            name = f"{wire}, {output}, event {at} {parts[at].get('type', '')}, new {fresh}"
            yield name, lambda count, parts=parts, at=at, fresh=fresh: _repeated(parts, at, fresh, count)


def _after_much(wire, parts, count):
    """The same reply, with a long text and many items before whatever repeats."""
    much = "".join(f"{number} " for number in range(10**6, 10**6 + 60 * count))
    if wire is CHAT:
        return [parts[0], chunk(reasoning_content=much), *parts[1:]]
    if wire is MESSAGES:
        return [*parts[:2], thinking_delta(much), *parts[2:]]
    empty = [part for n in range(count // 4) for part in item_events(n + 9, {"type": "reasoning", "id": f"rs{n}"})]
    return [*parts[:2], *empty, *parts[2:4], parts[4] | {"delta": much}, *parts[4:]]


def _seconds(wire, parts, in_retry):
    flood = Reply([b"".join(map(event, parts))], SSE)
    replies = [wire.reply("Hm."), flood] if in_retry else [flood, wire.reply(text="42")]
    body, script = json.dumps(wire.request(tools=["run"])).encode(), iter(replies)
    gc.disable()  # Its passes over our own input would count as growth.
    began = time.process_time()
    outcome = DryRun(wire, body, lambda _: (next(script), False), {"max_retries": 1}).outcome
    gc.enable()
    assert outcome.cause != "loop", "the flood was ended as a loop, and so was not read"
    return time.process_time() - began


def _repeated(parts, at, fresh, count):
    return [*parts[: at + 1], *(_renewed(parts[at], fresh, number) for number in range(count)), *parts[at + 1 :]]


def _renewed(value, fresh, number):
    if value == _THOUGHT:
        return f"{value} {number}"  # Or it would be ended as a loop.
    if isinstance(value, list):
        return [_renewed(each, fresh, number) for each in value]
    if not isinstance(value, dict):
        return value
    is_choice = "finish_reason" in value  # A second choice would end the watching.
    new = {key: type(value[key])(number + 1) for key in fresh if key in value and not is_choice}
    return {key: _renewed(each, fresh, number) for key, each in value.items()} | new
