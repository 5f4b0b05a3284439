"""What providers add to OpenAI's APIs, or do in their own way. Each case is written from its description."""

import json

import pytest

from tests.harness.upstream import json_reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, DONE, RESPONSES, RESPONSES_JSON, chunk, events, stream
from tests.test_upstreams import whole

THINKS, STOP = chunk(reasoning_content="Hm."), chunk("stop")
OBJECT = {"type": "object"}
BLANK_CALL = {"name": "", "arguments": ""}
SNOWFLAKE = {"audio": {"id": "", "data": "", "expires_at": 0}, "function_call": BLANK_CALL, "refusal": ""}
SIGNED = {"google": {"thought": True, "thought_signature": "s"}}


def without_finish(**delta):
    """As Snowflake streams: no id, and no finish."""
    return stream(chunk(id="", role="assistant", **SNOWFLAKE), chunk(id="", **delta, **SNOWFLAKE), DONE)


# The reply, and its cause. Each has the reasoning "Hm."
STALLS = {
    "Vercel": (stream(THINKS, chunk("stop", provider_metadata={"gateway": {"cost": "0.1"}})), "stop"),
    "Copilot": (stream(chunk(reasoning_text="Hm.", padding="abc"), STOP), "stop"),
    "Cerebras": (stream(chunk(reasoning="Hm.", tokens=[1, 2]), STOP), "stop"),
    "Portkey": (stream(chunk(reasoning="Hm.", content_blocks=[{"delta": {"thinking": "Hm."}}]), STOP), "stop"),
    "Snowflake": (without_finish(reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]), "stop"),
    "Snowflake, whole": (whole({"reasoning": "Hm.", **SNOWFLAKE}, ""), "stop"),
    "Gemini": (whole({"content": "<thought>Hm.</thought>", "extra_content": SIGNED, "thought_signature": "s"}), "stop"),
    "Bedrock": (stream(*(chunk(content=f"<reasoning>{s}</reasoning>") for s in ("H", "m.")), STOP), "stop"),
    "Databricks": (whole({"content": [{"type": "reasoning", "summary": [{"text": "Hm."}]}]}), "stop"),
    "Together": (stream(THINKS, chunk("eos")), "stop"),
    "Mistral": (stream(THINKS, chunk("model_length")), "cap"),
    "Envoy": (stream(*(chunk(reasoning_content={"text": s}) for s in ("H", "m.")), STOP), "stop"),
}


@pytest.mark.parametrize("name", STALLS)
async def test_a_stall_in_a_dialect_is_recovered(upstream, proxy, name):
    reply, cause = STALLS[name]
    wire = CHAT if reply.kind == CHAT.reply().kind else CHAT_JSON
    upstream.script(reply, wire.reply(text="42"))
    response, line = await proxy.ask(wire), await proxy.turn()
    assert (line["outcome"], line["cause"], b'"content":"42"' in response.content) == ("recovered", cause, True)
    assert wire.added(upstream.requests[1].json, wire.request())[0] == ("assistant", "Hm.")


HEALTHY = {
    "Gemini's flagged answer": (whole({"content": "42", "extra_content": SIGNED}), "text"),
    "with the signature beside it": (
        whole({"content": "42", "extra_content": {"google": {"thought": True}}, "thought_signature": "s"}),
        "text",
    ),
    "a search that Vercel ran": (
        whole({"reasoning": "Hm.", "provider_metadata": {"gateway": {"billableWebSearchCalls": 1}}}),
        "other_output",
    ),
    "a search that Perplexity ran": (
        json_reply(json.loads(CHAT_JSON.reply("Hm.").body) | {"citations": ["https://example.org"]}),
        "other_output",
    ),
    "a spoken answer": (whole({"reasoning": "Hm.", "audio": {"id": "a", "data": "UklG"}}), "other_output"),
    "an unknown part": (whole({"reasoning": "Hm.", "content": [{"type": "hologram"}]}), "other_output"),
}


