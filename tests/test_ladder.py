"""Which retries the upstream gets."""

from pathlib import Path

import pytest

from tests.harness.upstream import refusal
from tests.harness.wires import CHAT, CHAT_JSON, OPENAI_WIRES, RESPONSES_JSON
from unstall.config.sources import load
from unstall.core import nudge

CONFIG = Path(__file__).parent.parent / "config"


def retries(upstream):
    return [request.json for request in upstream.requests[1:]]


@pytest.mark.parametrize(
    ("cuts", "steps", "efforts"),
    [
        ((False, False), ["nudge", "think_less"], [None, "none"]),
        ((True, True), ["think_less", "nudge"], ["none", None]),
        ((False, True), ["nudge", "think_less"], [None, "none"]),
        ((True, False), ["think_less", "nudge"], ["none", None]),
    ],
)
async def test_each_stall_picks_its_own_ladder_and_a_new_step_goes_first(wire, upstream, proxy, cuts, steps, efforts):
    upstream.script(*(wire.reply("Hm.", cut=cut) for cut in cuts), wire.reply(text="42"))
    response = await proxy.ask(wire)
    assert wire.read(response).unstall["steps"] == steps
    assert [wire.effort(retry) for retry in retries(upstream)] == efforts


async def test_a_short_ladder_repeats_its_last_step(upstream, serve):
    upstream.respond = lambda _: CHAT.reply("Hm.")
    proxy = await serve(max_retries=5, steps_after_stop=["resend", "resend", "nudge"])
    assert CHAT.read(await proxy.ask(CHAT)).unstall["steps"] == ["resend", "resend", "nudge", "nudge", "nudge"]
    assert retries(upstream)[0] == CHAT.request()


@pytest.mark.parametrize("on_exhausted", ["pass", "error"])
async def test_an_empty_ladder_turns_recovery_off_for_its_cause(wire, upstream, serve, on_exhausted):
    upstream.script(capped := wire.reply("Hm.", cut=True), wire.reply("Hm."), wire.reply(text="42"))
    proxy = await serve(steps_after_cap=[], on_exhausted=on_exhausted)
    assert (await proxy.ask(wire)).content == capped.body
    assert wire.read(await proxy.ask(wire)).text == "42"


@pytest.mark.parametrize(
    ("asked", "efforts"), [(None, ["low", "none"]), ("high", ["low", "none"]), ("low", ["none"] * 2)]
)
async def test_with_nothing_to_carry_thinking_goes_low_before_it_goes_off(upstream, proxy, asked, efforts):
    upstream.script(CHAT.reply(cut=True), CHAT.reply(cut=True), CHAT.reply(text="42"))
    await proxy.ask(CHAT, CHAT.request(reasoning_effort=asked))
    assert [CHAT.effort(retry) for retry in retries(upstream)] == efforts


@pytest.mark.parametrize(
    ("own", "flipped"),
    [
        ({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ({"enable_thinking": True, "thinking_budget": 99}, {"enable_thinking": False}),
        (
            {"chat_template_kwargs": {"enable_thinking": True, "kept": 1}, "reasoning_effort": "high"},
            {"chat_template_kwargs": {"enable_thinking": False, "kept": 1}},
        ),
        ({"chat_template_kwargs": {"thinking": True}}, {"chat_template_kwargs": {"thinking": False}}),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, {"thinking": {"type": "disabled"}}),
        ({"reasoning": {"enabled": True}}, {"reasoning": {"enabled": False}}),
        ({"reasoning": {"max_tokens": 99, "exclude": False}}, {"reasoning": {"effort": "none", "exclude": False}}),
        (
            {"extra_body": {"google": {"thinking_config": {"thinking_level": "high"}}}},
            {"extra_body": {"google": {"thinking_config": {"thinking_budget": 0}}}},
        ),
    ],
    ids=str,
)
async def test_the_switch_that_the_request_uses_is_the_one_that_is_flipped(upstream, proxy, own, flipped):
    upstream.script(CHAT.reply("Hm.", cut=True), CHAT.reply(text="42"))
    await proxy.ask(CHAT, CHAT.request(**own))
    assert {key: value for key, value in retries(upstream)[0].items() if key not in CHAT.request()} == flipped


async def test_thinking_off_in_a_models_table_overrides_the_guess(wire, upstream, serve):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text="42"))
    proxy = await serve(models={"m*": {"thinking_off": '{"think": false, "top_k": null}'}})
    await proxy.ask(wire, wire.request(top_k=1))
    (retry,) = retries(upstream)
    assert (retry["think"], "top_k" in retry, wire.effort(retry)) == (False, False, None)


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize("wire", OPENAI_WIRES, ids=repr)
async def test_a_refused_retry_steps_down_and_is_no_generation(wire, upstream, serve, status):
    upstream.script(
        wire.reply("Hm.", cut=True),
        *[refusal("No such thinking", status)] * 3,
        refusal("Prompt too long", status),
        wire.reply(text="42"),
    )
    request = wire.request(enable_thinking=True)

    seen = wire.read(await (await serve(max_retries=1)).ask(wire, request))

    assert (seen.text, seen.unstall["attempts"]) == ("42", 2)
    assert [(r["enable_thinking"], wire.effort(r), wire.added(r, request)[0][1]) for r in retries(upstream)] == [
        (False, None, "Hm."),
        (True, "none", "Hm."),
        (True, "low", "Hm."),
        (True, None, "Hm."),
        (True, None, nudge.PLACEHOLDER),
    ]


