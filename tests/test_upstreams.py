"""Quirks that particular upstreams' source or docs show, and the recipes in docs/upstreams.md."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.harness.upstream import json_reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, DONE, RESPONSES, RESPONSES_JSON, chunk, stream
from unstall.config import sources

PAGE = Path(__file__).parent.parent / "docs" / "upstreams.md"


def whole(message, finish="stop", usage=None, **choice):
    choices = [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish, **choice}]
    return json_reply({"id": "chatcmpl-1", "created": 1, "choices": choices, "usage": usage})


@pytest.mark.parametrize("extra", [{"metadata": {"a": 1}}, {"hidden_states": [0.5]}], ids=["mistral", "sglang"])
async def test_a_field_about_the_generation_is_no_output(upstream, proxy, extra):
    upstream.script(stream(chunk(reasoning_content="Hm."), chunk(**extra), chunk("stop"), DONE), CHAT.reply(text="42"))
    assert CHAT.read(await proxy.ask(CHAT)).text == "42"


@pytest.mark.parametrize(
    ("usage", "text"),
    [
        ({"prompt_tokens": 10, "completion_tokens": 0, "total_tokens": 70}, "42"),
        ({"prompt_tokens": 10, "total_tokens": 70}, "42"),
        ({"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}, ""),
        ({"total_tokens": 70}, ""),
    ],
    ids=["surplus", "no-output-count", "adds-up", "only-a-total"],
)
async def test_gemini_shows_hidden_thinking_only_in_the_total(upstream, proxy, usage, text):
    upstream.script(whole({}, usage=usage), CHAT_JSON.reply(text="42"))
    assert (await proxy.ask(CHAT_JSON)).json()["choices"][0]["message"].get("content", "") == text


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"provider_specific_fields": {"native_finish_reason": "sensitive"}}, "unknown_finish"),
        ({"provider_specific_fields": {"native_finish_reason": "ERROR_TOXIC"}}, "unknown_finish"),
        ({"provider_specific_fields": {"stop_reason": "END"}}, "stop_string"),
        ({"native_finish_reason": "stop_sequence"}, "stop_string"),
    ],
    ids=["litellm-glm", "litellm-cohere", "litellm-vllm", "openrouter-anthropic"],
)
async def test_a_finish_that_a_gateway_renamed_to_stop_is_left_alone(upstream, proxy, choice, reason):
    reply = whole({"reasoning_content": "Hm."}, **choice)
    upstream.script(reply)
    assert (await proxy.ask(CHAT_JSON)).content == reply.body
    assert (await proxy.turn())["reason"] == reason


@pytest.mark.parametrize(
    ("message", "native"),
    [
        ({}, "MALFORMED_FUNCTION_CALL"),
        *(({"reasoning_content": "Hm."}, each) for each in ("STOP", "network_error", "ERROR")),
    ],
)
async def test_a_stall_under_a_finish_that_litellm_renamed_is_recovered(upstream, proxy, message, native):
    stall = whole(message, provider_specific_fields={"native_finish_reason": native})
    upstream.script(stall, CHAT_JSON.reply(text="42"))
    assert CHAT_JSON.read(await proxy.ask(CHAT_JSON)).text == "42"


async def test_a_pause_after_compaction_is_no_spent_cap(upstream, proxy):
    blocks = [{"type": "compaction", "content": "So far."}]
    reply = whole({"provider_specific_fields": {"compaction_blocks": blocks}}, "length")
    upstream.script(reply)
    assert (await proxy.ask(CHAT_JSON)).content == reply.body
    assert len(upstream.requests) == 1


@pytest.mark.parametrize(
    ("wire", "asked", "off"),
    [
        (CHAT, {"thinking": {"type": "adaptive", "display": "summarized"}}, {"thinking": {"type": "disabled"}}),
        (
            RESPONSES,
            {"chat_template_kwargs": {"thinking": True}, "reasoning": {"effort": "high", "summary": "auto"}},
            {"chat_template_kwargs": {"thinking": False}, "reasoning": {"summary": "auto"}},
        ),
    ],
    ids=["anthropic", "vllm"],
)
async def test_nothing_that_contradicts_a_switch_stays_beside_it(upstream, serve, wire, asked, off):
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    await (await serve(steps_after_stop="think_less")).ask(wire, wire.request(**asked))
    assert {key: upstream.requests[1].json[key] for key in asked} == off


async def test_prefill_has_moonshots_flag_until_an_upstream_refuses_unknown_fields(upstream, serve):
    upstream.script(CHAT.reply("Hm."), refusal("Extra inputs are not permitted", 422), CHAT.reply(text="42"))
    assert CHAT.read(await (await serve(steps_after_stop="prefill")).ask(CHAT)).text == "42"
    added = [request.json["messages"][-1] for request in upstream.requests[1:]]
    assert [(message["prefix"], message.get("partial")) for message in added] == [(True, True), (True, None)]


async def test_the_clients_own_litellm_cache_controls_stay_on_a_retry(wire, upstream, proxy):
    stall = wire.reply("Hm.")
    stall.headers.append(("x-litellm-call-id", "1"))
    upstream.script(stall, wire.reply(text="42"))
    await proxy.ask(wire, wire.request(cache={"no-store": True}))
    assert upstream.requests[1].json["cache"] == {"no-store": True, "no-cache": True}


@pytest.mark.parametrize("wire", [RESPONSES, RESPONSES_JSON], ids=repr)
async def test_redacted_thinking_that_litellm_wrapped_is_withheld_after_a_nudge(wire, upstream, proxy):
    wrapped = json.dumps([{"type": "redacted_thinking", "data": "bound-to-the-nudge"}])
    thought = {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": wrapped}
    answer = json.loads(RESPONSES_JSON.reply(text="42").body)["output"]
    upstream.script(wire.reply("Hm."), wire.reply_of([thought, *answer]))
    response = await proxy.ask(wire)
    assert wire.read(response).text == "42"
    assert "bound-to-the-nudge" not in response.text


@pytest.mark.parametrize(("dialect", "kept"), [({}, False), ({"format": "google-gemini-v1"}, True)])
async def test_openrouters_encrypted_thinking_is_anthropics_unless_it_says_otherwise(upstream, proxy, dialect, kept):
    block = {"type": "reasoning.encrypted", "data": "opaque", **dialect}
    upstream.script(
        CHAT.reply("Hm."), stream(chunk(reasoning_details=[block]), chunk(content="42"), chunk("stop"), DONE)
    )
    response = await proxy.ask(CHAT)
    assert (CHAT.read(response).text, "opaque" in response.text) == ("42", kept)


@pytest.mark.parametrize(
    ("tool", "passes"),
    [("sleep", True), ("list_agents", True), ("get_goal", True), ("lsp", True), ("webfetch", False), ("task", False)],
)
async def test_an_agent_may_poll_or_read_again(upstream, serve, tool, passes):
    calls = [(tool, "{}")]
    upstream.script(CHAT.reply("Hm."), CHAT.reply(calls=calls))
    response = await (await serve(max_retries=1)).ask(CHAT, CHAT.request(tools=[tool], ran=calls))
    assert CHAT.read(response).calls == (calls if passes else [])


def test_every_recipe_is_valid_settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("UNSTALL_")]:
        monkeypatch.delenv(name)
    page, path = PAGE.read_text(), tmp_path / "unstall.toml"
    blocks = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    urls = re.findall(r"\| `(https?://[^`]+)`", page)
    assert blocks and urls
    for block in [*blocks, *(f'upstream = "{url}"' for url in urls)]:
        path.write_text(block)
        assert f'upstream = "{sources.load({"config": str(path)}).upstream}"' in block
