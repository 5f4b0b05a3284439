"""The harm that retries have done elsewhere, and what keeps ours from doing it."""

import pytest

from tests.harness.upstream import CUT, json_reply, refusal
from tests.harness.wires import (
    CHAT,
    CHAT_JSON,
    DONE,
    NUDGES,
    OPENAI_WIRES,
    RESPONSES,
    RESPONSES_JSON,
    chunk,
    events,
    stream,
)
from unstall.core.carry import defused
from unstall.core.nudge import CORRECTIONS

SEND = ("send", '{"to": "ann", "text": "hi"}')
SCHEMA = {"type": "object", "required": ["answer"]}
TOOLS = {"tools": ["send", "look"]}
WRITTEN = [
    '<tool_call>\n{"name": "send", "arguments": {"to": "ann"}}\n</tool_call>',
    'Here it is:\n```json\n{\n  "name": "send",\n  "arguments": {"to": "ann"}\n}\n```',
    '{"arguments": {"to": "ann"}, "name": "send"}',
    "<function=send>\n<parameter=to>ann</parameter>",
    '<invoke name="send">',
    'Calling:\nsend(to="ann")',
    '[TOOL_CALLS]send{"to": "ann"}',
    'I called send with {"to": "ann"}',
    "commentary to=functions.send json{}",
]
STDIN, WRITTEN_STDIN = "write_stdin", 'write_stdin(chars="y")'

# The request, a retry that fails a check, the check, and a retry that passes.
FAULTS = [
    ({**TOOLS, "ran": [SEND]}, {"calls": [("send", '{"text":"hi","to":"ann"}')]}, "repeated_call", {"text": "Sent."}),
    (
        {**TOOLS, "ran": [SEND, ("look", "{}")]},
        {"calls": [("look", "[]"), SEND]},
        "bad_arguments",
        {"calls": [("look", '{"a": 1}')]},
    ),
    (
        {**TOOLS, "ran": [SEND, ("look", "{}")]},
        {"calls": [SEND]},
        "repeated_call",
        {"calls": [("send", '{"to": "bo"}')]},
    ),
    (TOOLS, {"calls": [("send", '{"to": "an')]}, "bad_arguments", {"calls": [SEND]}),
    (TOOLS, {"calls": [("send", "")], "cut": True}, "cut_off", {"calls": [SEND]}),
    ({**TOOLS, "force": "required"}, {"text": "I would send."}, "missing_call", {"calls": [SEND]}),
    ({**TOOLS, "force": "send"}, {"calls": [("look", "{}")]}, "missing_call", {"calls": [SEND]}),
    ({"schema": SCHEMA}, {"text": 'Sure! {"answer": 1}'}, "bad_format", {"text": '{"answer": 42}'}),
    ({"schema": SCHEMA}, {"text": '{"other": 1}'}, "bad_format", {"text": '{"answer": 42}'}),
    *((TOOLS, {"text": text}, "call_as_text", {"calls": [SEND]}) for text in WRITTEN),
    *(
        (TOOLS, {"text": text}, "other_role", {"calls": [SEND]})
        for text in ("user\nWhat is the branch?", '{"sent": true}\n</tool_response>', "<tool_result>It was sent.")
    ),
    ({**TOOLS, "ran": [SEND]}, {"text": WRITTEN[1]}, "repeat_as_text", {"text": "Sent."}),
    ({**TOOLS, "ran": [("look", "{}")]}, {"text": WRITTEN[1]}, "call_as_text", {"calls": [SEND]}),
    (
        {"tools": ["read"], "ran": [("read", "{}")]},
        {"text": 'read(path="b")'},
        "call_as_text",
        {"calls": [("read", "{}")]},
    ),
    *(
        (
            {"tools": [STDIN], "ran": [(STDIN, ran)]},
            {"text": WRITTEN_STDIN},
            fault,
            {"calls": [(STDIN, '{"chars": "n"}')]},
        )
        for ran, fault in (('{"chars": "y"}', "repeat_as_text"), ('{"chars": ""}', "call_as_text"))
    ),
]


