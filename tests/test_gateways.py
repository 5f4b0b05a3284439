"""What a real LiteLLM 1.108 was seen to do, replayed by the scripted upstream. tests/clients runs the real one."""

import pytest

from tests.harness.upstream import refusal


@pytest.mark.parametrize(
    ("details", "text"),
    [
        ({"code": "content_filter"}, ""),
        ({"code": "invalid_prompt"}, ""),
        ({"error": "Content blocked", "guardrail_name": "words", "guardrail_mode": "pre_call"}, ""),
        ({"code": "unsupported_value"}, "42"),
        (None, ""),
    ],
    ids=str,
)
async def test_a_refusal_that_litellm_relabelled_is_judged_by_its_details(wire, upstream, proxy, details, text):
    refused = refusal("litellm.BadRequestError: No.", code="400", provider_specific_fields=details)
    upstream.script(wire.reply("Hm.", cut=True), refused, wire.reply(text="42"))

    assert wire.read(await proxy.ask(wire)).text == text
    assert len(upstream.requests) == (3 if text else 2)