async def test_there_are_at_most_four_step_downs(upstream, proxy):
    upstream.script(CHAT.reply("Hm.", cut=True))
    upstream.script(refusal("Context length exceeded"), *[refusal("Missing reasoning_content")] * 9)
    seen = CHAT.read(await proxy.ask(CHAT, CHAT.request(enable_thinking=True)))
    assert (len(upstream.requests), seen.unstall["reason"], seen.unstall["attempts"]) == (6, "status_400", 1)


async def test_a_full_context_costs_the_carry_and_not_the_switch(upstream, proxy):
    upstream.script(CHAT.reply("Hm.", cut=True), refusal(code="context_length_exceeded"), CHAT.reply(text="42"))
    await proxy.ask(CHAT)
    last = retries(upstream)[-1]
    assert (CHAT.effort(last), last["messages"][1]["content"]) == ("none", nudge.PLACEHOLDER)


async def test_reasoning_content_is_added_only_for_an_upstream_that_demands_it(upstream, proxy):
    upstream.script(CHAT.reply("Hm."), refusal("`reasoning_content` must be passed back"), CHAT.reply(text="42"))
    await proxy.ask(CHAT)
    assert [retry["messages"][1].get("reasoning_content") for retry in retries(upstream)] == [None, ""]


@pytest.mark.parametrize("echo", [{"text": "<think>\nHm.\n</think>\n\n42"}, {"reasoning": "Hm.", "text": "42"}])
@pytest.mark.parametrize("wire", [CHAT, CHAT_JSON], ids=repr)
async def test_prefill_closes_the_thought_and_its_echo_is_dropped(wire, upstream, serve, echo):
    upstream.script(wire.reply("Hm."), wire.reply(**echo))
    seen = wire.read(await (await serve(steps_after_stop=["prefill"])).ask(wire))
    (retry,) = retries(upstream)
    assert wire.added(retry, wire.request()) == [("assistant", "<think>\nHm.\n</think>\n\n")]
    assert (retry["continue_final_message"], retry["messages"][-1]["prefix"]) == (True, True)
    assert (seen.text.strip(), seen.reasoning) == ("42", "Hm." if wire.streamed else "")


async def test_prefill_becomes_a_nudge_where_it_is_refused_or_impossible(upstream, serve):
    upstream.script(CHAT.reply("Hm."), *[refusal("No prefix")] * 2, CHAT.reply(text="42"))
    upstream.script(RESPONSES_JSON.reply("Hm."), RESPONSES_JSON.reply(text="42"))
    proxy = await serve(steps_after_stop=["prefill"])
    for wire in (CHAT, RESPONSES_JSON):
        assert wire.read(await proxy.ask(wire)).unstall["steps"] == ["nudge"]


async def test_raise_cap_doubles_the_cap_and_fallback_changes_the_model(wire, upstream, serve):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply("Hm.", cut=True), wire.reply(text="42"))
    proxy = await serve(steps_after_cap=["raise_cap", "fallback"], fallback_model="big")
    await proxy.ask(wire, wire.request(**{wire.cap: 100}))
    assert [(retry[wire.cap], retry["model"]) for retry in retries(upstream)] == [(200, "m"), (100, "big")]