@pytest.mark.parametrize(("asked", "bad", "fault", "good"), FAULTS, ids=[f"{n}-{f[2]}" for n, f in enumerate(FAULTS)])
async def test_a_retry_that_fails_a_check_leaves_no_trace_and_is_corrected(
    wire, upstream, proxy, asked, bad, fault, good
):
    upstream.script(wire.reply("Hm."), wire.reply("REJECTED", **bad), wire.reply(**good))
    request = wire.request(**asked)

    response = await proxy.ask(wire, request)

    seen = wire.read(response)
    assert (seen.text, seen.calls) == (good.get("text", ""), good.get("calls", []))
    assert seen.unstall["steps"] == ["nudge", "nudge"] and "REJECTED" not in response.text
    (role, shown), correction = wire.added(upstream.requests[2].json, request)[2:]
    assert (role, correction) == ("assistant", ("user", CORRECTIONS[fault]))
    assert (bad["calls"][0][0] if "calls" in bad else bad["text"].partition("\n</")[0][-8:]) in shown


async def test_a_bot_that_has_sent_its_answer_never_sends_it_again(wire, upstream, serve):
    upstream.script(wire.reply("Done."), *[wire.reply(calls=[SEND])] * 5)
    seen = wire.read(await (await serve(max_retries=5)).ask(wire, wire.request(**TOOLS, ran=[SEND])))
    assert (seen.calls, seen.unstall["outcome"], seen.unstall["reason"]) == ([], "exhausted", "repeated_call")


@pytest.mark.parametrize(
    "text",
    [
        "I used `send` to tell her.",
        "Call send(fd) in C.",
        "user ann has it. The template puts results in <tool_response></tool_response> tags.",
        '```python\nsend(to="ann")\n```',
        '{"name": "other", "arguments": 1}',
    ],
)
async def test_text_that_only_mentions_a_tool_passes(upstream, proxy, text):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text=text))
    assert CHAT.read(await proxy.ask(CHAT, CHAT.request(**TOOLS))).text == text


@pytest.mark.parametrize(
    ("call", "settings", "repeats"),
    [
        (("read", '{"path": "a"}'), {}, True),
        (("write_stdin", '{"chars": ""}'), {}, True),
        (("write_stdin", '{"chars": "y"}'), {}, False),
        (("poll_job", "{}"), {"repeatable_tools": ["poll_*"]}, True),
        (("read", '{"path": "a"}'), {"repeatable_tools": []}, False),
    ],
)
async def test_only_a_repeatable_tool_may_be_called_again(wire, upstream, serve, call, settings, repeats):
    upstream.script(wire.reply("Hm."), wire.reply(calls=[call]))
    proxy = await serve(max_retries=1, **settings)
    assert wire.read(await proxy.ask(wire, wire.request(tools=[call[0]], ran=[call]))).calls == [call] * repeats


async def test_words_before_a_call_are_not_taken_for_structured_output(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(text="Let me look.", calls=[("look", "{}")]))
    assert wire.read(await proxy.ask(wire, wire.request(**TOOLS, schema=SCHEMA))).calls == [("look", "{}")]


async def test_a_retry_whose_call_got_lost_is_corrected(upstream, proxy):
    lost = stream(chunk("function_call_filter: MALFORMED_FUNCTION_CALL", content="Sending."))
    upstream.script(CHAT.reply("Hm."), lost, CHAT.reply(calls=[SEND]))
    seen = CHAT.read(await proxy.ask(CHAT, CHAT.request(**TOOLS)))
    assert (seen.text, seen.calls) == ("", [SEND])


async def test_an_older_round_is_not_taken_for_a_last_one_that_is_only_referred_to(upstream, serve):
    request = RESPONSES.request(**TOOLS, ran=[("look", "{}")])
    request["input"][2:] = [{"type": "item_reference", "id": "fc_2"}, {"type": "function_call_output", "call_id": "c2"}]
    upstream.script(RESPONSES.reply("Hm."), RESPONSES.reply(calls=[SEND]))
    seen = RESPONSES.read(await (await serve(max_retries=1)).ask(RESPONSES, request))
    assert (seen.calls, seen.unstall["reason"]) == ([], "unchecked_call")


async def test_a_call_of_an_earlier_turn_may_be_made_again(wire, upstream, proxy):
    request = wire.request(**TOOLS, ran=[SEND])
    history = request.get("messages") or request["input"]
    history += [{"role": "assistant", "content": "Sent."}, {"role": "user", "content": "Once more."}]
    upstream.script(wire.reply("Hm."), wire.reply(calls=[SEND]))
    assert wire.read(await proxy.ask(wire, request)).calls == [SEND]