@pytest.mark.parametrize("name", HEALTHY)
async def test_output_in_a_dialect_is_left_alone(upstream, proxy, name):
    reply, reason = HEALTHY[name]
    upstream.script(reply)
    assert ((await proxy.ask(CHAT_JSON)).content, (await proxy.turn())["reason"]) == (reply.body, reason)


async def test_reasoning_that_is_an_object_stays_one_in_the_splice(upstream, proxy):
    retry = stream(chunk(reasoning_content={"text": "So."}), chunk(content="42"), STOP, DONE)
    upstream.script(STALLS["Envoy"][0], retry)
    deltas = [part["choices"][0]["delta"] for part in events((await proxy.ask(CHAT)).content)]
    assert [delta["reasoning_content"]["text"] for delta in deltas if "reasoning_content" in delta] == [
        "H",
        "m.",
        "So.",
    ]


async def test_a_retry_that_snowflake_ends_without_a_finish_gets_one(upstream, proxy):
    upstream.script(STALLS["Snowflake"][0], without_finish(content="42"))
    last = events((await proxy.ask(CHAT)).content)[-1]
    assert (last["choices"][0]["finish_reason"], last["unstall"]["outcome"]) == ("stop", "recovered")


async def test_a_blank_custom_object_does_not_hide_a_repeated_call(upstream, serve):
    call = {"id": "c", "function": {"name": "send", "arguments": "{}"}, "custom": {"name": "", "input": ""}}
    upstream.script(CHAT_JSON.reply("Hm."), whole({"tool_calls": [call]}, "tool_calls"))
    response = await (await serve(max_retries=1)).ask(
        CHAT_JSON, CHAT_JSON.request(tools=["send"], ran=[("send", "{}")])
    )
    assert response.json()["unstall"]["reason"] == "repeated_call"


@pytest.mark.parametrize(("second", "outcome"), [("look", "recovered"), ("send", "exhausted")])
async def test_geminis_parallel_calls_are_told_apart_by_id(upstream, serve, second, outcome):
    calls = [{"index": 0, "id": name, "function": {"name": name, "arguments": "{}"}} for name in ("find", second)]
    upstream.script(CHAT.reply("Hm."), stream(*(chunk(tool_calls=[call]) for call in calls), STOP, DONE))
    proxy = await serve(max_retries=1)
    await proxy.ask(CHAT, CHAT.request(tools=["find", "look", "send"], ran=[("send", "{}")]))
    assert (await proxy.turn())["outcome"] == outcome


@pytest.mark.parametrize("tools", [(), ["send"]])
async def test_good_text_under_a_finish_that_announces_a_call_is_a_stop(upstream, proxy, tools):
    upstream.script(CHAT.reply("Hm."), stream(chunk(content="42"), chunk("tool_calls"), DONE))
    choices = [part["choices"][0] for part in events((await proxy.ask(CHAT, CHAT.request(tools=tools))).content)]
    assert (choices[-2]["delta"], choices[-1]["finish_reason"]) == ({"content": "42"}, "stop")


@pytest.mark.parametrize("cached", [{"cached_tokens": 8}, {"prompt_tokens_details": {"cached_tokens": 8}}], ids=str)
@pytest.mark.parametrize("in_choice", [False, True])
async def test_usage_is_read_and_shown_wherever_it_is(upstream, proxy, cached, in_choice):
    def ending(**usage):
        return chunk("stop", choice={"usage": usage}) if in_choice else STOP | {"usage": usage}

    upstream.script(
        stream(THINKS, ending(prompt_tokens=10, completion_tokens=5, **cached)),
        stream(chunk(content="42"), ending(prompt_tokens=30, completion_tokens=2, **dict.fromkeys(cached))),
    )
    last = events((await proxy.ask(CHAT)).content)[-1]
    assert (last["choices"][0] if in_choice else last)["usage"] == {
        "prompt_tokens": 10,
        "completion_tokens": 7,
    } | cached
    assert last["unstall"]["billed_usage"]["total_tokens"] == 47


