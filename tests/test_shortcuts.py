"""Skimming reasoning deltas, and glancing at a whole answer, must come to the same as reading them."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.upstream import HANG
from tests.harness.wires import CHAT, CHAT_JSON, WIRES, chunk, event
from unstall.core.skim import Skimmer
from unstall.proxy.forwarding import watched_api

STREAMED = [wire for wire in WIRES if wire.streamed]
WHOLE = [wire for wire in WIRES if not wire.streamed]
WORDS = st.sampled_from(
    ["a", "id", "delta", "12", '"', "\\", '\\"', "\n", "\0", "\u00e9", "\ud83d", "\U0001f600", "</think>"]
)


def reader(wire):
    return watched_api("POST", wire.path).reader()


def skimmed(wire, raws):
    """The reader, each event's kind, and how many events it was given."""
    reading, given_to_reader = reader(wire), []
    read, reading.event = reading.event, lambda raw: given_to_reader.append(raw) or read(raw)
    skimmer = Skimmer(reading, float)
    kinds = [skimmer.read(raw) for raw in raws]
    skimmer.catch_up()
    return reading, kinds, len(given_to_reader)


@pytest.mark.parametrize("wire", STREAMED, ids=repr)
@given(words=st.lists(WORDS, min_size=1, max_size=30), text=st.sampled_from(["", "\n", "42"]))
def test_skimming_finds_what_reading_finds(wire, words, text):
    raws, whole = wire.reply(" ".join(words), text).pieces, reader(wire)
    reading, kinds, _ = skimmed(wire, raws)
    assert kinds == [whole.event(raw) for raw in raws]
    assert (reading.reasoning(), reading.output, reading.ending) == (whole.reasoning(), whole.output, whole.ending)


def as_openrouter(text):
    return chunk(reasoning=text, reasoning_details=[{"type": "reasoning.text", "text": text, "index": 0}])


@pytest.mark.parametrize("wire", [*STREAMED, None], ids=repr)
def test_nearly_every_delta_is_skimmed(wire):
    words = [f" word{number}" for number in range(300)]
    raws = wire.reply("".join(words)).pieces if wire else [event(as_openrouter(word)) for word in words]
    reading, _, events_read = skimmed(wire or CHAT, raws)
    assert (reading.reasoning(), events_read < 25) == ("".join(words), True)


@pytest.mark.parametrize("delta", [{"content": "4"}, {"content": "", "refusal": "No."}, {"finish": "stop"}], ids=str)
def test_a_delta_that_says_more_than_the_last_is_read(delta):
    thinks = event(chunk(reasoning_content="Hm.", content=""))
    says_more = event(chunk(reasoning_content="Hm.", **{"content": ""} | delta))
    reading, _, _ = skimmed(CHAT, [thinks, thinks, says_more, thinks])
    assert reading.output or reading.problem or reading.ending


def paced(reply, seconds):
    reply.pieces = [each for piece in reply.pieces for each in (piece, seconds)]
    return reply


async def test_thinking_that_keeps_coming_is_not_idle_and_is_all_carried(streamed, upstream, serve):
    thought = "One two three four five six seven eight nine ten eleven twelve."
    upstream.script(paced(streamed.reply(thought), 0.08), streamed.reply(text="42"))
    seen = streamed.read(await (await serve(idle_timeout=0.6, keep_alive=0.3)).ask(streamed))
    assert (seen.reasoning, seen.unstall["cause"]) == (thought, "stop")
    assert streamed.added(upstream.requests[1].json, streamed.request())[0] == ("assistant", thought)


async def test_a_silence_after_skimmed_deltas_is_a_cut(streamed, upstream, serve):
    stall = paced(streamed.reply("One. Two. Three. Four. Five."), 0.005)
    stall.pieces[next(at for at, piece in enumerate(stall.pieces[::2]) if b"Five" in piece) * 2 :] = [HANG]
    upstream.script(stall, streamed.reply(text="42"))
    seen = streamed.read(await (await serve(idle_timeout=0.3)).ask(streamed))
    assert (seen.reasoning, seen.text, seen.unstall["cause"]) == ("One. Two. Three. Four.", "42", "cut")


async def test_a_timer_that_rings_while_the_client_is_behind_loses_nothing(upstream, serve):
    reply = CHAT.reply("Hm. " * 200, "42", id="x" * 50_000)
    upstream.script(reply := paced(reply, 0.001))
    async with (await serve(keep_alive=0.01)).open(CHAT) as response:
        await asyncio.sleep(0.6)
        assert (await response.aread()).replace(CHAT.keep_alive, b"") == reply.body


@pytest.mark.parametrize("wire", WHOLE, ids=repr)
@pytest.mark.parametrize(
    ("reply", "output"),
    [
        ({"reasoning": "Hm.", "text": " 42"}, "text"),
        ({"reasoning": "Hm.", "calls": [("f", "{}")]}, "tool_call"),
        ({"reasoning": "Hm."}, None),
        ({"reasoning": "Hm.", "text": "\n"}, None),
        ({"reasoning": "Hm.", "text": "Hm.", "cut": True}, None),
        ({"text": "<think>Hm.</think>"}, None),
        ({"text": "[THINK]Hm."}, None),
        ({"calls": [("", "{}")]}, None),
    ],
    ids=str,
)
def test_only_an_ordinary_answer_is_settled_at_a_glance(wire, reply, output):
    body, reading = wire.reply(**reply).body, reader(wire)
    reading.body(body)
    assert watched_api("POST", wire.path).answer.in_body(body) == output
    assert output in (None, reading.output)


def test_content_that_is_flagged_as_a_thought_is_left_to_the_reader():
    body = json.loads(CHAT_JSON.reply(text="Hm.").body)
    body["choices"][0]["message"]["extra_content"] = {"google": {"thought": True}}
    assert watched_api("POST", CHAT.path).answer.in_body(json.dumps(body).encode()) is None
