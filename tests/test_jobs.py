"""A stall in the middle of a job: the recovery goes on with it, keeps a meant silence and runs nothing twice."""

import json

import pytest

from tests.harness.upstream import json_reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, DONE, chunk, stream
from unstall.core import nudge

GET, REFUND = ("get_order", '{"id": 1234}'), ("refund", '{"id": 1234}')
JOB = {"tools": ["get_order", "refund"], "ran": [GET]}
WORD = nudge.SILENCE


def llama(reply):
    reply.headers.append(("Server", "llama.cpp"))
    return reply


def last_added(request):
    return (request.json.get("messages") or request.json["input"])[-1]


@pytest.mark.parametrize("cut", [True, False])
@pytest.mark.parametrize("second", [{"reasoning": "So."}, {"calls": [GET]}, {"text": "get_order(id=1234)"}])
async def test_no_words_of_ours_push_toward_ending(wire, upstream, proxy, cut, second):
    upstream.script(wire.reply("Hm.", cut=cut), wire.reply(**second), wire.reply(calls=[REFUND]))
    request = wire.request(**JOB)
    assert wire.read(await proxy.ask(wire, request)).calls == [REFUND]
    said = [text for retry in upstream.requests[1:] for role, text in wire.added(retry.json, request) if role == "user"]
    assert all(nudge.NEXT_STEP in text and "final answer" not in text and "tell me" not in text for text in said)


@pytest.mark.parametrize(
    ("cut", "step", "mode"), [(True, "resume", "reasoning_content"), (False, "prefill", "content")]
)
async def test_llama_cpp_goes_on_from_the_thought_with_no_words_added(wire, upstream, proxy, cut, step, mode):
    upstream.script(llama(wire.reply("It is late.", cut=cut)), wire.reply(calls=[REFUND]))
    request = wire.request(**JOB)
    seen = wire.read(await proxy.ask(wire, request))
    retry = upstream.requests[1]
    own_fields = retry.json["extra_params"] if wire.api == "messages" else retry.json
    assert (seen.calls, seen.unstall["steps"], own_fields["continue_final_message"]) == ([REFUND], [step], mode)
    assert retry.json[wire.history][:-1] == request[wire.history] and wire.effort(retry.json) is None
    assert last_added(retry) in (
        {"role": "assistant", "content": "", "reasoning_content": "It is late."},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "It is late."}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "It is late.", "signature": ""}]},
    )


async def test_the_echo_of_a_prefill_is_not_shown_again(streamed, upstream, proxy):
    upstream.script(llama(streamed.reply("It is late.")), streamed.reply("It is late.", calls=[REFUND]))
    seen = streamed.read(await proxy.ask(streamed, streamed.request(**JOB)))
    assert (seen.reasoning, seen.calls) == ("It is late.", [REFUND])


@pytest.mark.parametrize(("fingerprint", "step"), [("b9222-9a532ae4b", "prefill"), ("fp_44709d6fcb", "nudge")])
async def test_llama_cpp_is_known_by_its_fingerprint_behind_a_gateway(upstream, proxy, fingerprint, step):
    upstream.script(CHAT_JSON.reply("Hm.", system_fingerprint=fingerprint), CHAT_JSON.reply(calls=[REFUND]))
    assert CHAT_JSON.read(await proxy.ask(CHAT_JSON, CHAT_JSON.request(**JOB))).unstall["steps"] == [step]


async def test_a_llama_cpp_that_refuses_to_go_on_gets_a_nudge(wire, upstream, proxy):
    refused = refusal("Assistant response prefill is incompatible with enable_thinking.")
    upstream.script(llama(wire.reply("Hm.")), refused, wire.reply(calls=[REFUND]))
    assert wire.read(await proxy.ask(wire, wire.request(**JOB))).unstall["steps"] == ["nudge"]
    assert "continue_final_message" not in upstream.requests[2].json


