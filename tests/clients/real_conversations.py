"""Each real client, on each API that it speaks, on each path to the upstream."""

import asyncio
import json

import pytest

from tests.clients.clients import CLIENTS, Codex, LangChain, OpenaiNode, OpenaiPython, PydanticAi, Shown, VercelAi
from tests.clients.model import Model, Move
from tests.harness.wires import NUDGES
from unstall.apis.chat.splice import ChatSplice
from unstall.apis.messages.splice import MessagesSplice
from unstall.apis.responses.splice import ResponsesSplice
from unstall.core import nudge
from unstall.core.verdict import EXHAUSTED

PATHS = ("direct", "stacked", "litellm", "litellm_bridge")
OUR_WORDS = (*NUDGES, nudge.PLACEHOLDER, *nudge.CORRECTIONS.values())
STALL = Move()


def cases(paths=PATHS, kinds=CLIENTS, when=lambda form: True):
    rows = [
        pytest.param(kind, form, path, id=f"{kind.name}-{form}-{path}")
        for path in paths
        for kind in kinds
        for form in filter(when, kind.forms)
        # The bridge takes only Responses, and needs a database to store them.
        if path != "litellm_bridge" or (form.api == "responses" and not form.stored)
        if not (path.startswith("litellm") and kind in (LangChain, PydanticAi))
        if path != "litellm" or form.api != "messages"
    ]
    return pytest.mark.parametrize(("kind", "form", "path"), rows)


def cannot_read_thoughts(kind, form, path):
    """LiteLLM's bridge sends reasoning text in a shape that these clients refuse, with or without us."""
    return path == "litellm_bridge" and (kind is VercelAi or (kind is OpenaiNode and form.stream))


@pytest.fixture
def script(kind, form, path, upstream):
    def script(*moves, hidden=False):
        upstream.respond = Model(*moves, hidden=hidden or cannot_read_thoughts(kind, form, path))
        return upstream.respond

    return script


def answer(form, text, **options):
    return Move(json.dumps({"answer": text}) if form.structured else text, **options)


def nudged(model):
    """For each generation, whether the model read any of our words."""
    return [any(words in json.dumps(model.chain(body)) for words in OUR_WORDS) for body in model.asked]


@cases()
async def test_a_stalled_turn_and_the_next_one_finish(kind, form, script, connect):
    # An agent's first retry makes the call again, which must not reach it.
    opening = [Move(call=kind.call), STALL, Move(call=kind.call)] if kind.call else [STALL]
    model = script(*opening, answer(form, "It is 42."), answer(form, "It is 43."))
    client = await connect()

    shown = await client.converse("What is 6 x 7?", "And one more?")

    assert shown == [Shown("It is 42."), Shown("It is 43.")]
    assert nudged(model) == ([False, False, True, True, False] if kind.call else [False, True, False])
    assert client.tool_runs == bool(kind.call)
    assert not kind.call or nudge.CORRECTIONS["repeated_call"] in json.dumps(model.asked[3])
    assert "It is 42." in json.dumps(model.chain(model.asked[-1]))
    assert len(model.refused) <= (form.api == "responses" and form.stream and not form.stored)  # The replay repair.
    assert form.api != "messages" or '"signature"' in json.dumps(model.asked[-1])


@cases(["direct"], when=lambda form: form.api == "messages")
async def test_a_recovered_call_comes_back_after_attempt_1s_signed_thinking(kind, script, connect):
    model = script(STALL, Move(call=kind.call), Move("It is 42."), Move("It is 43."))
    client = await connect()

    shown = await client.converse("What is 6 x 7?", "And one more?")

    assert (shown, client.tool_runs, model.refused) == ([Shown("It is 42."), Shown("It is 43.")], 1, [])
    assert nudged(model) == [False, True, False, False]
    said = next(message for message in model.asked[-1]["messages"] if message["role"] == "assistant")
    assert [block["type"] for block in said["content"]] == ["thinking", "tool_use"]


