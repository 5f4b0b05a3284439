"""What is particular to Anthropic Messages. The tests that take `wire` cover what it shares with the other APIs."""

import json
from pathlib import Path

import pytest

from tests.harness import claude
from tests.harness.upstream import CUT, HANG, JSON, SSE, Reply, json_reply
from tests.harness.wires import MESSAGES, MESSAGES_JSON, USAGE, block_events, events, stream
from unstall.core import nudge

both_modes = pytest.mark.parametrize("stream_mode", ["tee", "buffer"])

THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": ""}
REDACTED = {"type": "redacted_thinking", "data": "c2VjcmV0"}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "run", "input": {"a": 1}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
CLEAR_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
LIKE_CLAUDE_CODE = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "thinking": {"type": "adaptive", "display": "summarized"},
    "output_config": {"effort": "max"},
    "context_management": {"edits": [CLEAR_THINKING]},
}


@pytest.fixture(params=[MESSAGES, MESSAGES_JSON], ids=repr)
def wire(request):
    return request.param


def text(words):
    return {"type": "text", "text": words}


def play_claude(upstream, *moves):
    """A move is the options of a signed reply, or a function of the request. Returns the list of its complaints."""
    script, refused = iter(moves), []

    def respond(request):
        if complaint := claude.complaint(request.json):
            refused.append(complaint)
            return claude.error(complaint)
        move = next(script)
        return move(request.json) if callable(move) else claude.signed_reply(request.json, **move)

    upstream.respond = respond
    return refused


def retries(upstream):
    return [request.json for request in upstream.requests[1:]]


STALLS = {
    "a spent cap": ([THOUGHT], "max_tokens", USAGE, "cap"),
    "a spent cap with no block": ([], "max_tokens", USAGE, "cap"),
    "only thinking": ([THOUGHT], "end_turn", USAGE, "stop"),
    "only redacted thinking": ([REDACTED], "end_turn", USAGE, "stop"),
    "thinking that only the usage tells of": (
        [],
        "end_turn",
        USAGE | {"output_tokens_details": {"thinking_tokens": 4}},
        "stop",
    ),
    "a call that is not there": ([THOUGHT], "tool_use", USAGE, "stop"),
    "a call with no name": ([CALL | {"name": ""}], "tool_use", USAGE, "stop"),
    "blank text": ([THOUGHT, text("\n\n")], "end_turn", USAGE, "stop"),
    "a leftover tag": ([THOUGHT, text("</think>\n")], "end_turn", USAGE, "stop"),
    "no search that ran": ([THOUGHT], "end_turn", USAGE | {"server_tool_use": {"web_search_requests": 0}}, "stop"),
}


@both_modes
@pytest.mark.parametrize("name", STALLS)
async def test_a_stall_becomes_its_own_thinking_and_the_winners_blocks(wire, upstream, serve, name, stream_mode):
    content, reason, usage, cause = STALLS[name]
    winner = [text(""), THOUGHT | {"thinking": "Nudged."}, REDACTED, text("42"), text("\n"), CALL]
    upstream.script(wire.reply_of(content, reason, usage=usage, id="first"), wire.reply_of(winner, "tool_use"))
    message = wire.message(await (await serve(stream_mode=stream_mode)).ask(wire))
    thinking = [block for block in content if block["type"] in claude.THINKING]
    assert message["content"] == [*thinking, text("42"), CALL]
    assert (message["id"], message["stop_reason"], message["unstall"]["cause"]) == ("first", "tool_use", cause)


async def test_a_real_stall_from_llama_cpp_is_recovered(wire, upstream, proxy):
    name, kind = ("sse", SSE) if wire.streamed else ("json", JSON)
    real = (Path(__file__).parent / "captures" / f"llama-cpp-messages-cap.{name}").read_bytes()
    upstream.script(Reply([real], kind), wire.reply(text="42"))
    seen = wire.read(await proxy.ask(wire))
    assert (seen.reasoning[:5], seen.text, seen.unstall["billed_usage"]["input_tokens"]) == ("\nOkay", "42", 290)


