"""What the client sees of a recovered turn."""

import asyncio
import json

import pytest

from tests.harness.proxy import read_until
from tests.harness.upstream import CUT, HANG, Reply
from tests.harness.wires import (
    CHAT,
    CHAT_JSON,
    DONE,
    OPENAI_WIRES,
    PLAIN_NUDGE,
    RESPONSES,
    RESPONSES_JSON,
    chunk,
    events,
    item_events,
    stream,
)
from unstall.core import nudge


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
async def test_our_headers_come_whenever_the_outcome_is_known_in_time(wire, upstream, serve, stream_mode):
    upstream.script(wire.reply("Hm.", "42"), wire.reply("Hm."), wire.reply(text="42"))
    proxy = await serve(stream_mode=stream_mode)
    for expected in (("1", "healthy"), ("2", "recovered")):
        headers = (await proxy.ask(wire)).headers
        teed = wire.streamed and stream_mode == "tee"
        assert (headers.get("x-unstall-attempts"), headers.get("x-unstall-outcome")) == (
            (None, None) if teed else expected
        )


async def test_a_length_that_described_attempt_1_does_not_go_stale(wire, upstream, proxy):
    stall = wire.reply("Hm.")
    upstream.script(Reply([stall.body], stall.kind, sized=True), wire.reply(text="word " * 500))
    assert wire.read(await proxy.ask(wire)).text == "word " * 500


async def test_a_retry_streams_from_its_first_character_unless_it_must_be_checked(streamed, upstream, proxy):
    reply, gate = streamed.reply(text="first second"), asyncio.Event()
    reply.pieces.insert(next(at for at, piece in enumerate(reply.pieces) if b"second" in piece), gate)
    upstream.script(streamed.reply("Hm."), reply)
    async with proxy.open(streamed) as response:
        chunks = response.aiter_raw()
        await read_until(chunks, b"first")
        gate.set()
        await read_until(chunks, b"recovered")


async def test_an_upstream_that_keeps_the_connection_after_its_last_event_is_not_waited_for(streamed, upstream, proxy):
    replies = streamed.reply("Hm."), streamed.reply(text="42")
    for reply in replies:
        reply.pieces.append(HANG)
    upstream.script(*replies)
    assert streamed.read(await proxy.ask(streamed, streamed.request(tools=["f"]))).text == "42"


@pytest.mark.parametrize("first", ["<think>One two", "<think>One two</think>\n"])
@pytest.mark.parametrize("second", ["42", "<think>Three four</think>\n\n42"])
async def test_inline_thinking_stays_one_leading_closed_block(streamed, upstream, proxy, first, second):
    upstream.script(streamed.reply(text=first), streamed.reply(text=second))
    thought, answer = streamed.read(await proxy.ask(streamed)).text.split("</think>")
    assert (thought, answer.strip()) == ("<think>One two", "42")


@pytest.mark.parametrize("wire", OPENAI_WIRES, ids=repr)
async def test_buffered_inline_thinking_is_the_winners_own(wire, upstream, serve):
    upstream.script(wire.reply(text="<think>One"), wire.reply(text="<think>Two</think>42"))
    assert wire.read(await (await serve(stream_mode="buffer")).ask(wire)).text == "<think>Two</think>42"


async def test_reasoning_and_a_role_that_shared_a_chunk_with_the_finish_are_not_lost(upstream, proxy):
    upstream.script(stream(chunk("length", role="assistant", reasoning_content="Hm.")), CHAT.reply("So.", "42"))
    response = await proxy.ask(CHAT)
    assert (CHAT.read(response).reasoning, response.content.count(b'"role"')) == ("Hm.\n\nSo.", 1)


