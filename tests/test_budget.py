"""The retry budget and `Retry-After`: what stalls may cost over many turns."""

import asyncio
import pickle
import random
import time
from collections import Counter
from email.utils import formatdate

import pytest

from tests.harness.transcript import Transcript, head_of
from tests.harness.upstream import refusal
from tests.harness.wires import CHAT, CHAT_JSON, events
from unstall.core import budget
from unstall.core.budget import Budget, Budgets
from unstall.core.commands import Ask

STALL, ANSWER = CHAT_JSON.reply("Hm."), CHAT_JSON.reply(text="42")


def retries_for(shared, *replies, now=0, **policy):
    """One turn that stalls, and whose retries get `replies` and then stall."""
    turn, script = Transcript(CHAT_JSON, budget=shared, patience=10**9, **policy), [STALL, *replies]
    turn.now = now
    while turn.start is None:
        turn.reply(script.pop(0) if script else STALL)
    return len(turn.asked)


def spent():
    shared = Budget()
    assert [retries_for(shared) for _ in range(11)] == [2] * 10 + [0]
    return shared


def limited(status=429, **headers):
    reply = refusal("Slow down", status)
    reply.headers += [(name.replace("_", "-"), value) for name, value in headers.items()]
    return reply


async def ask_many(proxy, key, turns, at_once):
    room = asyncio.Semaphore(at_once)

    async def ask():
        async with room:
            response = await proxy.ask(CHAT_JSON, headers={"Authorization": key})
        return response.json()["unstall"]["outcome"]

    return Counter(await asyncio.gather(*(ask() for _ in range(turns))))


@pytest.mark.parametrize("at_once", [1, 30])
async def test_300_hopeless_turns_cost_at_most_400_requests_and_nothing_to_another_key(upstream, proxy, at_once):
    def respond(request):
        return ANSWER if request.headers["authorization"] == "other" and b"Hm." in request.body else STALL

    upstream.respond = respond
    hopeless, other = await asyncio.gather(ask_many(proxy, "key", 300, at_once), ask_many(proxy, "other", 30, 2))
    assert sum(request.headers["authorization"] == "key" for request in upstream.requests) <= 400
    assert (set(hopeless), other) == ({"exhausted", "failed"}, {"recovered": 30})


@pytest.mark.parametrize(
    ("headers", "model", "query", "retried"),
    [
        ({}, "m", "", False),
        ({"User-Agent": "another"}, "m", "", False),
        ({}, "other", "", True),
        ({}, "m", "?key=k", True),
        *(({name: "k"}, "m", "", True) for name in ("Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key")),
    ],
    ids=str,
)
async def test_each_key_and_model_has_its_own_budget(upstream, serve, headers, model, query, retried):
    upstream.respond, proxy = lambda _: STALL, await serve(retry_budget=2)
    await proxy.ask(CHAT_JSON)
    await proxy.http.post(CHAT_JSON.path + query, json=CHAT_JSON.request(model=model), headers=headers)
    assert len(upstream.requests) == 3 + (3 if retried else 1)


def test_a_burst_that_needs_its_second_retries_is_not_held_back():
    shared = Budget()
    turns = [Transcript(CHAT_JSON, budget=shared) for _ in range(100)]
    for reply in (STALL, STALL, ANSWER):
        for turn in turns:
            turn.reply(reply)
    assert {turn.verdict for turn in turns} == {("recovered", None)}


def test_a_burst_whose_failures_end_after_its_recoveries_leaves_no_debt():
    shared = Budget()
    turns = [Transcript(CHAT_JSON, budget=shared) for _ in range(100)]
    for now, (some, reply) in enumerate([(turns, STALL), (turns[:50], ANSWER), *[(turns[50:], STALL)] * 2]):
        for turn in some:
            turn.now = now
            turn.reply(reply)
    assert retries_for(shared, now=4) == 2


@pytest.mark.parametrize("rate", [1, 0.7])
def test_a_model_that_always_stalls_and_mostly_recovers_is_never_held_back(rate):
    shared, rng = Budget(), random.Random(1)
    assert all(retries_for(shared, STALL, *[ANSWER] * (rng.random() < rate)) == 2 for _ in range(500))


def test_time_buys_one_more_try_and_a_recovery_several():
    shared = spent()
    assert [retries_for(shared, now=now) for now in (29, 31, 32)] == [0, 2, 0]
    assert retries_for(shared, ANSWER, now=62) == 1
    assert [retries_for(shared, now=63) for _ in range(6)] == [2] * 5 + [0]


def test_a_crowd_does_not_pass_on_the_one_retry_that_time_has_bought():
    shared = spent()
    turns = [Transcript(CHAT_JSON, budget=shared) for _ in range(30)]
    for turn in turns:
        turn.now = 31
        turn.reply(STALL)
    assert sum(len(turn.asked) for turn in turns) == 1


def test_retries_that_are_refused_drain_it_too():
    shared = Budget()
    assert [retries_for(shared, refusal(), retry_budget=3) for _ in range(4)] == [1, 1, 1, 0]


def test_a_budget_of_0_is_no_limit():
    shared = Budget()
    assert {retries_for(shared, retry_budget=0) for _ in range(30)} == {2}