NO_STALLS = {
    **{reason: ([THOUGHT], reason, {}, "unknown_finish") for reason in ("pause_turn", "compaction", "novel", None)},
    "a full context": ([THOUGHT], "model_context_window_exceeded", {}, "unknown_finish"),
    "a refusal": ([THOUGHT], "refusal", {}, "refusal"),
    "a stop string": ([THOUGHT], "stop_sequence", {}, "stop_string"),
    "a server's tool": ([THOUGHT, SEARCH], "end_turn", {}, "other_output"),
    "an unknown block": ([THOUGHT, {"type": "fallback"}], "end_turn", {}, "other_output"),
    "a search in the usage": ([THOUGHT], "end_turn", {"server_tool_use": {"web_search_requests": 1}}, "other_output"),
    "nothing, in plain chat": ([], "end_turn", {}, "empty"),
}


@pytest.mark.parametrize("name", NO_STALLS, ids=str)
async def test_what_is_no_stall_passes_unchanged(wire, upstream, proxy, name):
    content, reason, usage, logged = NO_STALLS[name]
    upstream.script(reply := wire.reply_of(content, reason, usage=USAGE | usage))
    assert (await proxy.ask(wire)).content == reply.body
    assert (len(upstream.requests), (await proxy.turn())["reason"]) == (1, logged)


USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Mind the time."}


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"max_tokens": 1}, "probe"),
        ({"max_tokens": 64}, "probe"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"resumption": {"type": "enabled"}}, "resumption"),
        ({"compaction": {}}, "compaction"),
        ({"fallback_credit_token": "t"}, "fallback_credit_token"),
        ({"messages": [USER, {"role": "assistant", "content": "So"}, SYSTEM]}, "prefill"),
        ({"resumption": {"type": "disabled"}, "thread": None}, None),
    ],
    ids=str,
)
async def test_some_requests_are_never_retried(wire, upstream, proxy, extra, reason):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text="42"))
    await proxy.ask(wire, wire.request(**extra))
    assert (len(upstream.requests), (await proxy.turn()).get("reason")) == (1 if reason else 2, reason)


@pytest.mark.parametrize(
    ("path", "watched"),
    [
        ("/messages", True),
        ("/v1/messages?beta=true", True),
        ("/anthropic/v1/messages", True),
        ("/v1/messages/count_tokens", False),
        ("/v1/messages/batches", False),
        ("/v1/threads/t/messages", False),
    ],
)
async def test_only_turns_are_watched(wire, upstream, proxy, path, watched):
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    await proxy.http.post(path, json=wire.request())
    assert len(upstream.requests) == 1 + watched


@pytest.mark.parametrize("base", ["/to/named", "/gateway/anthropic"])
async def test_the_ai_sdk_is_watched_whatever_its_base_url_ends_in(wire, upstream, serve, base):
    proxy = await serve(upstreams={"named": {"url": f"{upstream.origin}/v1"}})
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    reply = await proxy.http.post(f"{base}/messages", json=wire.request(), headers={"anthropic-version": "2023-06-01"})
    assert wire.read(reply).text == "42"