async def test_a_repeated_finish_and_a_running_usage_become_one_of_each(upstream, proxy):
    def counted(data, made):
        return {**data, "usage": {"prompt_tokens": 30, "completion_tokens": made, "total_tokens": 30 + made}}

    retry = stream(counted(chunk(content="4"), 1), chunk("stop", content="2"), counted(chunk("stop"), 2), DONE)
    upstream.script(CHAT.reply("Hm.", usage=(10, 5)), retry)
    seen = CHAT.read(await proxy.ask(CHAT))
    assert (seen.text, seen.usage) == ("42", (10, 7, 17))


async def test_reasoning_tokens_add_up_like_the_output_that_holds_them(streamed, upstream, proxy):
    upstream.script(streamed.reply("Hm.", hidden=4), streamed.reply("So.", "42", hidden=3))
    assert b'ing_tokens":7' in (await proxy.ask(streamed)).content


async def test_thinking_that_no_client_saw_is_billed_but_is_no_part_of_its_context(upstream, proxy):
    def counted(made, total, cost):
        return {
            **chunk(),
            "choices": [],
            "usage": {"prompt_tokens": 10, "completion_tokens": made, "total_tokens": total, "cost": cost},
        }

    upstream.script(
        stream(chunk("stop"), counted(0, 8010, 0.5)), stream(chunk("stop", content="42"), counted(2, 12, 0.25))
    )
    upstream.script(CHAT.reply(hidden=9000, usage=(10, 9000)), CHAT.reply(text="42", usage=(30, 2)))
    for billed in (8002, 9002):
        response = await proxy.ask(CHAT)
        seen = CHAT.read(response)
        assert (seen.usage, seen.unstall["billed_usage"]["output_tokens"]) == ((10, 2, 12), billed)
        assert events(response.content)[-1]["usage"].get("cost") == (0.75 if billed == 8002 else None)


@pytest.mark.parametrize("tools", [[], ["f"]])
async def test_a_retry_that_is_cut_after_its_last_event_is_whole(streamed, upstream, proxy, tools):
    retry = streamed.reply(text="42")
    retry.pieces.append(CUT)
    upstream.script(streamed.reply("Hm."), retry)
    assert streamed.read(await proxy.ask(streamed, streamed.request(tools=tools))).text == "42"


async def test_a_committed_retry_keeps_the_upstreams_keep_alives(upstream, proxy):
    upstream.script(CHAT.reply("Hm."), stream(chunk(content="4"), b": busy\n\n", chunk("stop", content="2")))
    assert b": keep-alive" in (await proxy.ask(CHAT)).content


async def test_item_ids_stay_unique_when_the_upstream_reuses_them(upstream, proxy):
    upstream.script(RESPONSES.reply("One.", id="same"), RESPONSES.reply("Two.", "42", id="same"))
    assert RESPONSES.read(await proxy.ask(RESPONSES)).reasoning == "One.\n\nTwo."


def opening(id):
    return {"type": "response.created", "response": {"id": id, "output": []}}


def completed(id, *output):
    return {"type": "response.completed", "response": {"id": id, "status": "completed", "output": list(output)}}


THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
EMPTY = {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": ""}]}
ANSWER = {**EMPTY, "id": "msg_2", "content": [{"type": "output_text", "text": "42"}]}
THINKING, SILENCE, ANSWERING = (list(item_events(*pair)) for pair in ((0, THOUGHT), (1, EMPTY), (0, ANSWER)))


@pytest.mark.parametrize(
    "first",
    [
        pytest.param([*THINKING[:3], completed("a")], id="never done"),
        pytest.param([*THINKING[:3], *SILENCE[:2], *THINKING[3:], *SILENCE[2:], completed("a")], id="closed late"),
        pytest.param([*THINKING[:2], *SILENCE[:2], *THINKING[2:], *SILENCE[2:], completed("a")], id="message released"),
    ],
)
@pytest.mark.parametrize(
    "retry",
    [
        pytest.param([*ANSWERING, completed("b")], id="empty terminal"),
        pytest.param([completed("b", ANSWER)], id="only terminal"),
        pytest.param([ANSWERING[2], completed("b", ANSWER | {"id": "other"})], id="unannounced"),
        pytest.param([*({**e, "output_index": 0} for e in SILENCE), *ANSWERING, completed("b")], id="reused index"),
        pytest.param([*({k: v for k, v in e.items() if k != "output_index"} for e in ANSWERING), completed("b")]),
    ],
)
async def test_untidy_responses_streams_make_a_tidy_reply(upstream, proxy, first, retry):
    upstream.script(stream(opening("a"), *first), stream(opening("b"), *retry))
    response = await proxy.ask(RESPONSES)
    seen = RESPONSES.read(response)
    assert (seen.id, seen.reasoning, seen.text) == ("a", "Hm.", "42")
    output = events(response.content)[-1]["response"]["output"]
    assert all(part["text"] for item in output for part in item["content"])


STORED = [({"store": True}, {}), ({"previous_response_id": "resp_p"}, {}), ({}, {"store": True})]


@pytest.mark.parametrize("wire", [RESPONSES, RESPONSES_JSON], ids=repr)
@pytest.mark.parametrize("own", ["Be brief.", None])
@pytest.mark.parametrize(("asked", "echoed"), STORED, ids=str)
async def test_a_stored_turn_is_answered_under_the_winners_id(wire, upstream, proxy, asked, echoed, own):
    replies = iter([{"reasoning": "Secret.", "id": "first"}, {"text": "42", "id": "winner"}])
    upstream.respond = lambda request: wire.reply(**next(replies), **echoed, instructions=request.json["instructions"])
    request = wire.request(**asked, instructions=own)

    response = await proxy.ask(wire, request)

    retry = upstream.requests[1].json
    assert retry["instructions"] == "\n\n".join(filter(None, [own, nudge.NUDGE_AS_INSTRUCTION]))
    assert {key: retry[key] for key in request if key != "instructions"} | {"instructions": own} == request
    assert (wire.read(response).id, wire.effort(retry)) == ("winner", None)
    shown = [part["response"] for part in events(response.content) if "response" in part] or [response.json()]
    assert {each["instructions"] for each in shown} == {own}
    assert "Secret" not in response.text


@pytest.mark.parametrize(("asked", "echoed"), [(True, False), (False, True)])
async def test_a_turn_that_either_side_calls_unstored_is_teed(upstream, proxy, asked, echoed):
    upstream.script(RESPONSES.reply("Hm.", id="first", store=echoed), RESPONSES.reply(text="42"))
    response = await proxy.ask(RESPONSES, RESPONSES.request(store=asked, previous_response_id="resp_p"))
    assert (RESPONSES.read(response).id, "instructions" in upstream.requests[1].json) == ("first", False)


async def test_a_stored_nudge_can_go_in_the_input(upstream, serve):
    upstream.script(RESPONSES.reply("Hm."), RESPONSES.reply(text="42"))
    request = RESPONSES.request(store=True)
    await (await serve(stored_nudge="input")).ask(RESPONSES, request)
    assert RESPONSES.added(upstream.requests[1].json, request) == [("assistant", "Hm."), ("user", PLAIN_NUDGE)]


@pytest.mark.parametrize("recovers", [True, False])
@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
async def test_a_slow_retry_is_bridged_by_keep_alives(streamed, upstream, serve, stream_mode, recovers):
    retry, gate = streamed.reply("Again.", "42" if recovers else ""), asyncio.Event()
    retry.before.append(gate)
    upstream.script(streamed.reply("Hm."), retry)
    proxy = await serve(keep_alive=0.05, stream_mode=stream_mode, max_retries=1)
    in_progress = streamed is RESPONSES and stream_mode == "tee"

    async with proxy.open(streamed) as response:
        chunks = response.aiter_raw()
        seen = await read_until(chunks, b'"output":[{' if in_progress else streamed.keep_alive)
        gate.set()
        response._content = seen + b"".join([chunk async for chunk in chunks])

    assert streamed.read(response).text == ("42" if recovers else "")
    if in_progress:
        assert events(seen)[-1]["response"]["output"][0]["content"][0]["text"] == "Hm."


async def test_the_upstreams_own_silence_gets_no_keep_alive(streamed, upstream, serve):
    reply = streamed.reply("Hm. Hm.", "4 2")
    thinking, speaking = (next(at for at, p in enumerate(reply.pieces) if text in p) for text in (b" Hm", b'" 2"'))
    reply.pieces.insert(speaking, 0.2)
    reply.pieces.insert(thinking, 0.2)
    reply.before.append(0.2)
    upstream.script(reply)
    assert (await (await serve(keep_alive=0.02)).ask(streamed)).content == reply.body


async def test_white_space_that_keeps_a_json_reply_alive_gets_through(upstream, serve):
    gates = asyncio.Event(), asyncio.Event()
    retry = CHAT_JSON.reply(text="42")
    retry.before.append(gates[1])
    upstream.script(Reply([b" ", gates[0], CHAT_JSON.reply("Hm.").body]), retry)
    async with (await serve(keep_alive=0.02)).open(CHAT_JSON) as response:
        chunks, seen = response.aiter_raw(), b""
        for gate, marker in zip(gates, (b" ", b"\n"), strict=True):
            seen = await read_until(chunks, marker, seen)
            gate.set()
        seen += b"".join([chunk async for chunk in chunks])
    assert json.loads(seen)["choices"][0]["message"]["content"] == "42"


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("wire", OPENAI_WIRES, ids=repr)
async def test_on_exhausted_error_fails_the_turn_in_a_way_that_is_not_retried(wire, upstream, serve, stream_mode):
    upstream.respond = lambda _: wire.reply("Hm.")
    response = await (await serve(on_exhausted="error", stream_mode=stream_mode)).ask(wire)

    if not wire.streamed or stream_mode == "buffer":
        assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
        assert response.json()["error"]["code"] == "stall_not_recovered"
    elif wire is CHAT:
        assert "gave no answer" in events(response.content)[-1]["error"]["message"]
        assert b'"finish_reason": "stop"' not in response.content and b"[DONE]" not in response.content
    else:
        error, failed = events(response.content)[-2:]
        assert (error["type"], error["code"], error["error"]["type"]) == (
            "error",
            "invalid_prompt",
            "invalid_request_error",
        )
        assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "invalid_prompt")


