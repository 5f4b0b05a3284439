"""What LiteLLM does to a retry on its way, whichever the client."""

import asyncio
import uuid

import pytest

from tests.clients.gateway import KEY
from tests.clients.model import Model, Move
from tests.harness.upstream import refusal
from tests.harness.wires import CHAT_JSON, RESPONSES, RESPONSES_JSON
from unstall.core import nudge

HEADERS = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture
def path():
    return "litellm"


@pytest.fixture
async def proxy(serve, gateway):
    return await serve(upstream=gateway.origin)


async def test_an_effort_that_litellm_refuses_costs_no_generation(upstream, proxy):
    for wire in (CHAT_JSON, RESPONSES_JSON):
        upstream.respond = model = Model(Move(cut=True), Move("42"))
        seen = wire.read(await proxy.ask(wire, wire.request(model="unknown", store=False), headers=HEADERS))
        assert (seen.text, seen.unstall["steps"], len(model.asked)) == ("42", ["nudge"], 2)


@pytest.mark.parametrize("code", ["content_filter", "content_policy_violation", "invalid_prompt"])
@pytest.mark.parametrize("model", ["m", "bridged"])
async def test_a_retry_that_a_policy_refuses_is_not_sent_again(wire, upstream, proxy, model, code):
    stall = Model(Move())
    upstream.respond = lambda request: refusal("This was flagged.", code=code) if stall.asked else stall(request)

    response = await proxy.ask(wire, wire.request(model=model, store=False), headers=HEADERS)

    assert (response.status_code, len(upstream.requests)) == (200, 2)


@pytest.mark.parametrize("wire", [CHAT_JSON, RESPONSES_JSON], ids=repr)
async def test_a_cached_stall_does_not_answer_the_retry(wire, upstream, serve, gateway):
    upstream.respond = model = Model(Move(), Move("42"))
    proxy = await serve(upstream=gateway.origin, steps_after_stop=["resend"])
    request = wire.request(str(uuid.uuid4()), store=False, cache={"use-cache": True})

    # LiteLLM stores a reply a moment after sending it.
    async with asyncio.timeout(20):
        await proxy.ask(wire, request, headers=HEADERS | {"x-unstall": "off"})
        await asyncio.sleep(1)
    seen = wire.read(await proxy.ask(wire, request, headers=HEADERS))

    assert (seen.text, seen.unstall["attempts"], len(model.asked)) == ("42", 2, 2)


async def test_a_bridged_turn_that_does_not_mention_store_is_recovered(upstream, proxy):
    upstream.respond = model = Model(Move(), Move("42"))
    response = await proxy.ask(RESPONSES, RESPONSES.request(model="bridged"), headers=HEADERS)
    assert RESPONSES.read(response).text == "42"
    assert nudge.NUDGE_AS_INSTRUCTION in str(model.asked[1]) and nudge.NUDGE_AS_INSTRUCTION not in response.text