@both_modes
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("cut", [False, True])
async def test_the_turn_after_a_recovery_passes_the_signature_check(wire, upstream, serve, stream_mode, hidden, cut):
    stall = {"reasoning": "Secret.", "hidden": hidden, "cut": cut}
    moves = [stall, {"reasoning": "Nudged."}, {"reasoning": "Nudged.", "calls": [("run", "{}")]}, {"text": "Done."}]
    refused = play_claude(upstream, *moves)
    proxy, request = await serve(stream_mode=stream_mode), wire.request(tools=["run"], **LIKE_CLAUDE_CODE)
    request["messages"].append(SYSTEM)

    thought, call = wire.message(await proxy.ask(wire, request))["content"]

    for retry in retries(upstream):
        said, nudged = retry["messages"][len(request["messages"]) :]
        assert said["content"] == [thought, text(nudge.PLACEHOLDER)] and "Secret" not in nudged["content"]
        assert retry["system"] == request["system"] and "Nudged" not in json.dumps(retry)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "ok"}
    request["messages"] += [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
    assert (wire.read(await proxy.ask(wire, request)).text, refused) == ("Done.", [])


async def test_the_signature_check_refuses_thinking_from_after_a_nudge(wire):
    request = wire.request()
    nudged = request | {"messages": [*request["messages"], {"role": "assistant", "content": "Hm."}, USER]}
    content = json.loads(claude.signed_reply(nudged | {"stream": False}, "So.", "42").body)["content"]
    request["messages"] += [{"role": "assistant", "content": content}, USER]
    assert "Invalid `signature`" in claude.complaint(request)


async def test_claude_thinks_less_by_effort_first_and_then_by_a_bare_switch(wire, upstream, serve):
    stall = {"reasoning": "Hm.", "cut": True}
    rejects = lambda body: claude.error("thinking.type.disabled is not supported for this model")  # noqa: E731
    refused = play_claude(upstream, stall, stall, rejects, {"text": "42"})
    assert wire.read(await (await serve()).ask(wire, wire.request(**LIKE_CLAUDE_CODE))).text == "42"
    assert not refused
    assert [(r["thinking"], r.get("output_config"), r.get("context_management")) for r in retries(upstream)] == [
        (LIKE_CLAUDE_CODE["thinking"], {"effort": "low"}, {"edits": [CLEAR_THINKING]}),
        ({"type": "disabled"}, None, None),
        ({"type": "between_tools"}, None, None),
    ]


async def test_an_effort_on_a_system_message_is_lowered_the_same_way_which_keeps_the_cache(wire, upstream, proxy):
    refused = play_claude(upstream, {"reasoning": "Hm.", "cut": True}, {"text": "42"})
    request = wire.request(messages=[USER, SYSTEM | {"output_config": {"effort": "high"}}])
    assert (wire.read(await proxy.ask(wire, request)).text, refused) == ("42", [])
    (retry,) = retries(upstream)
    assert retry | {"messages": retry["messages"][:2]} == request
    assert retry["messages"][3] == {"role": "system", "content": [], "output_config": {"effort": "low"}}


async def test_an_instruction_that_the_nudge_would_clear_is_said_again(wire, upstream, proxy):
    refused = play_claude(upstream, {"reasoning": "Hm."}, {"text": "42"})
    passing = {"role": "system", "clear_at": "next_user_message", "content": [text("Do not deploy.")]}
    await proxy.ask(wire, wire.request(messages=[USER, passing]))
    assert (retries(upstream)[0]["messages"][-1], refused) == (passing, [])


@pytest.mark.parametrize(("signature", "template_switch"), [("", True), ("0f" * 16, False)])
async def test_other_servers_get_the_thinking_as_text_and_their_own_switch(
    wire, upstream, proxy, signature, template_switch
):
    upstream.script(wire.reply_of([THOUGHT | {"signature": signature}], "max_tokens"), wire.reply(text="42"))
    await proxy.ask(wire)
    (retry,) = retries(upstream)
    assert (retry["messages"][1]["content"], retry["thinking"]) == ([text("Hm.")], {"type": "disabled"})
    assert retry.get("chat_template_kwargs") == ({"enable_thinking": False} if template_switch else None)


NOT_CLAUDE = [
    {"model": "Qwen3.5-27B-Claude-4.6-Opus-Reasoning-Distilled"},
    {"model": "anthropic/glm-5"},
    {"model": "claude-sonnet-5", "id": "chatcmpl-S48yx00lOYfIdvEHX258UEoZIELkK27e"},
]


@pytest.mark.parametrize("fields", NOT_CLAUDE, ids=lambda fields: fields["model"])
async def test_a_model_that_is_only_named_after_claude_is_asked_as_any_other(wire, upstream, proxy, fields):
    upstream.script(wire.reply_of([THOUGHT], "max_tokens", **fields), wire.reply(text="42"))
    await proxy.ask(wire)
    (retry,) = retries(upstream)
    assert retry["messages"][1]["content"] == [text("Hm.")]
    assert retry["chat_template_kwargs"] == {"enable_thinking": False}


async def test_claudes_thinking_is_not_carried_as_text_even_if_it_is_unsigned(wire, upstream, proxy):
    upstream.script(wire.reply("Secret.", cut=True, model="claude-opus-5"), wire.reply(text="42"))
    assert wire.read(await proxy.ask(wire)).text == "42"
    assert b"Secret" not in upstream.requests[1].body


@pytest.mark.parametrize("refusal", ["Invalid `signature` in `thinking` block", "prompt is too long"])
async def test_a_refused_block_is_left_out_of_the_next_try(wire, upstream, proxy, refusal):
    play_claude(upstream, {"reasoning": "Hm."}, lambda body: claude.error(refusal), {"text": "42"})
    assert wire.read(await proxy.ask(wire)).text == "42"
    assert [len(retry["messages"][1]["content"]) for retry in retries(upstream)] == [2, 1]


async def test_a_retry_that_refuses_ends_the_recovery(wire, upstream, proxy):
    play_claude(upstream, {"reasoning": "Hm."}, lambda body: wire.reply_of([], "refusal"))
    message = wire.message(await proxy.ask(wire))
    assert (message["stop_reason"], message["unstall"]["reason"], len(upstream.requests)) == ("end_turn", "refusal", 2)


async def test_an_empty_turn_after_a_tool_gets_a_nudge_at_once(wire, upstream, proxy):
    refused = play_claude(upstream, {}, {"reasoning": "Nudged.", "text": "Done."})
    message = wire.message(await proxy.ask(wire, wire.request(tools=["run"], ran=[("run", "{}")])))
    assert (message["content"], message["unstall"]["steps"], refused) == ([text("Done.")], ["nudge"], [])


@pytest.mark.parametrize(("model", "thinking"), [("deepseek-v4", [THOUGHT | {"thinking": ""}]), ("m", [])])
async def test_a_call_gets_thinking_before_it_where_the_next_turn_needs_that(wire, upstream, proxy, model, thinking):
    upstream.script(wire.reply_of([], model=model), wire.reply_of([THOUGHT, CALL], "tool_use"))
    assert wire.message(await proxy.ask(wire, wire.request(tools=["run"])))["content"] == [*thinking, CALL]


@both_modes
async def test_the_ending_is_the_winners_with_attempt_1s_input_counts(wire, upstream, serve, stream_mode):
    first = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300, "output_tokens": 50}
    second = {"input_tokens": 70, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 321, "output_tokens": 7}
    verdicts = {"safeguard_results": [{"tool_use_id": "toolu_1", "verdict": "allow"}]}
    winner = wire.reply_of([CALL], "tool_use", usage=second, ending=verdicts | {"usage": second})
    upstream.script(wire.reply_of([THOUGHT], usage=first), winner)
    message = wire.message(await (await serve(stream_mode=stream_mode)).ask(wire, wire.request(tools=["run"])))
    assert message["usage"] == first | {"output_tokens": 57}
    assert message["safeguard_results"] == verdicts["safeguard_results"]
    assert message["unstall"]["billed_usage"] == {"input_tokens": 712, "output_tokens": 57, "total_tokens": 769}