@pytest.mark.parametrize(
    "error",
    [
        {"error": {"message": "Content Exists Risk: reasoning_effort"}},
        {"error": {"code": "1301", "message": "Unsafe thinking"}, "contentFilter": [{"level": 1}]},
    ],
    ids=["DeepSeek", "Z.ai"],
)
async def test_there_is_no_step_down_around_a_filter(upstream, proxy, error):
    upstream.script(CHAT.reply("Hm.", cut=True), json_reply(error, 400))
    assert (CHAT.read(await proxy.ask(CHAT)).unstall["reason"], len(upstream.requests)) == ("status_400", 2)


@pytest.mark.parametrize(
    "words",
    [
        "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
        "Input is too long for requested model.",
        "Too many input tokens. Max input tokens: 8192",
    ],
)
async def test_a_full_context_in_other_words_costs_the_carry(upstream, proxy, words):
    upstream.script(CHAT.reply("Hm."), refusal(words), CHAT.reply(text="42"))
    assert CHAT.read(await proxy.ask(CHAT)).text == "42"
    assert [b"Hm." in request.body for request in upstream.requests] == [False, True, False]


async def test_moonshots_temperature_is_dropped_from_the_retry_that_does_not_think(upstream, proxy):
    upstream.script(CHAT.reply("Hm.", cut=True), refusal("invalid temperature: only 0.6 is allowed for this model"))
    upstream.script(CHAT.reply(text="42"))
    assert CHAT.read(await proxy.ask(CHAT, CHAT.request(temperature=1, thinking={"type": "enabled"}))).text == "42"
    last = upstream.requests[2].json
    assert (last["thinking"], "temperature" in last) == ({"type": "disabled"}, False)


async def test_a_stored_turn_that_takes_no_instructions_is_retried_without_words(upstream, proxy):
    refused = refusal("Argument not supported: instructions and previous_response_id together")
    upstream.script(RESPONSES.reply("Hm."), refused, RESPONSES.reply(text="42"))
    request = RESPONSES.request(previous_response_id="resp_p")
    assert RESPONSES.read(await proxy.ask(RESPONSES, request)).text == "42"
    assert upstream.requests[2].json == request


async def test_digests_of_the_body_do_not_go_with_a_retry(upstream, proxy):
    digests = dict.fromkeys(["x-amz-content-sha256", "content-md5", "content-digest"], "of-attempt-1")
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    await proxy.ask(CHAT, headers=digests)
    assert [set(digests) & set(request.headers) for request in upstream.requests] == [set(digests), set()]


def groq(code, generated):
    return refusal("Failed to generate", code=code, failed_generation=generated)


async def test_groqs_400_for_a_cap_spent_thinking_is_a_stall(upstream, proxy):
    upstream.script(groq("json_validate_failed", ""), CHAT_JSON.reply(text="{}"))
    seen = CHAT_JSON.read(await proxy.ask(CHAT_JSON, CHAT_JSON.request(schema=OBJECT)))
    assert (seen.text, seen.unstall["cause"], seen.unstall["attempts"]) == ("{}", "cap", 2)


async def test_groqs_400_reaches_the_client_when_recovery_fails(upstream, proxy):
    upstream.respond = lambda _: groq("json_validate_failed", "")
    response = await proxy.ask(CHAT_JSON, CHAT_JSON.request(schema=OBJECT))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "json_validate_failed")
    assert response.json()["unstall"]["attempts"] == len(upstream.requests) == 3


@pytest.mark.parametrize(
    "reply", [groq("json_validate_failed", "{oops"), groq("tool_use_failed", "")], ids=["json", "call"]
)
async def test_groqs_other_400s_are_no_stall(upstream, proxy, reply):
    upstream.script(reply)
    assert ((await proxy.ask(CHAT_JSON)).content, len(upstream.requests)) == (reply.body, 1)


async def test_a_retry_whose_call_groq_refused_was_a_generation(upstream, proxy):
    upstream.script(CHAT.reply("Hm."), groq("tool_use_failed", "<function=f"), CHAT.reply(calls=[("f", "{}")]))
    seen = CHAT.read(await proxy.ask(CHAT, CHAT.request(tools=["f"])))
    assert (seen.calls, seen.unstall["attempts"]) == ([("f", "{}")], 3)


