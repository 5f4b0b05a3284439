"""The manual's six promises, and that turns are independent: each on every API, streamed and not."""

import asyncio
import json

import httpx
import pytest

from tests.harness.proxy import read_until
from tests.harness.upstream import CUT, HANG, RESET, SSE, Reply, json_reply, refusal
from tests.harness.wires import NUDGES, PLAIN_NUDGE, events


def without_report(wire, body):
    parts = events(body) if wire.streamed else [json.loads(body)]
    for part in parts:
        part.get("response", part).pop("unstall", None)
    return parts


@pytest.mark.parametrize("settings", [{}, {"stream_mode": "buffer"}, {"mode": "observe"}, {"mode": "off"}], ids=str)
@pytest.mark.parametrize("output", [{"text": "\n 42"}, {"calls": [("add", '{"a": 1}')]}], ids=["text", "call"])
async def test_1_a_healthy_turn_is_untouched(wire, upstream, serve, settings, output):
    reply = wire.reply("Six sevens.", **output)
    reply.headers += [("X-Request-Id", "req_1"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("ETag", "e")]
    upstream.script(reply)
    sent = json.dumps(wire.request("caf\u00e9", top_p=1.0), indent=3).encode() + b"\n"

    response = await (await serve(**settings)).http.post(wire.path, content=sent, headers={"Authorization": "Bearer k"})

    (request,) = upstream.requests
    assert (request.body, request.headers["authorization"]) == (sent, "Bearer k")
    assert (response.status_code, response.content) == (200, reply.body)
    framing = ("content-length", "transfer-encoding", "x-unstall-attempts", "x-unstall-outcome", "x-unstall-turn")
    got = [pair for pair in response.headers.multi_items() if pair[0] not in framing]
    assert got == [("content-type", reply.kind), *((name.lower(), value) for name, value in reply.headers)]


async def test_1_reasoning_reaches_the_client_while_the_model_still_thinks(streamed, upstream, proxy):
    reply, gate = streamed.reply("first second", "42"), asyncio.Event()
    reply.pieces.insert(next(at for at, piece in enumerate(reply.pieces) if b"second" in piece), gate)
    upstream.script(reply)
    async with proxy.open(streamed) as response:
        chunks = response.aiter_raw()
        seen = await read_until(chunks, b"first")
        gate.set()
        assert seen + b"".join([chunk async for chunk in chunks]) == reply.body


RETRY_FAILURES = {
    "exhausted": lambda wire: [wire.reply("again"), wire.reply()],
    "429": lambda wire: [refusal("Slow down", 429)],
    "500": lambda wire: [refusal("Oops", 500)],
    "policy": lambda wire: [refusal("No", code="content_filter")],
    "inspection": lambda wire: [refusal("No", code="data_inspection_failed")],
    "budget": lambda wire: [refusal("No", type="budget_exceeded")],
    "no reply": lambda wire: [Reply([], before=[RESET])],
    "cut": lambda wire: [Reply([*wire.reply("again and again", "42").pieces[:2], CUT], wire.reply().kind, sized=False)],
    "too slow": lambda wire: [Reply([HANG], wire.reply().kind, sized=False)],
    "garbage": lambda wire: [Reply([b"data: {oops\n\n"], wire.reply().kind)],
    "html": lambda wire: [Reply([b"<html>"], "text/html")],
    "other form": lambda wire: [type(wire)(not wire.streamed).reply(text="42")],
}


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("failure", RETRY_FAILURES)
async def test_2_a_failed_recovery_ends_as_attempt_1_did(wire, upstream, serve, failure, stream_mode):
    first, retries = wire.reply("Let me see.", "\n", cut=True), RETRY_FAILURES[failure](wire)
    upstream.script(first, *retries)
    proxy = await serve(stream_mode=stream_mode, recovery_timeout=0.2 if failure == "too slow" else 30)

    response = await proxy.ask(wire)

    assert without_report(wire, response.content) == without_report(wire, first.body)
    assert wire.read(response).unstall["outcome"] == ("exhausted" if failure == "exhausted" else "failed")
    assert len(upstream.requests) == 1 + len(retries)


@pytest.mark.parametrize(
    "reply",
    [
        Reply([b"not json"]),
        Reply([b"[1, 2]"]),
        Reply([b""]),
        json_reply({"choices": 7, "output": 7}),
        Reply([b"[" * 100_000]),
        Reply([b"data: {oops\n\n", b"data: 1\n\n"], SSE),
        Reply([b'data: {"choices": [3], "type": 3}\n\ntrailing'], SSE),
        Reply([b"\xff\xfe\x00"], SSE),
        Reply([b"<html>"], "text/html"),
    ],
)
async def test_2_a_reply_that_we_cannot_parse_is_relayed(streamed, upstream, proxy, reply):
    upstream.script(reply)
    assert (await proxy.ask(streamed)).content == reply.body
    assert (await proxy.turn())["outcome"] == "left_alone"


@pytest.mark.parametrize("output", [{"text": "4"}, {"calls": [("add", '{"a": ')]}], ids=["text", "partial call"])
async def test_3_there_is_no_retry_after_output_even_with_the_cap_spent(wire, upstream, proxy, output):
    upstream.script(reply := wire.reply("Long thoughts.", cut=True, **output), wire.reply(text="42"))
    assert (await proxy.ask(wire)).content == reply.body
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("attempts", [1, 2])
async def test_3_a_break_after_the_commit_reaches_the_client_as_a_break(streamed, upstream, proxy, attempts):
    reply = streamed.reply("So.", "The answer is")
    reply.pieces[next(at for at, piece in enumerate(reply.pieces) if b" answer" in piece) :] = [CUT]
    upstream.script(*[streamed.reply("Hm.")] * (attempts - 1), reply)
    seen = b""
    with pytest.raises(httpx.RemoteProtocolError):
        async with proxy.open(streamed) as response:
            async for chunk in response.aiter_raw():
                seen += chunk
    assert b'"The"' in seen and len(upstream.requests) == attempts
    assert (await proxy.turn())["reason"] == "upstream_cut"


async def test_3_a_retry_that_stops_without_a_finish_is_not_passed_off_as_whole(streamed, upstream, proxy):
    reply = streamed.reply("So.", "The answer is")
    del reply.pieces[{"chat": slice(-3, -1), "responses": -1, "messages": slice(-2, None)}[streamed.api]]
    upstream.script(streamed.reply("Hm."), reply)
    with pytest.raises(httpx.RemoteProtocolError):
        await proxy.ask(streamed)


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
async def test_4_three_attempts_make_one_reply(wire, upstream, serve, stream_mode):
    upstream.script(
        wire.reply("First thought.", "\n", usage=(10, 100), id="first"),
        wire.reply("Second thought.", usage=(110, 20)),
        wire.reply("Last thought.", "It is 42.", usage=(130, 3), id="winner"),
    )
    seen = wire.read(await (await serve(stream_mode=stream_mode)).ask(wire))

    teed = wire.streamed and stream_mode == "tee"
    assert seen.text == "It is 42."
    if wire.api == "messages":
        assert (seen.reasoning, seen.usage, seen.id) == ("First thought.", (10, 103, 113), "first")
        return
    assert seen.reasoning == ("First thought.\n\nLast thought." if teed else "Last thought.")
    assert seen.usage == ((10, 103, 113) if teed else (10, 3, 13))
    assert seen.id == ("first" if teed or wire.api == "chat" else "winner")


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
async def test_5_the_nudge_stays_upstream_and_each_retry_starts_from_the_original(wire, upstream, serve, stream_mode):
    upstream.script(wire.reply("One."), wire.reply("Two."), wire.reply(text="42"), wire.reply(text="Next."))
    proxy = await serve(stream_mode=stream_mode)
    request = wire.request(temperature=0.3, unknown={"kept": [1]})

    response = await proxy.ask(wire, request)
    await proxy.ask(wire, request)

    assert not any(words in response.text for words in NUDGES)
    _, second, third, next_turn = (each.json for each in upstream.requests)
    assert wire.added(second, request) == [("assistant", "One."), ("user", PLAIN_NUDGE)]
    assert wire.added(third, request) == [("assistant", "One.\n\nTwo."), ("user", PLAIN_NUDGE)]
    assert all(third[key] == request[key] for key in request if key not in ("messages", "input"))
    assert next_turn == request


@pytest.mark.parametrize("max_retries", [0, 1, 2, 5])
async def test_6_retries_are_bounded_and_all_of_them_are_billed(wire, upstream, serve, max_retries):
    upstream.respond = lambda _: wire.reply("Hm.", usage=(10, 7))
    proxy = await serve(max_retries=max_retries)

    seen, attempts = wire.read(await proxy.ask(wire)), 1 + max_retries

    assert len(upstream.requests) == seen.unstall["attempts"] == attempts
    billed = {"input_tokens": 10 * attempts, "output_tokens": 7 * attempts, "total_tokens": 17 * attempts}
    assert seen.unstall["billed_usage"] == billed
    assert (await proxy.turn())["billed_output_tokens"] == 7 * attempts


async def test_6_usage_that_the_upstream_never_gave_is_not_made_up(wire, upstream, proxy):
    upstream.script(wire.reply("Hm.", usage=None), wire.reply(text="42", usage=None))
    seen = wire.read(await proxy.ask(wire))
    assert (seen.text, seen.usage, seen.unstall["billed_usage"], seen.unstall["unmetered"]) == ("42", None, None, 2)


async def test_6_a_retry_that_runs_out_of_time_is_cancelled(wire, upstream, serve):
    upstream.script(wire.reply("Hm."), Reply([], before=[HANG]))
    seen = wire.read(await (await serve(recovery_timeout=0.2)).ask(wire))
    assert seen.unstall["reason"] == "recovery_timeout"
    await asyncio.wait_for(upstream.requests[1].dropped.wait(), 10)


async def test_6_the_recovery_timeout_ends_at_the_commit(streamed, upstream, serve):
    reply = streamed.reply("So.", "The answer is 42.")
    reply.pieces.insert(-3, 1.3)
    upstream.script(streamed.reply("Hm."), reply)
    assert streamed.read(await (await serve(recovery_timeout=1)).ask(streamed)).text == "The answer is 42."


async def test_7_one_turn_teaches_the_next_nothing(wire, upstream, proxy):
    def turn():
        stall = wire.reply("Hm.", cut=True)
        stall.headers.append(("Set-Cookie", "tenant=a"))
        return [stall, refusal("Too many tokens"), wire.reply(text="42")]

    upstream.script(*turn(), *turn())
    await proxy.ask(wire, headers={"Authorization": "Bearer a"})
    proxy.http.cookies.clear()
    await proxy.ask(wire, headers={"Authorization": "Bearer b"})

    assert [each.body for each in upstream.requests[:3]] == [each.body for each in upstream.requests[3:]]
    assert [each.headers["authorization"][-1] for each in upstream.requests] == list("aaabbb")
    assert not any("cookie" in each.headers for each in upstream.requests)


async def test_7_concurrent_turns_get_their_own_answers(wire, upstream, proxy):
    def respond(request):
        key, stalls = request.headers["authorization"], b"thinks" not in request.body
        reply = wire.reply(f"{key} thinks") if stalls else wire.reply(text=f"for {key}")
        assert stalls or f"{key} thinks".encode() in request.body
        reply.before.append(0.02)
        return reply

    upstream.respond = respond
    responses = await asyncio.gather(*(proxy.ask(wire, headers={"Authorization": f"k{n}"}) for n in range(20)))
    assert [wire.read(response).text for response in responses] == [f"for k{n}" for n in range(20)]
