import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.proxy import until
from tests.harness.upstream import HANG, Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON
from unstall.core.outcome import Outcome
from unstall.core.sent import Sent
from unstall.telemetry.metrics import MAX_MODELS, Metrics


def parse(text, upstream="default"):
    """An upstream's series, as {(name without its prefix, other labels in the order of their names): value}."""
    return {
        (sample.name.removeprefix("unstall_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("unstall_") and sample.labels.pop("upstream", upstream) == upstream
    }


async def scrape(proxy, turns):
    if turns:
        await proxy.turn(turns)
    return parse((await proxy.http.get("/metrics")).text)


def counted(series):
    return {key: value for key, value in series.items() if value and key[0].endswith("_total")}


def recorded(outcomes):
    metrics = Metrics()
    for outcome in outcomes:
        metrics.record(outcome)
    return parse(generate_latest(metrics.registry).decode())


async def test_a_healthy_and_a_recovered_turn_are_counted_and_nothing_else(proxy, upstream, wire):
    upstream.script(
        wire.reply(text="hi"),
        wire.reply("Hm.", usage=(100, 7)),
        wire.reply("Hm again.", usage=(120, 9)),
        wire.reply(text="42", usage=(140, 2)),
    )
    await proxy.ask(wire)
    await proxy.ask(wire)
    series, api = await scrape(proxy, 2), wire.api
    assert counted(series) == {
        ("turns_total", api, "m", "healthy"): 1,
        ("turns_total", api, "m", "recovered"): 1,
        ("judged_turns_total", api, "m"): 2,
        ("attempts_total", api, "m"): 4,
        ("stalls_total", api, "stop", "m", "recovered"): 1,
        ("steps_total", api, "stop", "m", "nudge", "false"): 1,
        ("steps_total", api, "stop", "m", "think_less", "true"): 1,
        ("extra_tokens_total", api, "stop", "input", "m"): 260,
        ("extra_tokens_total", api, "stop", "output", "m"): 11,
    }
    assert series["recovery_seconds_count", api, "stop", "m"] == 1


async def test_an_observed_stall_costs_nothing_even_with_no_usage(serve, upstream):
    proxy = await serve(mode="observe")
    upstream.script(CHAT.reply("hm", cut=True, usage=None))
    await proxy.ask(CHAT)
    assert counted(await scrape(proxy, 1)) == {
        ("turns_total", "chat", "m", "observed"): 1,
        ("judged_turns_total", "chat", "m"): 1,
        ("attempts_total", "chat", "m"): 1,
        ("stalls_total", "chat", "cap", "m", "observed"): 1,
    }


async def test_a_retry_that_the_client_left_is_unmetered_rather_than_free(proxy, upstream):
    upstream.script(CHAT.reply("hm"), Reply([], before=[HANG]))
    async with proxy.open(CHAT):
        await upstream.asked(2)
    series = await scrape(proxy, 1)
    assert series["stalls_total", "chat", "stop", "m", "cancelled"] == 1
    assert series["unmetered_retries_total", "chat", "stop", "m"] == 1
    assert (await proxy.turn())["unmetered"] == 1


async def test_a_retry_that_was_never_sent_leaves_the_bill_as_it_was(serve, upstream):
    proxy = await serve(recovery_timeout=1e-20)
    upstream.script(CHAT_JSON.reply("hm", usage=(100, 7)))
    report = (await proxy.ask(CHAT_JSON)).json()["unstall"]
    assert (report["reason"], report.get("unmetered")) == ("recovery_timeout", None)
    assert report["billed_usage"]["total_tokens"] == 107


async def test_series_are_there_before_their_first_event(proxy, upstream):
    before = await scrape(proxy, 0)
    assert before["reasons_total", "error", "status_5xx"] == before["turns_total", "chat", "(other)", "error"] == 0
    upstream.script(CHAT.reply(text="hi"))
    await proxy.ask(CHAT)
    before = await scrape(proxy, 1)
    upstream.script(CHAT.reply("hm", cut=True), CHAT.reply(text="42", usage=None))
    upstream.script(*(CHAT.reply("hm") for _ in range(3)), refusal(status=503))
    for _ in range(3):
        await proxy.ask(CHAT)
    after = await scrape(proxy, 4)
    assert after.keys() == before.keys()
    assert {key[-1] for key in counted(after) if key[0] == "turns_total"} == {
        "healthy",
        "recovered",
        "exhausted",
        "error",
    }


async def test_each_upstream_has_series_of_its_own_from_the_start(serve, upstream):
    proxy = await serve(upstreams={name: {"url": f"{upstream.origin}/SECRET?k=SECRET"} for name in ("a", "b")})
    upstream.script(refusal(status=503))
    await proxy.http.post(f"/to/a{CHAT.path}", json=CHAT.request())
    assert (await proxy.turn())["upstream"] == "a"
    text = (await proxy.http.get("/metrics")).text
    assert [parse(text, name)["reasons_total", "error", "status_5xx"] for name in ("a", "b", "default")] == [1, 0, 0]
    assert parse(text, "a").keys() == parse(text, "b").keys() and "SECRET" not in text + proxy.log.getvalue()


async def test_held_bytes_rise_with_a_turn_and_fall_after_it(serve, upstream):
    proxy = await serve(max_held_total_bytes="8MB")
    upstream.script(CHAT.reply("hm"), Reply([], before=[HANG]))
    async with proxy.open(CHAT, CHAT.request("x" * 50_000)):
        await upstream.asked(2)
        assert (await scrape(proxy, 0))["held_bytes",] > 50_000
    await until(proxy.lines)
    series = await scrape(proxy, 1)
    assert (series["held_bytes",], series["held_limit_bytes",]) == (0, 8 * 2**20)


def test_recovery_times_fill_cumulative_buckets():
    times = [("recovered", 1), ("recovered", 1.5), ("recovered", 400), ("exhausted", 2)]
    series = recorded(
        Outcome(
            "chat", "m", status=200, result=result, cause="cap", sent=(Sent(), Sent("nudge")), recovery_seconds=seconds
        )
        for result, seconds in times
    )
    buckets = [
        series["recovery_seconds_bucket", "chat", "cap", le, "m"] for le in ("0.5", "1.0", "2.5", "300.0", "+Inf")
    ]
    assert buckets == [0, 1, 2, 2, 3]
    assert series["recovery_seconds_sum", "chat", "cap", "m"] == 402.5


def test_only_the_first_models_that_the_upstream_accepts_get_a_label():
    refused = [Outcome("chat", f"typo-{n}", status=404, result="error") for n in range(300)]
    accepted = [Outcome("chat", f"m-{n}", status=200, result="healthy") for n in (*range(MAX_MODELS + 50), 0)]
    series = recorded(refused + accepted)
    assert len([key for key in series if key[0] == "attempts_total" and key[1] == "chat"]) == MAX_MODELS + 1
    assert series["turns_total", "chat", "(other)", "error"] == 300
    assert series["turns_total", "chat", "(other)", "healthy"] == 50
    assert series["turns_total", "chat", "m-0", "healthy"] == 2


@pytest.mark.parametrize(("result", "reason"), [("error", "status"), ("failed", "status_{}")])
def test_the_upstreams_statuses_make_few_reasons(result, reason):
    series = recorded(
        Outcome("chat", status=status if result == "error" else 200, result=result, reason=reason.format(status))
        for status in range(400, 600)
    )
    reasons = {key[2]: value for key, value in counted(series).items() if key[0] == "reasons_total"}
    assert reasons == {"status_4xx": 99, "status_429": 1, "status_5xx": 100}


@pytest.mark.parametrize(
    ("model", "label"),
    [('a"b\\c}', 'a"b\\c}'), ("a\n\r\0b", "a\ufffd\ufffd\ufffdb"), ("\ud83d", "\ufffd"), ("x" * 9999, "x" * 200)],
    ids=["quotes", "controls", "surrogate", "long"],
)
async def test_any_model_name_makes_a_valid_label(proxy, upstream, model, label):
    upstream.script(CHAT.reply(text="hi"))
    await proxy.ask(CHAT, CHAT.request(model=model))
    assert (await scrape(proxy, 1))["turns_total", "chat", label, "healthy"] == 1