@pytest.mark.parametrize(
    ("second", "text", "calls"),
    [
        ({"reasoning": "So refund.", "calls": [REFUND]}, "", [REFUND]),
        ({"reasoning": "Not late.", "text": "On time."}, "On time.", []),
        ({"reasoning": "Still thinking", "cut": True}, "", []),
    ],
)
async def test_a_model_that_never_finished_deciding_cannot_end_the_job(wire, upstream, proxy, second, text, calls):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text="REFUNDED"), wire.reply(**second))
    response = await proxy.ask(wire, wire.request(**JOB))
    seen = wire.read(response)
    assert (seen.text, seen.calls, seen.unstall["steps"]) == (text, calls, ["think_less", "nudge"])
    assert b"REFUNDED" not in response.content + upstream.requests[2].body


async def test_the_stall_is_passed_rather_than_a_likely_false_claim(wire, upstream, proxy):
    upstream.script(llama(wire.reply("Hm.", cut=True)), wire.reply("So.", cut=True), wire.reply(text="Refunded."))
    seen = wire.read(await proxy.ask(wire, wire.request(**JOB)))
    assert (seen.text, seen.cut, seen.unstall["reason"]) == ("", True, "early_end")


TEST, EDIT = ("bash", '{"cmd": "make test"}'), ("edit", '{"path": "a"}')


@pytest.mark.parametrize(
    ("ran", "again", "passes"),
    [
        ([REFUND, GET], REFUND, False),
        ([TEST, ("bash", '{"cmd": "ls"}')], TEST, False),
        ([TEST, ("read", "{}")], TEST, False),
        ([TEST, EDIT], TEST, True),
        ([EDIT, TEST], EDIT, False),
    ],
)
async def test_no_call_of_the_job_runs_again_but_a_command_after_an_edit(wire, upstream, serve, ran, again, passes):
    request, history = wire.request(tools=[again[0]]), wire.history
    for call in ran:
        request[history] += wire.request(ran=[call])[history][1:]
    upstream.script(wire.reply("Hm."), wire.reply(calls=[again]))
    assert wire.read(await (await serve(max_retries=1)).ask(wire, request)).calls == [again] * passes


async def test_a_model_that_meant_to_call_cannot_then_claim_that_it_has(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(text="refund(id=1234)"), wire.reply(text="Refunded."))
    seen = wire.read(await proxy.ask(wire, wire.request(**JOB)))
    assert (seen.text, seen.unstall["reason"]) == ("", "early_end")


@pytest.mark.parametrize(("cut", "retries"), [(True, 1), (False, 2)])
async def test_a_finished_job_gets_its_report(wire, upstream, proxy, cut, retries):
    upstream.script(llama(wire.reply("Hm.", cut=cut)), *[wire.reply(text="On time.")] * 2)
    seen = wire.read(await proxy.ask(wire, wire.request(**JOB)))
    assert (seen.text, len(seen.unstall["steps"])) == ("On time.", retries)


@pytest.mark.parametrize(
    ("ran", "written", "fault"),
    [
        ('{"cmd": "ls"}', '{"name": "sh", "arguments": {"cmd": "ls"}}', "repeat_as_text"),
        ('{"cmd": "ls"}', '{"name": "sh", "arguments": {"cmd": "ls -la"}}', "call_as_text"),
        ('{"cmd": "ls"}', 'I ran "ls".\n\nsh(cmd="make")', "call_as_text"),
        ('{"cmd": "ls"}', '{"arguments": {"cmd": "make"}, "name": "sh"}', "call_as_text"),
        ('{"cmd": "ls"}', "<function=sh>\n<parameter=cmd>\nls\n</parameter>", "repeat_as_text"),
        ('{"cmd": "ls"}', '<invoke name="sh"><parameter name="cmd">make</parameter>', "call_as_text"),
        ('{"cmd": "a \\"b\\"\\nc"}', 'sh(cmd="a \\"b\\"\\nc")', "repeat_as_text"),
        ('{"n": 12, "on": true}', "sh(on=True, n=12.0)", "repeat_as_text"),
        ('{"n": 12}', "sh(n=123)", "call_as_text"),
        ('{"n": 12}', "sh(n=112)", "call_as_text"),
        ('{"n": 12}', "[TOOL_CALLS]sh", "repeat_as_text"),
    ],
)
async def test_a_written_call_is_a_repeat_unless_an_argument_differs(upstream, serve, ran, written, fault):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text=written))
    response = await (await serve(max_retries=1)).ask(CHAT, CHAT.request(tools=["sh"], ran=[("sh", ran)]))
    assert CHAT.read(response).unstall["reason"] == fault