@pytest.mark.parametrize(
    ("mode", "header", "logged"),
    [
        ("observe", None, ["observed"]),
        ("observe", "recover", ["observed"]),
        ("recover", "Observe", ["observed"]),
        ("recover", "off", []),
        ("recover", "False", []),
        ("off", "observe", []),
    ],
)
async def test_a_lower_mode_changes_nothing_and_no_header_raises_it(wire, upstream, serve, mode, header, logged):
    upstream.script(reply := wire.reply("Hm."))
    proxy = await serve(mode=mode, stream_mode="buffer", on_exhausted="error")

    response = await proxy.ask(wire, headers={"x-unstall": header} if header else {})
    await proxy.http.get("/healthz")

    assert response.content == reply.body
    assert [request.headers.get("x-unstall") for request in upstream.requests] == [header]
    assert [line["outcome"] for line in proxy.lines()] == logged


async def test_a_models_table_can_turn_recovery_on_or_off(upstream, serve):
    upstream.respond = lambda _: CHAT.reply("Hm.")
    proxy = await serve(mode="off", models={"qwen*": {"mode": "recover"}, "qwen-vl*": {"mode": "off"}})
    reports = [CHAT.read(await proxy.ask(CHAT, CHAT.request(model=m))).unstall for m in ("m", "Qwen3", "qwen-vl")]
    assert list(map(bool, reports)) == [False, True, False]