def test_only_so_many_budgets_are_kept_and_the_one_in_use_stays(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BUDGETS", 3)
    budgets = Budgets()
    busy, idle = budgets.get("busy"), budgets.get("idle")
    for number in range(5):
        budgets.get(number)
        assert budgets.get("busy") is busy
    assert budgets.get("idle") is not idle


async def test_only_a_salted_hash_of_the_key_is_kept(upstream, serve):
    upstream.respond, names = lambda _: STALL, set()
    for proxy in (await serve(), await serve()):
        await proxy.ask(CHAT_JSON, headers={"Authorization": "Bearer sk-secret"})
        assert b"sk-secret" not in pickle.dumps(proxy.app.proxy.budgets)
        names |= set(proxy.app.proxy.budgets._budgets)
    assert len(names) == 2


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (limited(retry_after="3"), 3),
        (limited(503, retry_after="0.5"), 0.5),
        (limited(retry_after="1", retry_after_ms="250"), 0.25),
        (limited(retry_after="Mon, 01 Jan 2001 00:00:00 GMT"), 0),
        (limited(retry_after="-5"), 0),
        (limited(retry_after="nan"), 0),
        (limited(retry_after="1e99"), 3600),
        (limited(retry_after="soon"), None),
        (limited(500, retry_after="3"), None),
        (limited(), None),
    ],
    ids=lambda value: str(getattr(value, "headers", value)),
)
def test_the_forms_of_retry_after(reply, seconds):
    assert head_of(reply).retry_after() == seconds


def test_retry_after_can_be_a_date():
    assert 100 < head_of(limited(retry_after=formatdate(time.time() + 200, usegmt=True))).retry_after() <= 200


@pytest.mark.parametrize("status", [429, 503])
async def test_a_short_wait_is_sat_out_and_uses_up_no_retry(wire, upstream, serve, status):
    upstream.script(wire.reply("Hm."), limited(status, retry_after_ms="20"), wire.reply(text="42"))
    proxy = await serve(max_retries=1)
    seen = wire.read(await proxy.ask(wire))
    assert (seen.text, seen.unstall["attempts"]) == ("42", 2)
    assert upstream.requests[1].body == upstream.requests[2].body
    assert (await proxy.turn())["recovery_seconds"] >= 0.015


def test_the_wait_is_what_was_asked_for_and_there_are_at_most_two():
    turn = Transcript(CHAT_JSON)
    turn.reply(STALL)
    for _ in range(2):
        (ask,) = turn.reply(limited(retry_after="4"))
        assert (type(ask), ask.delay) == (Ask, 4)
        turn.wait(4)
    turn.reply(limited(retry_after="4"))
    assert turn.verdict == ("failed", "status_429")


@pytest.mark.parametrize(
    ("seconds", "options"), [("11", {}), ("5", {"recovery_timeout": 4}), ("9", {"patience": 10})], ids=str
)
def test_there_is_no_wait_that_is_long_or_lacks_the_time(seconds, options):
    turn = Transcript(CHAT_JSON, **options)
    turn.reply(STALL)
    turn.reply(limited(retry_after=seconds))
    assert (len(turn.asked), turn.verdict) == (1, ("failed", "status_429"))


@pytest.mark.parametrize(("now", "delays"), [(1, []), (55, [5]), (61, [0])])
def test_later_turns_send_no_retry_until_the_time_has_passed(now, delays):
    shared = Budget()
    shared.pause(60, 429)
    shared.pause(1, 503)
    turn = Transcript(CHAT_JSON, budget=shared)
    turn.now = now
    assert [command.delay for command in turn.reply(STALL) if isinstance(command, Ask)] == delays


@pytest.mark.parametrize(
    ("reason", "retries"), [("retry_budget", [STALL, STALL]), ("retry_after", [limited(retry_after="60")])]
)
async def test_a_skipped_recovery_has_its_own_reason_everywhere(upstream, serve, reason, retries):
    upstream.script(STALL, *retries, STALL)
    proxy = await serve(retry_budget=2)
    await proxy.ask(CHAT_JSON)

    seen, line = CHAT_JSON.read(await proxy.ask(CHAT_JSON)), await proxy.turn(2)

    assert (seen.reasoning, seen.unstall["reason"], len(upstream.requests)) == ("Hm.", reason, 2 + len(retries))
    assert (line["outcome"], line["reason"], line["attempts"]) == ("failed", reason, 1)
    assert f'{{outcome="failed",reason="{reason}",upstream="default"}} 1.0' in (await proxy.http.get("/metrics")).text
    words = {"retry_budget": "too many retries for this key", "retry_after": "asked for a long pause"}
    assert words[reason] in (await proxy.http.get("/unstall/")).text


async def test_with_on_exhausted_error_a_rate_limit_reaches_the_client_as_one(wire, upstream, serve):
    upstream.script(wire.reply("Hm."), limited(retry_after="60"), wire.reply("Hm."))
    proxy = await serve(on_exhausted="error", stream_mode="buffer")
    for _ in range(2):  # The turn that met the limit, and one that was skipped for it.
        response = await proxy.ask(wire)
        assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
        assert 0 < int(response.headers["retry-after"]) <= 60 and "x-should-retry" not in response.headers


async def test_in_a_stream_that_has_begun_the_rate_limit_is_an_error_event(streamed, upstream, serve):
    upstream.script(streamed.reply("Hm."), limited())
    response = await (await serve(on_exhausted="error")).ask(streamed)
    (error,) = [part["error"] for part in events(response.content) if "error" in part]
    assert error["type"] == "rate_limit_error"


def test_an_attempt_is_not_cancelled_for_a_retry_that_would_be_skipped():
    turn, reply = Transcript(CHAT, budget=spent(), idle_timeout=5), CHAT.reply("Hm.")
    turn.send(head_of(reply), *reply.pieces[:2])
    assert turn.wait(20) == []
