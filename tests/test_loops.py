"""Reasoning that goes round in a circle, and reasoning that only looks alike."""

import asyncio
import random

import pytest

from tests.harness.transcript import END, Transcript, head_of
from tests.harness.upstream import HANG, SSE, Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, chunk, event
from unstall.core.loops import ends_in_loop

START = "The order has three lines. "
ROUND = "But wait, the total could also include the tax, so let me reconsider the whole sum once more. "
CIRCLE = START + ROUND * 100


def prose(length, seed=0):
    rng, words = random.Random(seed), ROUND.split()
    return " ".join(rng.choices(words, k=length))[: length - 1] + "\n"


def endless(wire, reasoning=CIRCLE, text=""):
    """A stream that has not ended after its last delta."""
    pieces = wire.reply(reasoning, text).pieces
    last = max(at for at, piece in enumerate(pieces) if b'more."' in piece and len(piece) < 400)
    return Reply([*pieces[:last], HANG], SSE)


def chars_until_retry(text, size=4):
    turn = Transcript(CHAT)
    turn.send(head_of(Reply([], SSE)))
    for at in range(0, len(text), size):
        turn.send(event(chunk(reasoning_content=text[at : at + size])))
        if turn.asked:
            return at + size
    return None


LOOPS = {
    "a character": "!",
    "a word": "wait ",
    "a sentence": ROUND,
    "Chinese": "\u7b49\u7b49\uff0c\u8ba9\u6211\u518d\u60f3\u60f3\u3002",
    "a paragraph": prose(700),
    "a page": prose(2300),
    "a round with a refrain": "".join(f"{ROUND}{word} " for word in ("So", "No", "Or", "Hm", "Ah")),
    "a round that is mostly one line": "=" * 200 + " again\n",
}
NO_LOOPS = {
    "a count": " ".join(map(str, range(5000))),
    "a table": "".join(f"| {n} | the same long remark in every row of the table, {'-' * 70} |\n" for n in range(200)),
    "a list": "".join(f"- Check file_{n}.py: nothing to change here, go on to the next.\n" for n in range(400)),
    "a grid of zeros": "Start: " + ("0 " * 50 + "\n") * 50 + prose(5000),
    "a passage quoted twice": prose(3000) * 2 + prose(3000, 1),
    "a short repetition": ROUND * 30 + prose(5000),
    "long prose": prose(30_000),
}


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_ended_within_8000_characters_of_its_start(name, size):
    before = prose(3456, 2)
    ended = chars_until_retry(before + LOOPS[name] * (12_000 // len(LOOPS[name])), size)
    assert ended - len(before) + 10 >= 4000 and ended - len(before) <= 8000


@pytest.mark.parametrize("name", NO_LOOPS)
def test_what_changes_as_it_goes_is_no_loop(name):
    text = NO_LOOPS[name]
    assert not any(ends_in_loop(text[:end]) for end in range(0, len(text), 37))


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("inline", [False, True])
async def test_a_loop_is_cancelled_and_one_round_is_carried(streamed, upstream, serve, stream_mode, inline):
    upstream.script(endless(streamed, *(("", f"<think>{CIRCLE}") if inline else ())), streamed.reply(text="42"))

    seen = streamed.read(await (await serve(stream_mode=stream_mode)).ask(streamed))

    assert (seen.text.rpartition("</think>")[2], seen.cut) == ("42", False)
    assert (seen.unstall["cause"], seen.unstall["steps"]) == ("loop", ["think_less"])
    (_, carried), _ = streamed.added(upstream.requests[1].json, streamed.request())
    assert carried.startswith(START) and carried.count("wait") == 1
    await asyncio.wait_for(upstream.requests[0].dropped.wait(), 10)


async def test_a_loop_that_ran_to_the_cap_is_a_loop(wire, upstream, serve):
    upstream.script(wire.reply(CIRCLE, cut=True), wire.reply(text="42"))
    seen = wire.read(await (await serve(steps_after_loop="resend")).ask(wire))
    assert (seen.text, seen.unstall["cause"], seen.unstall["steps"]) == ("42", "loop", ["resend"])


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("retries", ["loop too", "fail"])
async def test_when_recovery_fails_the_turn_ends_as_a_spent_cap(streamed, upstream, serve, stream_mode, retries):
    upstream.script(endless(streamed), *([endless(streamed)] * 2 if retries == "loop too" else [refusal(status=500)]))
    seen = streamed.read(await (await serve(stream_mode=stream_mode)).ask(streamed))
    assert (seen.cut, seen.text, seen.unstall["outcome"]) == (True, "", "failed" if retries == "fail" else "exhausted")
    assert CIRCLE.startswith(seen.reasoning) and len(seen.reasoning) > 4000


@pytest.mark.parametrize(
    ("asked", "policy"),
    [({}, {"steps_after_loop": ""}), ({}, {"mode": "observe"}), ({}, {"max_retries": 0}), ({"n": 2}, {})],
    ids=str,
)
def test_a_loop_runs_on_when_no_retry_could_follow(asked, policy):
    reply, turn = CHAT.reply(CIRCLE, "42"), Transcript(CHAT, CHAT.request(**asked), **policy)
    turn.send(head_of(reply), *reply.pieces[:-3])
    assert (turn.verdict, turn.written) == (("healthy", "text"), b"".join(reply.pieces[:-3]))


async def test_an_answer_may_repeat_itself(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply("So.", CIRCLE))
    assert wire.read(await proxy.ask(wire, wire.request(tools=["f"]))).text == CIRCLE


def test_an_answer_after_a_loop_that_could_not_be_watched_is_healthy():
    turn, reply = Transcript(CHAT_JSON), CHAT_JSON.reply(CIRCLE, "42")
    turn.send(head_of(reply), reply.body, END)
    assert turn.written == reply.body
