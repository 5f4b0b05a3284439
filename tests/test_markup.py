"""Markup is no answer. The samples are written out here, so that a slip in the product's rows shows."""

import pytest

from tests.harness.wires import CHAT, CHAT_JSON, DONE, RESPONSES, RESPONSES_JSON, chunk, stream

THOUGHTS = [
    *(f"<{tag}>Hm.</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "mm:think", "seed:think")),
    *(f"<{tag}>Hm.</{tag}>" for tag in ("think:opensource", "ifm|think", "ifm|think_fast", "ifm|think_faster")),
    "\u25c1think\u25b7Hm.\u25c1/think\u25b7",
    "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>",
    "[THINK]Hm.[/THINK]",
    "<|channel>thought\nHm.<channel|>",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|><|return|>",
    "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|><|END_RESPONSE|>",
    "<|inner_prefix|>Hm.<|inner_suffix|>",
    "<|message_model|><|content_thinking|>Hm.<|end_message|>",
    " to=self<|message|>Hm.<|eom|>",
    "<reasoning>H</reasoning><reasoning>m.</reasoning>",
]
LEFTOVERS = ["</think>", "\n</think>\n\n", "<|im_end|>", "<|eot_id|>", "<channel|><turn|>", "</tool_call>", "[EOS]"]
ANSWERS = ["<br>", "<b>", "</div>", "<thinker>", "[THINK", "to", "<|", "`</think>`", "It ends in <|im_end|>", "[]"]


def letter_by_letter(text, **first):
    return stream(chunk(role="assistant", **first), *(chunk(content=letter) for letter in text), chunk("stop"), DONE)


@pytest.mark.parametrize("content", THOUGHTS)
async def test_a_think_block_of_any_family_is_a_thought(upstream, proxy, content):
    upstream.script(letter_by_letter(content), CHAT.reply(text="42"), RESPONSES_JSON.reply(text=content))
    upstream.script(RESPONSES_JSON.reply(text="42"))
    for wire in (CHAT, RESPONSES_JSON):
        assert wire.read(await proxy.ask(wire)).text.endswith("42")
        assert wire.added(upstream.requests[-1].json, wire.request())[0] == ("assistant", "Hm.")


@pytest.mark.parametrize("content", [*THOUGHTS, *LEFTOVERS])
async def test_an_answer_after_markup_is_healthy(upstream, proxy, content):
    upstream.script(reply := letter_by_letter(content + "42"))
    assert ((await proxy.ask(CHAT)).content, (await proxy.turn())["outcome"]) == (reply.body, "healthy")


@pytest.mark.parametrize("content", LEFTOVERS)
async def test_a_leftover_is_no_answer_and_is_never_shown(wire, upstream, proxy, content):
    upstream.script(wire.reply("Hm.", content), wire.reply(text=content + "42"))
    assert wire.read(await proxy.ask(wire)).text.strip() == "42"


@pytest.mark.parametrize("content", ANSWERS)
async def test_an_answer_that_is_or_mentions_a_tag_stays_an_answer(upstream, proxy, content):
    upstream.script(reply := letter_by_letter(content, reasoning_content="Hm."))
    assert ((await proxy.ask(CHAT)).content, (await proxy.turn())["outcome"]) == (reply.body, "healthy")


@pytest.mark.parametrize("closer", ["</think>", "[/THINK]", "<channel|>", "</mm:think>"])
async def test_a_retrys_thought_without_an_opening_tag_is_not_shown(wire, upstream, proxy, closer):
    upstream.script(wire.reply("Hm.", cut=True), wire.reply(text=f"Six sevens.{closer}42"))
    assert wire.read(await proxy.ask(wire)).text == "42"


@pytest.mark.parametrize("end", ["<|end|>", "<|end_message|>"])
async def test_a_tag_that_also_ends_answers_does_not_make_one_a_thought(upstream, proxy, end):
    upstream.script(CHAT_JSON.reply("Hm."), CHAT_JSON.reply(text=f"42{end}"))
    assert CHAT_JSON.read(await proxy.ask(CHAT_JSON)).text.startswith("42")


COPY = "Six times seven is six sevens, which is"


@pytest.mark.parametrize("form", ["body", "at the end", "in step"])
@pytest.mark.parametrize(("finish", "recovered"), [("length", True), ("stop", False)])
async def test_a_copy_of_the_reasoning_is_no_answer_when_the_cap_is_spent(upstream, proxy, form, finish, recovered):
    words = [f" {word}" for word in COPY.split()]
    deltas = [chunk(reasoning_content=word, content=word if form == "in step" else None) for word in words]
    last = chunk(finish, content=COPY if form == "at the end" else None)
    wire = CHAT_JSON if form == "body" else CHAT
    first = wire.reply(COPY, COPY, cut=recovered) if form == "body" else stream(*deltas, last, DONE)
    upstream.script(first, wire.reply(text="42"))

    response = await proxy.ask(wire)

    assert wire.read(response).text == "42" if recovered else response.content == first.body


async def test_a_call_with_no_name_is_a_missing_call(wire, upstream, proxy):
    upstream.script(wire.reply(calls=[("", '{"a": 1}')]), wire.reply(calls=[("f", "{}")]))
    assert wire.read(await proxy.ask(wire, wire.request(tools=["f"]))).calls == [("f", "{}")]


async def test_a_call_whose_name_comes_late_is_a_call(upstream, proxy):
    pieces = [{"index": 0, "id": "c", "function": {"name": ""}}, {"index": 0, "function": {"name": "f"}}]
    upstream.script(reply := stream(*(chunk(tool_calls=[piece]) for piece in pieces), chunk("tool_calls"), DONE))
    assert ((await proxy.ask(CHAT)).content, (await proxy.turn())["reason"]) == (reply.body, "tool_call")


def wide(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


CALLS = {
    "DSML": wide('<|DSML|function_calls>\n<|DSML|invoke name="send">\n<|DSML|parameter name="to">ann'),
    "DeepSeek V3": wide('<|tool~call~begin|>function<|tool~sep|>send\n```json\n{"to": "ann"}'),
    "DeepSeek V3.1": wide('<|tool~call~begin|>send<|tool~sep|>{"to": "ann"}'),
    "Step 3": wide('<|tool_call_begin|>function<|tool_sep|><steptml:invoke name="send">'),
    "Gemma 4": '<|tool_call>call:send{to:<|"|>ann<|"|>}<tool_call|>',
    "Gemma 4, tokens skipped": "call:send{to:ann}",
    "GLM": "<tool_call>send<arg_key>to</arg_key><arg_value>ann</arg_value></tool_call>",
    "Hunyuan 3": "<tool_calls:opensource><tool_call:opensource>send<tool_sep:opensource>",
    "Qwen Coder, Seed": "<seed:tool_call><function=send><parameter=to>ann</parameter></function>",
    "MiniMax": '<minimax:tool_call><invoke name="send"><parameter name="to">ann</parameter></invoke>',
    "MiniCPM": '<function name="send"><param name="to">ann</param></function>',
    "Muse Glimmer": '<atem:function_calls><atem:invoke name="send">',
    "Kimi K2": '<|tool_call_begin|>functions.send:0<|tool_call_argument_begin|>{"to": "ann"}',
    "Kimi K3": '<|open|>tools<|sep|><|open|>call tool="send" index="1"<|sep|>',
    "Mistral": '[TOOL_CALLS]send[ARGS]{"to": "ann"}',
    "gpt-oss": '<|channel|>commentary to=functions.send <|constrain|>json<|message|>{"to": "ann"}',
    "Cohere": '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "send", "parameters": {"to": "ann"}}]',
    "Inkling": '<|content_invoke_tool_json|>{"name":"send","args":{"to":"ann"}}<|end_message|>',
    "Apertus": '<|tools_prefix|>[{"send": {"to": "ann"}}]<|tools_suffix|>',
    "LFM": '<|tool_call_start|>[send(to="ann")]<|tool_call_end|>',
    "OLMo": '<function_calls>send(to="ann")</function_calls>',
    "Phi, Granite, InternLM": 'functools[{"name": "send", "arguments": {"to": "ann"}}]',
}


@pytest.mark.parametrize("family", CALLS)
async def test_a_retry_that_writes_its_call_in_the_models_markup_is_asked_again(upstream, serve, family):
    upstream.script(RESPONSES.reply("Hm."), RESPONSES.reply(text=CALLS[family]))
    seen = RESPONSES.read(await (await serve(max_retries=1)).ask(RESPONSES, RESPONSES.request(tools=["send"])))
    assert (seen.text, seen.calls, seen.unstall["reason"]) == ("", [], "call_as_text")