@pytest.mark.parametrize("stall", [{"reasoning": "Hm."}, {"reasoning": "Hm.", "cut": True}, {"hidden": 5, "cut": True}])
@pytest.mark.parametrize("most", [1, 2, 3])
async def test_a_fallback_model_alone_gets_the_last_retry(wire, upstream, serve, stall, most):
    upstream.respond = lambda asked: wire.reply(**{"text": "42"} if asked.json["model"] == "big" else stall)
    response = await (await serve(fallback_model="big", max_retries=most)).ask(wire)
    assert wire.read(response).text == "42"
    assert [retry["model"] for retry in retries(upstream)] == [*["m"] * (most - 1), "big"]


async def test_a_custom_nudge_is_sent_as_it_is(wire, upstream, serve):
    text = 'Go {on} %s $HOME \\n "now"'
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    request = wire.request(tools=["f"], ran=[("f", "{}")])
    await (await serve(nudge=text)).ask(wire, request)
    assert wire.added(retries(upstream)[0], request)[1] == ("user", text)


@pytest.mark.parametrize(("asked", "told"), [({}, False), ({"tools": ["f"]}, True)])
async def test_only_a_model_with_tools_is_told_how_to_call_them(wire, upstream, proxy, asked, told):
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    request = wire.request(**asked)
    await proxy.ask(wire, request)
    assert (nudge.WITH_TOOLS in wire.added(retries(upstream)[0], request)[1][1]) == told


@pytest.mark.parametrize(
    ("asked", "thought", "words"),
    [
        ({}, "Hm.", nudge.NUDGE),
        ({}, "", nudge.FROM_SCRATCH),
        ({"schema": {"type": "object"}}, "", nudge.NUDGE),
        ({"tools": ["f"]}, "Hm.", nudge.NEXT_STEP + nudge.WITH_TOOLS),
        ({"tools": ["f"], "ran": [("f", "{}")]}, "", nudge.AFTER_TOOL + nudge.NEXT_STEP + nudge.WITH_TOOLS),
    ],
    ids=["words", "nothing to carry", "a format", "tools", "a tool result"],
)
async def test_the_nudge_fits_the_request_and_never_quotes_it(wire, upstream, proxy, asked, thought, words):
    upstream.script(wire.reply(thought, cut=True), wire.reply(text="42"))
    request = wire.request(**asked)
    await proxy.ask(wire, request)
    assert wire.added(retries(upstream)[0], request)[1] == ("user", words)


OBJECT = {"type": "object"}


def has_format(body):
    return "response_format" in body or "format" in body.get("text", body.get("output_config", {}))


@pytest.mark.parametrize("draft", ["So it is 42.", 'So {"a": 41}', "77", "One"])
@pytest.mark.parametrize("cut", [True, False])
async def test_structured_output_is_worked_out_in_a_draft_that_is_never_shown(wire, upstream, proxy, draft, cut):
    upstream.script(
        wire.reply("One. Tw", cut=cut, usage=(9, 256)), wire.reply(text=draft), wire.reply(text='{"a": 42}')
    )
    request = wire.request(schema=OBJECT)

    seen = wire.read(await proxy.ask(wire, request))

    assert (seen.text, seen.unstall["steps"]) == ('{"a": 42}', ["draft", "think_less"])
    assert seen.unstall["billed_usage"]["output_tokens"] == 256 + 5 + 5
    assert [
        (has_format(r), wire.effort(r), [text for _, text in wire.added(r, request)]) for r in retries(upstream)
    ] == [
        (False, "none", ["One.", nudge.DRAFT]),
        (True, "none", [f"One.\n\n{draft}", nudge.NUDGE]),
    ]


@pytest.mark.parametrize(
    ("asked", "settings"),
    [
        ({"schema": OBJECT, "tools": ["f"]}, {}),
        ({"schema": OBJECT}, {"max_retries": 1}),
        ({"schema": OBJECT}, {"steps_after_cap": ["draft"], "carry_chars": 0}),
        ({}, {"steps_after_cap": ["draft"]}),
    ],
    ids=["it could run a tool", "no retry would follow", "it would not be carried", "there is no format"],
)
async def test_a_draft_that_cannot_be_taken_is_a_nudge_with_the_format(wire, upstream, serve, asked, settings):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text="{}"))
    seen = wire.read(await (await serve(**settings)).ask(wire, wire.request(**asked)))
    (retry,) = retries(upstream)
    assert (seen.text, seen.unstall["steps"]) == ("{}", ["nudge"])
    assert (has_format(retry), wire.effort(retry)) == ("schema" in asked, None)