@pytest.mark.parametrize("asked", [{}, JOB], ids=["words", "tools"])
@pytest.mark.parametrize(
    ("reasoning", "text", "shown"),
    [
        ("", "</think>\n\nIt is 42.", "It is 42."),
        ("So.", "</think> It is 42.", "It is 42."),
        ("", "Let me see, 6 x 7.</think>It is 42.", "It is 42."),
        ("", "One </think> two </thinking> It is 42.", "It is 42."),
        ("", "Close it with `</think>` there.", "Close it with `</think>` there."),
        ("", "Write <think>so</think> there.", "Write <think>so</think> there."),
    ],
)
async def test_a_thought_without_its_opening_tag_is_not_shown(wire, upstream, proxy, asked, reasoning, text, shown):
    upstream.script(wire.reply("Hm.", cut=not asked), wire.reply(reasoning, text))
    assert wire.read(await proxy.ask(wire, wire.request(**asked))).text == shown


async def test_a_retry_that_is_only_such_a_thought_has_stalled(wire, upstream, proxy):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text="Let me see.</think>"), wire.reply(text="42"))
    assert wire.read(await proxy.ask(wire)).text == "42"


async def test_a_call_survives_the_thought_before_it(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(text="SO</think>", calls=[call := ("refund", '{"a": "</think>"}')]))
    seen = wire.read(await proxy.ask(wire, wire.request(**JOB)))
    assert (seen.text, seen.calls) == ("", [call])


@pytest.mark.parametrize("said", [WORD, f'"{WORD}".', "**stay\\_silent**", "Stay silent.", f"It is sent. {WORD}"])
async def test_a_meant_silence_is_attempt_1s_own_ending_and_no_failure(wire, upstream, serve, said):
    upstream.script(wire.reply("Say nothing."), wire.reply(f"So {WORD}.", said))
    proxy = await serve(on_exhausted="error")

    response = await proxy.ask(wire, wire.request(**JOB))

    seen, line = wire.read(response), await proxy.turn()
    assert (seen.text, seen.reasoning, seen.cut) == ("", "Say nothing.", False) and "STAY" not in response.text
    assert (line["level"], line["outcome"], line["reason"]) == ("info", "left_alone", "meant_silence")
    assert 'reason="meant_silence",upstream="default"} 1' in (await proxy.http.get("/metrics")).text


@pytest.mark.parametrize("prefill", [{"text": "I have sent it."}, {"calls": [GET]}, {}])
async def test_a_prefill_does_not_break_a_meant_silence(wire, upstream, proxy, prefill):
    upstream.script(llama(wire.reply("Say nothing.")), wire.reply(**prefill), wire.reply(text=WORD))
    seen = wire.read(await proxy.ask(wire, wire.request(**JOB)))
    assert (seen.text, seen.unstall["reason"]) == ("", "meant_silence")


@pytest.mark.parametrize(
    ("first", "asked", "offered"),
    [
        ({"reasoning": "Hm."}, JOB, True),
        ({"reasoning": "Hm.", "cut": True}, JOB, False),
        ({"reasoning": "Hm.", "usage": (9, 4096)}, JOB, False),
        ({"reasoning": "Hm."}, {**JOB, "force": "refund"}, False),
        ({"reasoning": "Hm."}, {**JOB, "schema": {"type": "object"}}, False),
    ],
)
async def test_silence_is_offered_only_after_a_clean_stop(wire, upstream, proxy, first, asked, offered):
    upstream.script(wire.reply(**first), wire.reply("So."), wire.reply(calls=[REFUND]))
    await proxy.ask(wire, wire.request(**asked))
    assert [WORD.encode() in retry.body for retry in upstream.requests[1:]] == [offered] * 2


async def test_the_word_is_not_shown_beside_a_call(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(f"Not {WORD}, then.", WORD, calls=[REFUND]))
    response = await proxy.ask(wire, wire.request(**JOB))
    assert wire.read(response).calls == [REFUND] and "STAY" not in response.text