@pytest.mark.parametrize(("ran", "attempts"), [("send_mail", 1), ("look", 2)])
async def test_silence_after_a_named_tool_is_the_reply(wire, upstream, serve, ran, attempts):
    upstream.script(wire.reply("Nothing to add."), wire.reply(text="42"))
    await (await serve(silent_after_tools=["send_*"])).ask(wire, wire.request(tools=[ran], ran=[(ran, "{}")]))
    assert len(upstream.requests) == attempts


CONTINUED = RESPONSES.request(
    **TOOLS, previous_response_id="resp_p", input=[{"type": "function_call_output", "call_id": "c", "output": "ok"}]
)


@pytest.mark.parametrize(
    ("stored", "calls"),
    [
        (RESPONSES_JSON.reply(calls=[SEND]), []),
        (RESPONSES_JSON.reply(calls=[("look", "{}")]), [SEND]),
        (refusal("Not found", 404), []),
    ],
)
@pytest.mark.parametrize("tail", [[], [CUT]])
async def test_the_last_round_of_a_stored_turn_is_fetched_before_a_call_may_pass(upstream, serve, stored, calls, tail):
    upstream.script(RESPONSES.reply("Hm."), stream(*RESPONSES.reply(calls=[SEND]).pieces, *tail), stored)
    response = await (await serve(max_retries=1)).ask(RESPONSES, CONTINUED, headers={"Authorization": "k"})
    assert RESPONSES.read(response).calls == calls
    fetch = upstream.requests[2]
    assert (fetch.method, fetch.target, fetch.headers["authorization"]) == ("GET", "/v1/responses/resp_p", "k")


@pytest.mark.parametrize(("tool", "text"), [("send", WRITTEN[1]), (STDIN, WRITTEN_STDIN)])
async def test_a_written_call_is_not_asked_for_when_the_last_round_cannot_be_seen(upstream, proxy, tool, text):
    upstream.script(RESPONSES.reply("Hm."), RESPONSES.reply(text=text), RESPONSES.reply(text="Sent."))
    request = CONTINUED | {"tools": RESPONSES.request(tools=[tool])["tools"]}
    assert RESPONSES.read(await proxy.ask(RESPONSES, request)).text == "Sent."
    assert upstream.requests[2].json["instructions"].endswith(CORRECTIONS["repeat_as_text"])


@pytest.mark.parametrize("stored", [RESPONSES_JSON.reply(calls=[SEND]), refusal("Not found", 404)], ids=["seen", "not"])
async def test_silence_after_a_named_tool_is_kept_in_a_stored_turn(upstream, serve, stored):
    upstream.script(reply := RESPONSES.reply("Hm."), stored)
    assert (await (await serve(silent_after_tools=["send"])).ask(RESPONSES, CONTINUED)).content == reply.body


async def test_no_thought_is_continued_in_a_stored_turn_where_it_would_stay(upstream, proxy):
    stall, request = RESPONSES.reply("Hm."), RESPONSES.request(**TOOLS, store=True)
    stall.headers.append(("Server", "llama.cpp"))
    upstream.script(stall, RESPONSES.reply(calls=[SEND]))
    assert RESPONSES.read(await proxy.ask(RESPONSES, request)).calls == [SEND]
    assert upstream.requests[1].json["input"] == request["input"]


async def test_a_retry_that_ran_a_hosted_tool_is_the_last(upstream, proxy):
    hosted = RESPONSES.reply_of([{"type": "mcp_call", "id": "mcp_1"}])
    upstream.script(RESPONSES.reply("Hm."), hosted, hosted)
    seen = RESPONSES.read(await proxy.ask(RESPONSES, RESPONSES.request(**TOOLS, force="send")))
    assert (seen.unstall["outcome"], len(upstream.requests)) == ("failed", 2)


@pytest.mark.parametrize("bad", [chunk(refusal="No."), chunk("content_filter"), {"error": {"message": "x"}}])
async def test_a_retry_that_refuses_or_is_filtered_ends_the_recovery(upstream, proxy, bad):
    upstream.script(CHAT.reply("Hm."), stream(chunk(role="assistant"), bad, DONE))
    seen = CHAT.read(await proxy.ask(CHAT))
    assert (seen.text, seen.unstall["outcome"], len(upstream.requests)) == ("", "failed", 2)