@cases(["direct", "litellm_bridge"], when=lambda form: form.stream)
async def test_a_stall_with_hidden_reasoning_and_the_next_turn_finish(form, script, connect):
    model = script(STALL, answer(form, "It is 42."), answer(form, "It is 43."), hidden=True)

    shown = await (await connect()).converse("What is 6 x 7?", "And one more?")

    assert shown == [Shown("It is 42."), Shown("It is 43.")]
    assert nudged(model) == [False, True, False]


@cases(["direct"], when=lambda form: form.stream and not form.stored)
async def test_after_a_buffered_recovery_the_next_turn_needs_no_repair(form, script, connect):
    model = script(STALL, answer(form, "It is 42."), answer(form, "It is 43."))

    shown = await (await connect(stream_mode="buffer")).converse("What is 6 x 7?", "And one more?")

    assert shown == [Shown("It is 42."), Shown("It is 43.")]
    assert (nudged(model), model.refused) == ([False, True, False], [])


# Claude refuses a history with a turn of only thinking, with or without us. pydantic-ai asks again by itself.
@cases(
    kinds=[kind for kind in CLIENTS if kind is not PydanticAi],
    when=lambda form: not form.structured and form.api != "messages",
)
async def test_an_exhausted_recovery_takes_three_attempts_and_the_next_turn_finishes(form, script, connect):
    model = script(STALL, STALL, STALL, answer(form, "It is 43."))

    shown = await (await connect()).converse("What is 6 x 7?", "And one more?")

    assert shown == [Shown(), Shown("It is 43.")]
    assert nudged(model) == [False, True, True, False]


@cases(["litellm_bridge"], [OpenaiNode, VercelAi])
async def test_which_clients_refuse_the_bridges_reasoning_without_us(kind, form, path, upstream, gateway, connect):
    upstream.respond = Model(answer(form, "It is 42."))
    client = await connect()
    client.url = f"{gateway.origin}/v1"

    (shown,) = await client.converse("What is 6 x 7?")

    assert bool(shown.error) == cannot_read_thoughts(kind, form, path)


@cases(kinds=[OpenaiPython])
async def test_a_spent_cap_is_retried_with_the_effort_that_suits_the_turn(form, script, connect):
    drafts = [Move("A draft.")] * form.structured
    model = script(Move(cut=True), *drafts, answer(form, "It is 42."))

    assert await (await connect()).converse("What is 6 x 7?") == [Shown("It is 42.")]

    efforts = [body.get("reasoning_effort") or body.get("reasoning", {}).get("effort") for body in model.asked]
    assert efforts == [None, *["none"] * len(drafts), "low" if form.stored else "none"]


@cases(["direct"], when=lambda form: not form.structured)
async def test_the_error_for_an_exhausted_recovery_is_shown_and_not_retried(script, connect):
    model = script(STALL, STALL, STALL)

    (shown,) = await (await connect(on_exhausted="error")).converse("What is 6 x 7?")

    assert EXHAUSTED in shown.error
    assert len(model.asked) == 3


@cases(["direct", "litellm_bridge"], when=lambda form: form.stream)
async def test_keep_alives_during_a_slow_retry_do_no_harm(kind, form, script, connect, monkeypatch):
    # Codex has a timer that only keep-alives hold off, and its retry outlasts that timer.
    monkeypatch.setattr(Codex, "idle_ms", 6000)
    wanted, sent, enough = 80 if kind is Codex else 3, [], asyncio.Event()

    def counted(keep_alive):
        def count(splice):
            sent.append(keep_alive(splice))
            if sum(map(bool, sent)) >= wanted:
                enough.set()
            return sent[-1]

        return count

    for splice in (ChatSplice, ResponsesSplice, MessagesSplice):
        monkeypatch.setattr(splice, "keep_alive", counted(splice.keep_alive))
    model = script(Move(cut=True), *[Move("A draft.")] * form.structured, answer(form, "It is 42.", before=[enough]))

    # With tools on offer, the default ladder would withhold this hasty answer as an early end.
    client = await connect(keep_alive=0.1, steps_after_cap=["think_less"] if kind.call else None)

    assert await client.converse("What is 6 x 7?") == [Shown("It is 42.")]
    assert nudged(model) == [False, *[True] * form.structured, True]