async def test_the_word_is_not_shown_when_deltas_split_it(upstream, proxy):
    pieces = [chunk(reasoning_content=piece) for piece in ("Not ST", "AY_SIL", "ENT.")]
    upstream.script(CHAT.reply("Hm."), stream(*pieces, chunk("stop", content="Done."), DONE))
    seen = CHAT.read(await proxy.ask(CHAT, CHAT.request(**JOB)))
    assert (seen.text, "STAY" in seen.reasoning) == ("Done.", False)


async def test_the_word_is_never_sent_through_a_tool(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply(calls=[("refund", json.dumps({"text": WORD}))]))
    assert wire.read(await proxy.ask(wire, wire.request(**JOB))).calls == []


@pytest.mark.parametrize(("named", "attempts"), [("get_order", 1), (' "send", GET_* ', 1), ("send", 2), ("", 2)])
async def test_a_header_names_the_tools_after_which_one_request_is_silent(wire, upstream, proxy, named, attempts):
    upstream.respond = lambda request: wire.reply(text="42") if WORD.encode() in request.body else wire.reply("Hm.")
    await proxy.ask(wire, wire.request(**JOB), headers={"X-Unstall-Silent-After": named.strip()})
    assert len(upstream.requests) == attempts
    assert wire.read(await proxy.ask(wire, wire.request(**JOB))).text == "42"


async def test_a_tool_that_openrouter_ran_shows_in_the_reasoning(upstream, proxy):
    ran = chunk(reasoning_details=[{"type": "reasoning.server_tool_call", "index": 0}])
    upstream.script(reply := stream(chunk(reasoning="Hm."), ran, chunk("stop"), DONE))
    assert ((await proxy.ask(CHAT)).content, (await proxy.turn())["reason"]) == (reply.body, "other_output")


@pytest.mark.parametrize(("count", "attempts"), [(1, 1), (0, 2)])
async def test_a_tool_that_openrouter_ran_shows_in_the_usage(wire, upstream, proxy, count, attempts):
    stall = wire.reply("Hm.")
    used = b'"server_tool_use_details": {"tool_calls_executed": %d}, ' % count
    key = b'"completion_tokens_details"' if wire.api == "chat" else b'"output_tokens_details"'
    stall.pieces = [piece.replace(key, used + key) for piece in stall.pieces]
    upstream.script(stall, wire.reply(text="42"))
    await proxy.ask(wire)
    assert len(upstream.requests) == attempts


@pytest.mark.parametrize(
    ("error", "asks_again"),
    [
        (refusal("Content Exists Risk"), False),
        (
            json_reply({"contentFilter": [{"role": "assistant"}], "error": {"code": "1301", "message": "No"}}, 400),
            False,
        ),
        (refusal("Flagged. Model group: glm-thinking"), False),
        (refusal("Blocked: no thinking aloud", provider_specific_fields={"guardrail_name": "words"}), False),
        (refusal("Your account is suspended"), False),
        (refusal("Reasoning is mandatory for this endpoint"), True),
        (refusal("Extra inputs are not permitted", 422), True),
        (refusal("The input token count exceeds the maximum"), True),
    ],
)
async def test_only_an_error_about_our_change_is_worth_asking_again(wire, upstream, proxy, error, asks_again):
    upstream.script(wire.reply("Hm.", cut=True), error, wire.reply(text="42"))
    seen = wire.read(await proxy.ask(wire, wire.request(model="glm-thinking")))
    assert (seen.text, len(upstream.requests)) == (("42", 3) if asks_again else ("", 2))


@pytest.mark.parametrize("draft", [{"cut": True}, {"usage": (9, 100)}], ids=["length", "completed at the cap"])
async def test_a_draft_that_the_cap_cut_is_finished_by_thinking_and_not_by_a_guess(wire, upstream, proxy, draft):
    upstream.script(wire.reply("One.", cut=True), wire.reply(text="Two. Th", **draft), wire.reply("Three.", cut=True))
    request = wire.request(schema={"type": "object"}, **{wire.cap: 100})
    seen = wire.read(await proxy.ask(wire, request))
    last = upstream.requests[2].json
    assert (seen.text, seen.unstall["steps"], wire.effort(last)) == ("", ["draft", "nudge"], None)
    assert wire.added(last, request)[0][1].endswith("Two.")
