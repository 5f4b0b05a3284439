"""The fuzz targets on seeded input, and what fuzzing has found."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.upstream import Reply
from tests.harness.wires import CHAT, MESSAGES, RESPONSES, chunk, event
from tests.stress import targets
from tests.stress.dry import DryRun
from unstall.core.think import InlineThought
from unstall.proxy.forwarding import watched_api
from unstall.wire.sse import KEEP_ALIVE

TEXTS = st.lists(st.sampled_from(targets.TOKENS) | st.text(max_size=3)).map(lambda words: "".join(words).encode())


@pytest.mark.parametrize("target", ["splitter", "think", "carry"])
@given(choices=st.binary(min_size=4, max_size=4), text=TEXTS)
def test_text_is_read_the_same_wherever_it_is_cut(target, choices, text):
    targets.TARGETS[target](choices + text)


@given(st.binary())
def test_any_bytes_can_be_read_as_a_reply(data):
    targets.readers(data)


@settings(max_examples=600)
@given(st.randoms(use_true_random=True))
def test_a_turn_keeps_the_promises_whatever_the_replies(random):
    targets.turn(random.randbytes(150))


def dry_run(wire, *replies, policy=None, **options):
    script = iter(replies)
    return DryRun(wire, json.dumps(wire.request()).encode(), lambda _: (next(script), False), policy, **options)


def test_an_answer_that_looks_like_the_start_of_a_tag_follows_inline_thinking(streamed):
    run = dry_run(streamed, streamed.reply(text="<think>Hm.</think>"), streamed.reply(text="<"))
    assert streamed.read(run.got).text == "<think>Hm.</think><"


def test_nesting_that_can_just_be_read_does_not_cost_attempt_1_its_ending(wire):
    outcomes = set()
    for depth in range(850, 1000):
        first = wire.reply("Hm.")
        deep = b'"model": %b' % (b"[" * depth + b"]" * depth)
        first.pieces = [first.body.replace(b'"model": "m"', deep)]
        run = dry_run(wire, first, Reply([b"data: {oops\n\n"], first.kind), quiet=True)
        outcomes.add(run.outcome.result)
        assert run.got.whole and run.got.content.replace(KEEP_ALIVE, b"").count(b"[" * depth) >= 1
    assert "failed" in outcomes


def test_a_retry_that_cannot_be_spliced_and_is_too_large_ends_the_turn_once():
    retry = CHAT.reply(text="42")
    retry.pieces = [event(chunk(reasoning_content=["not text"])), *retry.pieces[:2], b"data: " + b"x" * 9000]
    run = dry_run(CHAT, CHAT.reply("Hm."), retry, policy={"max_event_bytes": 1000})
    assert CHAT.read(run.got).unstall["reason"] == "unreadable"


def test_white_space_before_the_start_of_a_tag_is_not_scanned_again():
    inline = InlineThought()
    inline.feed(" " * 10_000 + "<")
    assert inline.flush() == " " * 256 + "<"


BULK = [[]] * 300
FLOODS = {
    "calls": (CHAT, lambda n: chunk(tool_calls=[{"index": n, "id": "c"}])),
    "items": (RESPONSES, lambda n: {"type": "response.output_item.added", "item": {"type": "reasoning", "x": BULK}}),
    "parts": (RESPONSES, lambda n: {"type": "response.reasoning_text.delta", "content_index": n, "delta": ""}),
    "blocks": (
        MESSAGES,
        lambda n: (
            {"type": "content_block_start", "index": n, "content_block": {"type": "thinking", "x": BULK}}
            if n
            else {"type": "message_start", "message": {"id": "m"}}
        ),
    ),
    "terminal events": (
        RESPONSES,
        lambda n: {"type": "response.completed", "response": {"output": [{"type": f"kind{n}", "x": BULK}]}},
    ),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_what_a_reading_keeps_besides_text_is_counted(flood):
    wire, make = FLOODS[flood]
    reading, raws = watched_api("POST", wire.path).reader(), [event(make(n)) for n in range(500)]
    tracemalloc.start()
    try:
        for raw in raws:
            reading.event(raw)
        assert tracemalloc.get_traced_memory()[0] < 2 * reading.size
    finally:
        tracemalloc.stop()


def test_chunks_after_a_retrys_finish_count_as_held():
    retry = CHAT.reply("So.", "42")
    retry.pieces[-1:] = [event(chunk() | {"x": BULK})] * 500
    run = dry_run(CHAT, CHAT.reply("Hm."), retry, policy={"max_held_bytes": 500_000})
    assert (run.outcome.reason, run.got.whole) == ("holding_limit", False)