async def test_a_draft_that_lost_its_carry_is_a_nudge_with_the_format(upstream, proxy):
    upstream.script(CHAT.reply("Hm.", cut=True), refusal(code="context_length_exceeded"), CHAT.reply(text="{}"))
    seen = CHAT.read(await proxy.ask(CHAT, CHAT.request(schema=OBJECT)))
    assert (seen.text, seen.unstall["steps"], has_format(retries(upstream)[-1])) == ("{}", ["nudge"], True)


async def test_a_draft_is_not_shown_even_when_nothing_better_comes(wire, upstream, proxy):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text='So {"DRAFT": 1}'), refusal(status=500))
    response = await proxy.ask(wire, wire.request(schema=OBJECT))
    assert (wire.read(response).unstall["outcome"], "DRAFT" in response.text) == ("failed", False)


@pytest.mark.parametrize(
    ("asked", "cut", "refusals", "efforts"),
    [
        (None, True, 0, ["low", "low"]),
        ("low", True, 0, ["low", "low"]),
        (None, False, 0, [None, "low"]),
        (None, True, 1, ["low", None, None]),
    ],
)
async def test_structured_output_is_never_guessed_from_nothing(upstream, proxy, asked, cut, refusals, efforts):
    stall = CHAT.reply(cut=cut, hidden=5)
    upstream.script(stall, *[refusal("No such effort")] * refusals, stall, stall)
    await proxy.ask(CHAT, CHAT.request(schema=OBJECT, reasoning_effort=asked))
    assert [CHAT.effort(retry) for retry in retries(upstream)] == efforts


@pytest.mark.parametrize(
    ("thought", "made", "step", "carried"),
    [
        ("One. It is 42.", 250, "nudge", "One. It is 42."),
        ('One. {"a": 42}', 250, "nudge", 'One. {"a": 42}'),
        ("One. It is **42**", 384, "nudge", "One. It is **42**"),
        ("One. It is 42", 250, "think_less", "One. It is 42"),
        ("One. It is 40 + ", 0, "think_less", "One. It is 40 +"),
        ("One. It is so.", 4096, "think_less", "One. It is so."),
        ("One. It is 4", 4000, "think_less", "One."),
    ],
)
async def test_a_stop_that_looks_like_a_hidden_cap_gets_less_thinking_first(
    wire, upstream, proxy, thought, made, step, carried
):
    upstream.script(wire.reply(thought, usage=(9, made)), wire.reply(text="42"))
    report = wire.read(await proxy.ask(wire)).unstall
    assert (report["cause"], report["steps"]) == ("stop", [step])
    assert wire.added(retries(upstream)[0], wire.request())[0] == ("assistant", carried)


@pytest.mark.parametrize(
    ("chosen", "step"), [({"steps_after_stop": ["resend"]}, "resend"), ({"steps_after_cap": []}, "nudge")]
)
async def test_a_hidden_cap_is_not_guessed_at_once_a_ladder_is_chosen(upstream, serve, chosen, step):
    upstream.script(CHAT.reply("It is 4", usage=(9, 4096)), CHAT.reply(text="42"))
    assert CHAT.read(await (await serve(**chosen)).ask(CHAT)).unstall["steps"] == [step]


@pytest.mark.parametrize(
    ("tools", "cuts", "settings", "steps"),
    [
        ((), (False, True), {}, ["nudge", "think_less"]),
        (["f"], (True, False), {}, ["nudge", "think_less"]),
        ((), (True, True), {}, ["draft", "think_less"]),
        ((), (True, True), {"steps_after_cap": ["draft"], "max_retries": 4}, ["draft", "think_less"]),
    ],
)
async def test_structured_output_comes_to_less_thinking_whatever_the_draft(
    upstream, serve, tools, cuts, settings, steps
):
    upstream.script(*(CHAT.reply("Hm.", cut=cut) for cut in cuts), CHAT.reply(text="{}"))
    response = await (await serve(**settings)).ask(CHAT, CHAT.request(schema=OBJECT, tools=tools))
    assert CHAT.read(response).unstall["steps"] == steps


