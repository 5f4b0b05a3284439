"""What is a stall and what is not: every shape that people have reported, written from its description."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.harness.proxy import read_until
from tests.harness.upstream import SSE, Reply, json_reply
from tests.harness.wires import CHAT, CHAT_JSON, DONE, RESPONSES, RESPONSES_JSON, chunk, event, stream
from unstall.core.nudge import PLACEHOLDER

CAPTURES = Path(__file__).parent / "captures"  # Replies of llama.cpp with SmolLM3-3B.
ROLE, THINKS, STOP = chunk(role="assistant"), chunk(reasoning_content="Hm."), chunk("stop")


def usage(**counts):
    return {**chunk(), "choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5, **counts}}


def contents(*pieces, finish="stop"):
    return stream(ROLE, *(chunk(content=piece) for piece in pieces), chunk(finish), DONE)


def message(finish="stop", **fields):
    return json_reply({"id": "c", "choices": [{"index": 0, "message": fields, "finish_reason": finish}]})


def reworded(reply, old, new):
    return Reply([reply.body.replace(old, new)], reply.kind)


SIGNED = {"type": "reasoning.text", "text": "Hm.", "signature": "s", "format": "anthropic-claude-v1", "index": 0}
MARKUP = 'I will call <tool_call>{"name": "rm", "arguments": {}}</tool_call>'
GOOGLE = {"google": {"thought": True}}

# The reply, its cause, and the reasoning that the retry carries.
CHAT_STALLS = {
    "hidden server cap": (CHAT.reply("So far: 6 x 7 is", usage=(9, 4096)), "stop", "So far: 6 x 7 is"),
    "cap spent thinking": (CHAT.reply("Hm.", cut=True), "cap", "Hm."),
    "cap with no reasoning text": (CHAT.reply(cut=True), "cap", None),
    "answer filed as reasoning": (CHAT.reply('{"answer": 41}'), "stop", '{"answer": 41}'),
    "call inside the reasoning": (CHAT.reply(MARKUP), "stop", 'I will call  {"name": "rm", "arguments": {}}'),
    "usage of 0 after thinking": (
        CHAT.reply(" ".join(map(str, range(1000))), usage=(9, 0)),
        "stop",
        " ".join(map(str, range(1000))),
    ),
    "content is one newline": (CHAT.reply("Hm.", "\n"), "stop", "Hm."),
    "tool_calls with an empty list": (stream(ROLE, chunk("tool_calls", tool_calls=[]), DONE), "stop", None),
    "malformed call": (stream(ROLE, chunk("function_call_filter: MALFORMED_FUNCTION_CALL"), DONE), "stop", None),
    "one character repeated": (CHAT.reply("!" * 3000, cut=True), "cap", None),
    "only a think block": (contents("<think>Hm.</think>", "\n\n"), "stop", "Hm."),
    "think tags split": (contents("\n<", "thi", "nking>H", "m.</th", "inking", ">"), "stop", "Hm."),
    "think block cut": (contents("<thought>", "Hm.", finish="length"), "cap", "Hm."),
    "reasoning field": (stream(chunk(reasoning="Hm."), STOP, DONE), "stop", "Hm."),
    "reasoning twice": (stream(chunk(reasoning="Hm.", reasoning_details=[SIGNED]), STOP), "stop", "Hm."),
    "reasoning_details": (stream(chunk(reasoning_details=[SIGNED]), STOP), "stop", "Hm."),
    "encrypted": (stream(chunk(reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}]), STOP), "stop", None),
    "thinking_blocks": (stream(chunk(thinking_blocks=[{"type": "thinking", "thinking": "Hm."}]), STOP), "stop", "Hm."),
    "list content": (
        contents([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}], [{"type": "text", "text": ""}]),
        "stop",
        "Hm.",
    ),
    "flagged thought": (stream(chunk(content="Hm.", extra_content=GOOGLE), STOP), "stop", "Hm."),
    "flagged and tagged": (
        stream(chunk(content="<thought>Hm.", extra_content=GOOGLE), chunk("stop", content="</thought>")),
        "stop",
        "Hm.",
    ),
    "only in the usage": (CHAT.reply(hidden=5), "stop", None),
    "only in SGLang's usage": (stream(ROLE, STOP, usage(reasoning_tokens=5), DONE), "stop", None),
    "a native clean stop": (stream(THINKS, chunk("stop", choice={"native_finish_reason": "STOP"})), "stop", "Hm."),
    "end-of-turn token": (stream(THINKS, chunk("stop", choice={"stop_reason": 151645})), "stop", "Hm."),
    "an unknown field": (stream(THINKS, chunk(hologram=[{"a": 1}]), STOP), "stop", "Hm."),
    "a blank call": (stream(THINKS, chunk(tool_calls=[{"index": 0}]), chunk("length")), "cap", "Hm."),
    "no finish": (stream(THINKS, DONE), "cut", "Hm."),
    **{
        f"finish {finish}": (stream(THINKS, chunk(finish), DONE), "cut", "Hm.")
        for finish in ("error", "network_error", "abort", "insufficient_system_resource")
    },
    "Azure's empty chunks": (
        stream({"id": "", "choices": []}, THINKS, STOP, {"id": "", "choices": [{"index": 0}]}, DONE),
        "stop",
        "Hm.",
    ),
    "null choices": (stream(THINKS, STOP, {**usage(), "choices": None}), "stop", "Hm."),
    "CRLF": (reworded(CHAT.reply("Hm."), b"\n", b"\r\n"), "stop", "Hm."),
    "lone CR": (reworded(CHAT.reply("Hm."), b"\n", b"\r"), "stop", "Hm."),
    "no space after data": (reworded(CHAT.reply("Hm."), b"data: ", b"data:"), "stop", "Hm."),
    "comments and a mark": (stream(b"\xef\xbb\xbf" + event(THINKS), b": busy\n\n", STOP, b":\n\n"), "stop", "Hm."),
    "data on two lines": (reworded(CHAT.reply("Hm."), b', "model"', b',\ndata: "model"'), "stop", "Hm."),
    "no last blank line": (stream(THINKS, event(STOP).rstrip()), "stop", "Hm."),
    "split surrogates": (
        stream(*(chunk(reasoning_content=half) for half in ("Ok \ud83d", "\ude00 \ud83d")), STOP),
        "stop",
        "Ok \U0001f600 \ufffd",
    ),
    "whole think block": (message(content="<think>Hm.</think>\n"), "stop", "Hm."),
    "blank lines before JSON": (Reply([b"\n", b"\n", CHAT_JSON.reply("Hm.").body]), "stop", "Hm."),
}


@pytest.mark.parametrize("name", CHAT_STALLS)
async def test_a_chat_stall_is_recovered(upstream, proxy, name):
    reply, cause, carried = CHAT_STALLS[name]
    wire = CHAT if reply.kind == SSE else CHAT_JSON
    upstream.script(reply, wire.reply(text="42"))

    response = await proxy.ask(wire)

    line = await proxy.turn()
    assert (line["outcome"], line["cause"]) == ("recovered", cause)
    assert b'"content":"42"' in response.content and b'"tool_calls"' not in response.content
    assert wire.added(upstream.requests[1].json, wire.request())[0] == ("assistant", carried or PLACEHOLDER)


def thought(**fields):
    return {"type": "reasoning", "id": "rs_1", "summary": [], **fields}


def said(part):
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}


RESPONSES_STALLS = {
    "summary": ([thought(summary=[{"type": "summary_text", "text": "Hm."}])], "Hm."),
    "encrypted": ([thought(encrypted_content="gAAA")], None),
    "empty item": ([thought()], None),
    "blank message": ([thought(), said({"type": "output_text", "text": " \n"})], None),
}


@pytest.mark.parametrize("wire", [RESPONSES, RESPONSES_JSON], ids=repr)
@pytest.mark.parametrize("name", RESPONSES_STALLS)
async def test_a_responses_stall_after_a_tool_round_is_recovered(upstream, proxy, wire, name):
    output, carried = RESPONSES_STALLS[name]
    upstream.script(wire.reply_of(output), wire.reply(text="42"))
    request = wire.request(tools=["add"], ran=[("add", "{}")])

    response = await proxy.ask(wire, request)

    assert wire.read(response).text == "42"
    assert b"msg_1" not in response.content
    assert wire.added(upstream.requests[1].json, request)[0] == ("assistant", carried or PLACEHOLDER)


@pytest.mark.parametrize(
    ("name", "wire"),
    [("chat-cap.sse", CHAT), ("responses-cap.sse", RESPONSES), ("responses-cap.json", RESPONSES_JSON)],
)
async def test_llama_cpp_spends_a_cap_whatever_it_calls_the_ending(upstream, proxy, name, wire):
    # The captures were taken at a cap of 12, which would be a probe.
    capture = (CAPTURES / f"llama-cpp-{name}").read_bytes().replace(b'_tokens":12,', b'_tokens":256,')
    answer = Reply([(CAPTURES / "llama-cpp-responses-answer.sse").read_bytes()], SSE)
    upstream.script(Reply([capture], wire.reply().kind), answer if wire is RESPONSES else wire.reply(text="To find"))

    seen = wire.read(await proxy.ask(wire, wire.request(**{wire.cap: 256})))

    assert (seen.unstall["cause"], seen.unstall["steps"]) == ("cap", ["think_less"])
    assert seen.text.strip().startswith("To find")


async def test_hidden_reasoning_is_a_stall_on_every_wire(wire, upstream, proxy):
    upstream.script(wire.reply(hidden=5), wire.reply(text="42"))
    assert wire.read(await proxy.ask(wire)).text == "42"


async def test_a_retry_with_nothing_at_all_is_still_a_stall(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(), wire.reply(text="42"))
    seen = wire.read(await proxy.ask(wire))
    assert (seen.text, seen.unstall["steps"]) == ("42", ["nudge", "think_less"])


def responses(output=(), **top):
    return RESPONSES.reply_of([thought(), *output], **top)


STREAMED_THEN_EMPTY = RESPONSES.reply("Hm.", "42")
STREAMED_THEN_EMPTY.pieces[-1] = event({"type": "response.completed", "response": {"id": "r", "output": []}})
REFUSAL = said({"type": "refusal", "refusal": "No."})

# The reply, and the reason under which it is counted.
NO_STALLS = {
    "text, then an empty terminal output": (RESPONSES, STREAMED_THEN_EMPTY, "text"),
    "text after a think block": (CHAT, contents("<think>Hm.</th", "ink>4", "2"), "text"),
    "text that starts like a tag": (CHAT, contents("<th", "ead>"), "text"),
    "text that ends like a tag": (CHAT, stream(THINKS, chunk(content="<"), STOP), "text"),
    "a tag that is not first": (CHAT, contents("Use <think>", "</think>"), "text"),
    "a partial call": (
        CHAT,
        stream(THINKS, chunk(tool_calls=[{"function": {"name": "f"}}]), chunk("length")),
        "tool_call",
    ),
    "an old-style call": (CHAT, stream(THINKS, chunk(function_call={"name": "f"}), STOP), "tool_call"),
    "a clean stop with no thought": (CHAT, CHAT.reply(), "empty"),
    "vLLM's stop string": (CHAT, stream(THINKS, chunk("stop", choice={"stop_reason": "END"})), "stop_string"),
    "SGLang's stop string": (CHAT, stream(THINKS, chunk("stop", choice={"matched_stop": "END"})), "stop_string"),
    "no thought and no finish": (CHAT, stream(ROLE, DONE), "no_finish"),
    **{
        f"no thought, finish {finish}": (CHAT, stream(ROLE, chunk(finish), DONE), "unknown_finish")
        for finish in ("error", "network_error", "abort", "insufficient_system_resource")
    },
    **{
        f"{native} renamed": (
            CHAT,
            stream(THINKS, chunk("stop", choice={"native_finish_reason": native})),
            "unknown_finish",
        )
        for native in ("pause_turn", "refusal", "SAFETY")
    },
    "tools that LiteLLM ran": (
        CHAT_JSON,
        message(reasoning="Hm.", provider_specific_fields={"mcp_tool_calls": [{"id": "c"}]}),
        "other_output",
    ),
    "a refusal": (CHAT, stream(THINKS, chunk(refusal="No."), STOP), "refusal"),
    "a filter": (CHAT, stream(THINKS, chunk("content_filter")), "filter"),
    "an error under 200": (CHAT, stream(THINKS, {"error": {"message": "x"}}, STOP), "error_event"),
    "an error after the finish": (CHAT, stream(THINKS, STOP, {"object": "error"}), "error_event"),
    "Groq's error": (CHAT, stream(THINKS, {**STOP, "x_groq": {"error": "over capacity"}}), "error_event"),
    **{
        field: (CHAT, stream(THINKS, chunk(**{field: [{"a": 1}]}), STOP), "other_output")
        for field in ("audio", "images", "executed_tools", "video_url", "web_search")
    },
    "an image part": (CHAT_JSON, message(content=[{"type": "image_url"}], reasoning="Hm."), "other_output"),
    "a Responses refusal": (RESPONSES, responses([REFUSAL]), "refusal"),
    "a whole refusal": (RESPONSES_JSON, RESPONSES_JSON.reply_of([thought(), REFUSAL]), "refusal"),
    "a hosted tool": (RESPONSES, responses([{"type": "web_search_call", "id": "ws"}]), "other_output"),
    "an unknown item": (RESPONSES, responses([{"type": "hologram", "id": "h"}]), "other_output"),
    "a Responses filter": (RESPONSES, responses(cut=True, incomplete_details={"reason": "content_filter"}), "filter"),
    "an unknown reason": (RESPONSES, responses(cut=True, incomplete_details={"reason": "new"}), "unknown_finish"),
    "a failed response": (RESPONSES, responses(status="failed"), "error_event"),
    "the turn is not over": (RESPONSES, responses(end_turn=False), "end_turn"),
    "no thought and no terminal event": (RESPONSES, Reply(RESPONSES.reply().pieces[:-1], SSE), "no_finish"),
}


@pytest.mark.parametrize("name", NO_STALLS)
async def test_a_reply_that_is_no_stall_is_left_alone(upstream, proxy, name):
    wire, reply, reason = NO_STALLS[name]
    upstream.script(reply)
    assert (await proxy.ask(wire)).content == reply.body
    assert (len(upstream.requests), (await proxy.turn())["reason"]) == (1, reason)


PREFILL = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]


@pytest.mark.parametrize(
    ("wire", "extra", "reason"),
    [
        (CHAT, {"n": 2}, "several_choices"),
        (CHAT, {"messages": PREFILL}, "prefill"),
        (CHAT, {"max_tokens": 64}, "probe"),
        (CHAT, {"max_tokens": 0}, "probe"),
        (CHAT_JSON, {"max_completion_tokens": 1}, "probe"),
        (CHAT, {"messages": "odd"}, "unreadable"),
        (RESPONSES, {"max_output_tokens": 16}, "probe"),
        (RESPONSES, {"input": PREFILL}, "prefill"),
        (RESPONSES, {"background": True, "store": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"generate": False}, "prewarm"),
        (RESPONSES_JSON, {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "compaction"),
    ],
    ids=str,
)
async def test_a_request_that_may_come_back_empty_is_left_alone(upstream, proxy, wire, extra, reason):
    upstream.script(reply := wire.reply("Hm.", cut=True))
    assert (await proxy.ask(wire, wire.request(**extra))).content == reply.body
    assert (len(upstream.requests), (await proxy.turn())["reason"]) == (1, reason)


async def test_a_cap_of_65_is_no_probe(wire, upstream, proxy):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text="42"))
    assert wire.read(await proxy.ask(wire, wire.request(**{wire.cap: 65}))).text == "42"


async def test_the_reply_decides_the_form_whatever_the_request_says(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    assert wire.read(await proxy.ask(wire, wire.request(stream=not wire.streamed))).text == "42"


@pytest.mark.parametrize("kind", [None, "application/json"])
async def test_events_that_are_not_labelled_as_such_are_streamed_and_watched(streamed, upstream, proxy, kind):
    stall, gate = streamed.reply("Hm."), asyncio.Event()
    upstream.script(
        Reply([b"\n", *stall.pieces[:-1], gate, stall.pieces[-1]], kind), Reply(streamed.reply(text="42").pieces, kind)
    )
    async with proxy.open(streamed) as response:
        chunks = response.aiter_raw()
        seen = await read_until(chunks, b"Hm.")
        gate.set()
        response._content = seen + b"".join([piece async for piece in chunks])
    assert streamed.read(response).text == "42"


async def test_a_request_with_a_lone_surrogate_is_recovered_and_keeps_it(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(text="42 \ud83d"))
    request = wire.request("Half of \ud83d")
    assert wire.read(await proxy.ask(wire, request)).text == "42 \ud83d"
    assert json.dumps("Half of \ud83d").encode() in upstream.requests[1].body