async def test_a_retry_whose_server_tool_paused_reaches_the_client(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply_of([SEARCH], "pause_turn"))
    message = wire.message(await proxy.ask(wire, wire.request(tools=["web_search"])))
    assert (message["content"], message["stop_reason"]) == ([THOUGHT, SEARCH], "pause_turn")


async def test_a_summary_that_was_made_with_the_nudge_never_reaches_the_client(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply_of([{"type": "compaction", "content": "Summary."}, text("42")]))
    message = wire.message(await proxy.ask(wire))
    assert (message["content"], message["unstall"]["reason"]) == ([THOUGHT], "compaction")


async def test_a_signature_that_comes_twice_is_kept_once(upstream, serve):
    start, *rest = block_events(0, thought := THOUGHT | {"signature": "s"})
    start["content_block"]["signature"] = "s"
    upstream.script(stream(opening(), start, *rest, *ending()), MESSAGES.reply(text="42"))
    assert MESSAGES.message(await (await serve(stream_mode="buffer")).ask(MESSAGES))["content"][0] == thought


async def test_a_retry_with_text_and_no_call_does_not_say_tool_use(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply_of([text("42")], "tool_use"))
    assert wire.message(await proxy.ask(wire))["stop_reason"] == "end_turn"


@both_modes
async def test_on_exhausted_error_takes_a_form_that_no_client_retries(wire, upstream, serve, stream_mode):
    upstream.respond = lambda _: wire.reply("Hm.", "\n")
    response = await (await serve(on_exhausted="error", stream_mode=stream_mode)).ask(wire)
    if wire.streamed and stream_mode == "tee":
        *_, closed, body = events(response.content)
        assert closed == {"type": "content_block_stop", "index": 0} and b"\nevent: error\n" in response.content
    else:
        body = response.json()
        assert (response.status_code, response.headers["x-should-retry"]) == (424, "false")
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")