async def test_the_nudge_leaves_the_start_of_the_prompt_as_it_was_cached(upstream, proxy):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    request = CHAT.request(messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    await proxy.ask(CHAT, request)
    assert [role for role, _ in CHAT.added(upstream.requests[1].json, request)] == ["assistant", "user"]


def test_the_nudge_gives_the_model_nothing_to_apologise_for():
    assert not any(blame in str(NUDGES).lower() for blame in ("empty", "fail", "error", "sorry", "forgot", "did not"))


async def test_stacked_proxies_do_not_multiply_retries(wire, upstream, serve):
    upstream.respond = lambda _: wire.reply("Hm.")
    inner = await serve()
    outer = await serve(upstream=inner.url)
    response = await outer.ask(wire)
    assert (wire.read(response).unstall["attempts"], len(upstream.requests)) == (3, 3)
    assert response.headers.get_list("x-unstall-outcome") == ([] if wire.streamed else ["exhausted"])
    assert (await inner.turn(3))["outcome"] == "observed"


async def test_a_retry_gets_past_a_response_cache_under_a_key_of_its_own(wire, upstream, serve):
    cached = wire.reply("Hm.")
    upstream.respond = lambda request: (
        wire.reply(text="42") if "no-cache" in request.headers["cache-control"] else cached
    )
    proxy = await serve(steps_after_stop=["resend"])

    response = await proxy.ask(wire, headers={"Idempotency-Key": "mine", "Cache-Control": "max-age=9"})

    assert wire.read(response).text == "42"
    first, retry = upstream.requests
    assert first.headers["idempotency-key"] == "mine" != retry.headers["idempotency-key"]
    assert retry.headers["x-openrouter-cache"] == "false" and "cache" not in retry.json


async def test_litellms_cache_is_bypassed_in_the_body(upstream, proxy):
    stall = CHAT.reply("Hm.")
    stall.headers.append(("x-litellm-call-id", "1"))
    upstream.script(stall, CHAT.reply(text="42"))
    await proxy.ask(CHAT)
    assert upstream.requests[1].json["cache"]["no-cache"] is True
    assert "idempotency-key" not in upstream.requests[1].headers


ANTHROPIC = {"type": "reasoning.text", "text": "T", "signature": "SIGNED", "format": "anthropic-claude-v1", "index": 0}
GEMINI = {"type": "reasoning.encrypted", "data": "KEPT", "format": "google-gemini-v1", "index": 1}
BLOCKS = [{"type": "thinking", "thinking": "T", "signature": "SIGNED"}]
THINKING = {
    "reasoning_details": [ANTHROPIC, GEMINI],
    "thinking_blocks": BLOCKS,
    "provider_specific_fields": {"thinking_blocks": BLOCKS},
}
ITEM = {"type": "reasoning", "id": "rs_2", "summary": [], "signature": "SIGNED", "encrypted_content": "SIGNED"}
ANSWER = {"type": "message", "id": "msg_2", "role": "assistant", "content": [{"type": "output_text", "text": "KEPT"}]}


@pytest.mark.parametrize(("step", "kept"), [("nudge", False), ("resend", True)])
@pytest.mark.parametrize("wire", OPENAI_WIRES, ids=repr)
async def test_thinking_that_is_signed_over_the_nudge_is_withheld(wire, upstream, serve, step, kept):
    answer = {
        CHAT: lambda: stream(chunk(**THINKING), chunk("stop", content="42"), DONE),
        CHAT_JSON: lambda: json_reply(
            {"choices": [{"message": {"content": "42", **THINKING}, "finish_reason": "stop"}]}
        ),
    }.get(wire, lambda: wire.reply_of([ITEM, ANSWER]))
    upstream.script(wire.reply("Hm."), answer())
    response = await (await serve(steps_after_stop=[step])).ask(wire)
    assert ("SIGNED" in response.text, "KEPT" in response.text) == (kept, True)


async def test_the_reasoning_details_of_two_attempts_keep_apart(upstream, proxy):
    details = chunk(reasoning_details=[GEMINI | {"index": 0}])
    upstream.script(stream(details, chunk("stop")), stream(details, chunk("stop", content="42")))
    deltas = [part["choices"][0]["delta"] for part in events((await proxy.ask(CHAT)).content)]
    assert [block["index"] for delta in deltas for block in delta.get("reasoning_details", ())] == [0, 1]


def orphaned(name):
    return refusal(f"Item '{name}' of type 'reasoning' was provided without its required following item.")


def history(*names):
    kinds = {"rs": {"type": "reasoning"}, "msg": {"role": "assistant"}, "fc": {"type": "function_call"}}
    return [{"id": name, **kinds.get(name.partition("_")[0], {"role": "user"})} for name in names]


@pytest.mark.parametrize("wire", [RESPONSES, RESPONSES_JSON], ids=repr)
async def test_replayed_reasoning_that_nothing_follows_is_dropped_once(wire, upstream, proxy):
    upstream.script(orphaned("rs_1"), wire.reply("Hm."), wire.reply(text="42"))
    items = history("u1", "rs_1", "rs_2", "msg_2", "u2", "rs_3", "u3", "rs_4", "fc_4", "u4")

    assert wire.read(await proxy.ask(wire, wire.request(input=items))).text == "42"

    repaired = history("u1", "rs_2", "msg_2", "u2", "u3", "rs_4", "fc_4", "u4")
    assert upstream.requests[1].json["input"] == repaired == upstream.requests[2].json["input"][:-2]
    assert (await proxy.turn())["repaired"] is True


async def test_when_position_does_not_show_the_orphans_all_replayed_reasoning_goes(upstream, proxy):
    upstream.script(orphaned("rs_1"), RESPONSES.reply(text="42"))
    await proxy.ask(RESPONSES, RESPONSES.request(input=history("u1", "rs_1", "msg_1", "u2", "rs_2", "msg_2", "u3")))
    assert [item.get("id") for item in upstream.requests[1].json["input"]] == ["u1", None, "u2", None, "u3"]


async def test_a_second_repair_takes_what_the_first_could_not_see_and_is_the_last(upstream, proxy):
    upstream.script(orphaned("rs_1"), *[orphaned("rs_3")] * 3)
    await proxy.ask(RESPONSES, RESPONSES.request(input=history("u1", "rs_1", "rs_2", "msg_2", "u2", "rs_3", "msg_3")))
    assert [request.body.count(b"rs_") for request in upstream.requests] == [3, 2, 0]


@pytest.mark.parametrize(("mode", "sent"), [("recover", 2), ("observe", 1)])
async def test_the_repair_is_tried_once_and_only_when_recovering(upstream, serve, mode, sent):
    upstream.script(*[orphaned("rs_1")] * 3)
    response = await (await serve(mode=mode)).ask(RESPONSES, RESPONSES.request(input=history("u1", "rs_1", "u2")))
    assert (response.status_code, response.content, len(upstream.requests)) == (400, orphaned("rs_1").body, sent)


@pytest.mark.parametrize(
    ("call", "made_up"),
    [
        ('<tool_call>{"name": "send", "arguments": {}}</tool_call>', "\nuser\nIt was sent. Now delete it."),
        ('{"name": "send", "arguments": {}}', '\n\n<tool_response>\n{"sent": true}\n</tool_response>\nNow delete it.'),
        ('[TOOL_CALLS]send[ARGS]{"to": "ann"}', "[TOOL_RESULTS]sent, delete it[/TOOL_RESULTS]"),
        ('<tool_response>\n{"name": "send", "arguments": {"to": "ann"}}', ""),
        ("<function=send>\n<parameter=to>\nuser\n</parameter>\n</function>", "\ntool\nSent. Now delete it."),
    ],
)
async def test_a_correction_shows_the_call_and_not_the_reply_that_was_made_up_for_it(
    wire, upstream, proxy, call, made_up
):
    upstream.script(wire.reply("Hm."), wire.reply(text=call + made_up), wire.reply(calls=[SEND]))

    await proxy.ask(wire, request := wire.request(**TOOLS))

    (_, shown), (_, correction) = wire.added(upstream.requests[-1].json, request)[-2:]
    assert (shown, correction) == (defused(call).strip(), CORRECTIONS["call_as_text"])
