"""What LiteLLM does to a retry on its way, whichever the client."""

import uuid

import pytest

from tests.clients.gateway import KEY
from tests.clients.model import Model, Move
from tests.harness.upstream import refusal
from tests.harness.wires import CHAT_JSON, MESSAGES, RESPONSES, RESPONSES_JSON
from unstall.core import nudge

HEADERS = {"Authorization": f"Bearer {KEY}"}


def room(wire):
    return {"max_tokens": 1000} if wire.path == MESSAGES.path else {}


@pytest.fixture
def path():
    return "litellm"


@pytest.fixture
async def proxy(serve, gateway):
    return await serve(upstream=gateway.origin)


async def test_an_effort_reaches_a_model_that_litellm_does_not_know(upstream, proxy):
    upstream.respond = model = Model(Move(cut=True), Move("42"))
    request = RESPONSES.request(store=False)
    seen = RESPONSES.read(await proxy.ask(RESPONSES, request, headers=HEADERS))
    assert (seen.text, seen.unstall["steps"], len(model.asked)) == ("42", ["think_less"], 2)
    assert upstream.requests[1].json["reasoning"] == {"effort": "none"}


async def test_a_retry_that_a_guardrail_refuses_is_not_sent_again(wire, upstream, proxy):
    upstream.respond = model = Model(Move(), Move("42"))  # The guardrail blocks a word of the carried reasoning.
    await proxy.ask(wire, wire.request(store=False, **room(wire), guardrails=["words"]), headers=HEADERS)
    assert ((await proxy.turn())["reason"], len(model.asked)) == ("status_400", 1)


@pytest.mark.parametrize("model", ["m", "bridged"])
async def test_a_retry_that_a_policy_refuses_is_not_sent_again(wire, upstream, proxy, model):
    stall = Model(Move())
    upstream.respond = lambda request: refusal("No.", code="content_filter") if stall.asked else stall(request)

    response = await proxy.ask(wire, wire.request(model=model, store=False, **room(wire)), headers=HEADERS)

    assert (response.status_code, len(upstream.requests)) == (200, 2)


@pytest.mark.parametrize("wire", [CHAT_JSON, RESPONSES_JSON], ids=repr)
async def test_a_cached_stall_does_not_answer_the_retry(wire, upstream, serve, gateway):
    proxy = await serve(upstream=gateway.origin, steps_after_stop=["resend"])
    request = wire.request(str(uuid.uuid4()), store=False, cache={"use-cache": True})

    upstream.respond = Model(*[Move()] * 50)
    for sent in range(1, 51):  # LiteLLM stores a reply a moment after sending it.
        await proxy.ask(wire, request, headers=HEADERS | {"x-unstall": "off"})
        if len(upstream.requests) < sent:
            break

    upstream.respond = model = Model(Move("42"))
    seen = wire.read(await proxy.ask(wire, request, headers=HEADERS))

    assert (seen.text, seen.unstall["attempts"], len(model.asked)) == ("42", 2, 1)


async def test_a_bridged_turn_that_does_not_mention_store_is_recovered(upstream, proxy):
    upstream.respond = model = Model(Move(), Move("42"))
    response = await proxy.ask(RESPONSES, RESPONSES.request(model="bridged"), headers=HEADERS)
    assert RESPONSES.read(response).text == "42"
    assert nudge.NUDGE_AS_INSTRUCTION in str(model.asked[1]) and nudge.NUDGE_AS_INSTRUCTION not in response.text