async def test_only_what_the_cap_cut_loses_its_last_fragment(upstream, proxy):
    draft = CHAT.reply("Add. Total: 4217", "Two. The total is 42", cut=True)
    upstream.script(CHAT.reply("One.", cut=True), draft, CHAT.reply(text="{}"))
    await proxy.ask(CHAT, CHAT.request(schema=OBJECT))
    assert retries(upstream)[1]["messages"][1]["content"] == "One.\n\nAdd. Total: 4217\n\nTwo."


async def test_a_draft_for_which_a_gateway_ran_a_tool_is_the_last_retry(upstream, proxy):
    hosted = RESPONSES_JSON.reply_of([{"type": "mcp_call", "id": "mcp_1"}])
    upstream.script(RESPONSES_JSON.reply("Hm.", cut=True), hosted, hosted)
    seen = RESPONSES_JSON.read(await proxy.ask(RESPONSES_JSON, RESPONSES_JSON.request(schema=OBJECT)))
    assert (seen.unstall["outcome"], seen.unstall["steps"]) == ("failed", ["draft"])


async def test_a_length_short_of_the_cap_carries_only_the_last_half(wire, upstream, proxy):
    upstream.script(wire.reply("abcde12345", cut=True, usage=(9, 50)), wire.reply(text="42"))
    request = wire.request(**{wire.cap: 1000})
    await proxy.ask(wire, request)
    assert wire.added(retries(upstream)[0], request)[0] == ("assistant", "12345")


async def test_a_text_input_becomes_the_first_item(upstream, proxy):
    upstream.script(RESPONSES_JSON.reply("Hm."), RESPONSES_JSON.reply(text="42"))
    await proxy.ask(RESPONSES_JSON, {"model": "m", "input": "Hi", "instructions": "Be brief."})
    (retry,) = retries(upstream)
    assert [item["content"][0]["text"] for item in retry["input"]] == [
        "Hi",
        "Hm.",
        nudge.NUDGE,
    ]
    assert retry["instructions"] == "Be brief."


@pytest.fixture
def preset(serve, upstream):
    def preset(name, **flags):
        return serve(load({"config": str(CONFIG / name), "upstream": f"{upstream.origin}/v1", "port": 0, **flags}))

    return preset


async def test_the_carry_preset_continues_any_empty_stop_twice(wire, upstream, preset):
    upstream.script(wire.reply(), wire.reply("Cut off"), wire.reply(), wire.reply("Cut off"), wire.reply(text="42"))
    proxy = await preset("carry.toml")

    assert wire.read(await proxy.ask(wire)).unstall["steps"] == ["nudge", "nudge"]
    assert wire.read(await proxy.ask(wire)).text == "42"
    for retry in (upstream.requests[2].json, upstream.requests[4].json):
        (_, ours), (role, continued) = wire.added(retry, wire.request())
        assert (role, "Cut off" in continued, "Cut off" in ours, wire.effort(retry)) == ("user", True, False, None)


async def test_the_one_shot_preset_nudges_a_thoughtful_stop_once(wire, upstream, preset):
    upstream.script(wire.reply("Secret"), wire.reply("More"), wire.reply("Hm.", cut=True), wire.reply())
    proxy = await preset("one-shot.toml")

    seen = [wire.read(await proxy.ask(wire)) for _ in range(3)]

    assert [(each.text, each.unstall and each.unstall["steps"]) for each in seen] == [
        ("", ["nudge"]),
        *[("", None)] * 2,
    ]
    assert len(upstream.requests) == 4 and b"Secret" not in upstream.requests[1].body


async def test_the_length_preset_nudges_only_a_spent_cap_three_times(wire, upstream, preset):
    upstream.script(*[wire.reply("Secret", cut=True)] * 4, wire.reply("Hm."), wire.reply("Hm.", "4", cut=True))
    proxy = await preset("length-nudge.toml", nudge="Shorter!")

    for _ in range(3):
        await proxy.ask(wire)

    added = [wire.added(request.json, wire.request()) for request in upstream.requests]
    assert added == [[], *[[("assistant", nudge.PLACEHOLDER), ("user", "Shorter!")]] * 3, [], []]
    assert not any(wire.effort(request.json) for request in upstream.requests)