async def test_our_error_on_a_path_that_is_only_relayed_has_this_apis_shape(wire, serve, upstream):
    upstream.script(json_reply({}, before=[CUT]))
    headers = {"anthropic-version": "2023-06-01"}
    body = (await (await serve()).http.post("/v1/messages/count_tokens", json=wire.request(), headers=headers)).json()
    assert (body["type"], body["error"]["type"]) == ("error", "api_error")


def opening(**fields):
    return events(MESSAGES.reply_of([], **fields).body)[0]


def ending(reason="end_turn"):
    return events(MESSAGES.reply_of([], reason).body)[1:]


@both_modes
async def test_llama_cpp_closes_its_thinking_only_after_the_text(upstream, serve, stream_mode):
    def interleaved(words):
        (*thought, signature, closed), (*said, done) = block_events(0, THOUGHT), block_events(1, text(words))
        return stream(opening(), *thought, *said, signature, closed, done, *ending())

    upstream.script(interleaved("\n"), interleaved("It is 42."))
    message = MESSAGES.message(await (await serve(stream_mode=stream_mode)).ask(MESSAGES))
    assert message["content"] == [THOUGHT, text("It is 42.")]


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
BREAKS = {"a reset": [CUT], "no ending": [], "an overload": [OVERLOADED], "a silence": [HANG]}
IN_MID_THOUGHT = list(block_events(0, THOUGHT))[:-2]


@pytest.mark.parametrize("how", BREAKS)
async def test_a_cut_thought_is_closed_and_keeps_its_input_counts(upstream, serve, how):
    upstream.script(stream(opening(), *IN_MID_THOUGHT, *BREAKS[how]), MESSAGES.reply(text="42", usage=(99, 3)))
    message = MESSAGES.message(await (await serve(idle_timeout=0.05)).ask(MESSAGES))
    assert (message["content"], message["usage"]["input_tokens"]) == ([THOUGHT, text("42")], 10)
    assert (message["unstall"]["cause"], message["unstall"]["unmetered"]) == ("cut", 1)


SIGNED_BEFORE = [USER, {"role": "assistant", "content": [REDACTED, text("Hello")]}, USER]
SIGNS_OF_CLAUDE = {
    "the model": ({"model": "anthropic/claude-opus-5"}, {}),
    "the id": ({"id": "msg_01XFDUDYJgAACzvnptvVoYEL"}, {}),
    "the history": ({}, {"messages": SIGNED_BEFORE}),
}


@pytest.mark.parametrize("sign", SIGNS_OF_CLAUDE)
async def test_thinking_that_the_client_has_and_that_will_never_be_signed_is_not_passed_off_as_whole(
    upstream, proxy, sign
):
    fields, extra = SIGNS_OF_CLAUDE[sign]
    upstream.script(reply := stream(opening(**fields), *IN_MID_THOUGHT, OVERLOADED))
    assert (await proxy.ask(MESSAGES, MESSAGES.request(**extra))).content == reply.body
    assert len(upstream.requests) == 1


async def test_claude_is_not_interrupted_before_it_signs(upstream, proxy):
    reply = MESSAGES.reply("Let me check that again. " * 400, "42", model="claude-opus-5")
    upstream.script(reply)
    assert (await proxy.ask(MESSAGES)).content == reply.body


async def test_a_buffered_cut_is_sent_again_and_the_reply_has_thinking_that_is_signed(upstream, serve):
    cut = stream(opening(model="claude-opus-5"), *IN_MID_THOUGHT, OVERLOADED)
    play_claude(upstream, lambda body: cut, {"reasoning": "Afresh.", "text": "42"})
    request = MESSAGES.request()
    content = MESSAGES.message(await (await serve(stream_mode="buffer")).ask(MESSAGES, request))["content"]
    request["messages"] += [{"role": "assistant", "content": content}, USER]
    assert (content[0]["thinking"], claude.complaint(request)) == ("Afresh.", None)