@pytest.mark.parametrize(
    ("own", "answer"),
    [
        ({"structured_outputs": {"json": OBJECT}}, "{}"),
        ({"guided_json": OBJECT}, "{}"),
        ({"json_schema": json.dumps(OBJECT)}, "{}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes"),
        ({"regex": "yes|no"}, "yes"),
        ({"ebnf": 'root ::= "yes"'}, "yes"),
    ],
    ids=str,
)
async def test_a_servers_own_field_asks_for_a_format(upstream, proxy, own, answer):
    upstream.script(CHAT.reply("Hm.", cut=True), CHAT.reply(text="I would say so."), CHAT.reply(text=answer))
    seen = CHAT.read(await proxy.ask(CHAT, CHAT.request(**own)))
    assert (seen.text, seen.unstall["steps"]) == (answer, ["draft", "think_less"])
    assert [set(own) <= set(request.json) for request in upstream.requests] == [True, False, True]


async def test_a_draft_that_happens_to_be_json_does_not_pass_for_a_regex(upstream, proxy):
    upstream.script(CHAT.reply("Hm.", cut=True), CHAT.reply(text="42"), CHAT.reply(text="yes"))
    assert CHAT.read(await proxy.ask(CHAT, CHAT.request(regex="yes|no"))).text == "yes"


@pytest.mark.parametrize(("asked", "stored"), [({}, True), ({"store": False}, False)])
async def test_sglang_says_that_it_stores_even_when_told_not_to(upstream, proxy, asked, stored):
    upstream.script(RESPONSES.reply("Hm.", store=True), RESPONSES.reply(text="42", store=True))
    await proxy.ask(RESPONSES, RESPONSES.request(**asked))
    assert ("instructions" in upstream.requests[1].json) == stored


THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": []}


@pytest.mark.parametrize("wire", [RESPONSES, RESPONSES_JSON], ids=repr)
@pytest.mark.parametrize("kind", ["mcp_list_tools", "reasoning_deadline", "current_time_reminder"])
async def test_openais_bookkeeping_is_no_output(upstream, proxy, wire, kind):
    first = wire.reply_of([{"type": kind, "id": "x_1"}, THOUGHT])
    if wire.streamed:
        first.pieces.insert(2, stream({"type": "response.debug"}).body)
    upstream.script(first, wire.reply(text="42"))
    assert wire.read(await proxy.ask(wire)).text == "42"


def updated(**update):
    request = RESPONSES.request()
    request["input"].append({"type": "configuration_update", **update})
    return request


async def test_a_tool_that_the_history_adds_is_guarded(upstream, serve):
    upstream.script(RESPONSES.reply("Hm."), RESPONSES.reply(text="<tool_call>send"))
    request = updated(tools={"add": [{"type": "function", "name": "send"}]})
    assert (
        RESPONSES.read(await (await serve(max_retries=1)).ask(RESPONSES, request)).unstall["reason"] == "call_as_text"
    )


async def test_a_format_that_the_history_sets_is_lifted_there_for_a_draft(upstream, proxy):
    upstream.script(RESPONSES.reply("Hm.", cut=True), RESPONSES.reply(text="So."), RESPONSES.reply(text="{}"))
    assert RESPONSES.read(await proxy.ask(RESPONSES, updated(text={"format": {"type": "json_object"}}))).text == "{}"
    assert upstream.requests[1].json["input"][-1]["text"] == {"format": {"type": "text"}}


@pytest.mark.parametrize("stored", [False, True])
async def test_an_effort_that_the_history_sets_is_lowered_there_by_one_update(upstream, proxy, stored):
    upstream.script(RESPONSES.reply("Hm.", cut=True), RESPONSES.reply(text="42"))
    await proxy.ask(RESPONSES, updated(reasoning={"effort": "high"}) | {"store": stored})
    *_, before, last = upstream.requests[1].json["input"]
    assert last == {"type": "configuration_update", "reasoning": {"effort": "low" if stored else "none"}}
    assert before["role"] == "user"
