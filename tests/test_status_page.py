import gc
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path
from typing import get_args

import pytest

from tests.harness.browser import chromium, new_tab
from tests.harness.upstream import Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, RESPONSES, chunk, stream
from unstall.config.settings import Settings
from unstall.core import nudge
from unstall.core.outcome import Outcome
from unstall.core.policy import Cause
from unstall.core.sent import Bill, Sent
from unstall.telemetry.metrics import MAX_MODELS, Metrics
from unstall.telemetry.status import page, words
from unstall.telemetry.status.history import LATEST_STALLS, MINUTES, History

ODD_NAMES = {
    '"><img src=x onerror="document.title=1"><script>document.title=2</script>': None,
    "</style></table><h1>&amp; 'x' {y}": None,
    "a\n\0\x1b[31m\u202eb": "a\ufffd\ufffd\ufffd[31m\ufffdb",
    "half \ud83d": "half \ufffd",
    "思考-🧠": None,
    "W" * 50_000: "W" * 200,
}


@pytest.fixture(scope="module")
def devtools():
    with chromium() as url:
        yield url


@pytest.fixture
async def tab(devtools):
    async with new_tab(devtools) as tab:
        yield tab


@pytest.fixture
def turn(upstream):
    async def turn(proxy, model, *replies, wire=CHAT, **request):
        upstream.script(*replies)
        number = len(proxy.lines()) + 1
        await proxy.ask(wire, wire.request(model=model, **request))
        await proxy.turn(number)

    return turn


async def texts(tab, selector):
    return await tab.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.innerText)")


async def rows(tab, table):
    cells = "row => [...row.cells].map(cell => cell.innerText)"
    return await tab.value(f"[...document.querySelectorAll('#{table} tbody tr')].map({cells})")


class Past:
    """A history on a clock that the test moves."""

    def __init__(self):
        self.now = 86_400.0
        self.history = History(Metrics(), lambda: self.now)

    def add(self, result, count=1, model="m", **fields):
        for _ in range(count):
            cause = "stop" if result in ("observed", "recovered", "exhausted", "failed") else None
            outcome = Outcome("chat", model, result=result, **{"status": 200, "cause": cause} | fields)
            self.history.before_counting(outcome)
            self.history.metrics.record(outcome)

    def page(self):
        return page.render(self.history, {"default": Settings(upstream="http://h")}, "localhost:8484")


async def test_the_page_shows_rates_cost_and_the_latest_stalls(proxy, upstream, turn, tab):
    for _ in range(5):
        await turn(proxy, "a", CHAT.reply(text="hi"))
    await turn(proxy, "a", refusal(status=500))
    await turn(proxy, "a", CHAT.reply("Hm."), CHAT.reply(text="42", usage=(1000, 20)))
    stall, answer = RESPONSES.reply("hm", cut=True), RESPONSES.reply(text="42", usage=(500, 1))
    await turn(proxy, "a", stall, answer, wire=RESPONSES)
    await turn(proxy, "a", *(CHAT.reply("Hm.", usage=(30, 3)) for _ in range(3)))
    await turn(proxy, "b", CHAT.reply(text="hi"))
    await tab.open(f"{proxy.url}/unstall/")

    assert await texts(tab, "h1") == ["3 of 9 turns stalled, and 2 were recovered"]
    assert await texts(tab, "#advice, #failures b") == [
        "The other stalls: 1 could not be recovered.",
        "The upstream failed.",
    ]
    assert await rows(tab, "upstreams") == [
        [upstream.origin, "1 of 10 failed", f"{proxy.url}/v1", "recover", "10", "9"]
    ]
    assert await texts(tab, "dd") == ["33.3%\n2 silent stops, 1 spent cap", "66.7%\n2 of 3 stalls", "1,587\n4 retries"]
    assert await texts(tab, "#findings b") == [
        "Not recovered. Every retry stalled too.",
        "The model spent its whole cap thinking.",
    ]
    assert await rows(tab, "models") == [
        ["a", "8", "3", "37.5%", "66.7%", "4", "1,560", "27"],
        ["b", "1", "0", "0%", "\N{EN DASH}", "0", "0", "0"],
    ]
    stalls = await rows(tab, "unrecovered") + await rows(tab, "recovered")
    assert [[*row[1:4], row[5]] for row in stalls] == [
        ["a\nchat", "silent stop", "Every retry stalled too.\nnudge, think_less", "66"],
        ["a\nresponses", "spent cap", "Recovered.\nthink_less", "501"],
        ["a\nchat", "silent stop", "Recovered.\nnudge", "1,020"],
    ]
    assert [row[0].split()[0] for row in stalls] == [line["turn"] for line in proxy.lines()[8:5:-1]]
    assert await tab.value("document.querySelector('#stalls .won').getBoundingClientRect().height") > 10


async def test_observe_mode_says_whether_you_have_the_problem(serve, turn, tab):
    proxy, verdicts = await serve(mode="observe"), []
    for reply in (None, CHAT.reply(text="hi"), CHAT.reply("hm")):
        if reply:
            await turn(proxy, "m", reply)
        await tab.open(f"{proxy.url}/unstall")
        verdicts += await texts(tab, "h1")
    assert verdicts == [
        "No turns yet",
        "No stall in 1 turn",
        "You have this problem: 1 of 2 turns stalled",
    ]
    assert "Set mode to recover" in (await texts(tab, "#findings p"))[0]


FAILURES = {
    "could not be reached": None,
    "refused the key": refusal(status=401),
    "answered with a redirect": Reply([], status=308, headers=[("Location", "/elsewhere")]),
    "a web page": Reply([b"<html>"], "text/html"),
    "no output and no finish": stream(chunk(role="assistant")),
}


@pytest.mark.parametrize("cause", FAILURES)
async def test_failures_lead_the_page_and_are_not_counted_as_free_of_stalls(proxy, upstream, turn, tab, cause):
    for _ in range(20):
        await turn(proxy, "m", CHAT.reply(text="hi"))
    if not FAILURES[cause]:
        await upstream.stop()
    for _ in range(3):
        await turn(proxy, "m", FAILURES[cause])
    await tab.open(f"{proxy.url}/unstall/")
    headline, advice, latest, rate, *_ = await texts(tab, "h1, #advice, #failures div small, dd")
    assert (headline, rate) == ("The last 3 turns failed", "0%\nof 20 answered turns")
    assert cause in advice and proxy.lines()[-1]["turn"] in latest
    assert 'judged_turns_total{api="chat",model="m",upstream="default"} 20' in (await proxy.http.get("/metrics")).text


@pytest.mark.parametrize(
    ("turns", "headline"),
    [
        ("x", "The last turn failed"),
        ("...x...x", "2 of the last 8 turns failed"),
        ("." * 30 + "x", "No stall in 30 turns"),
        ("x" * 30 + "." * 16, "No stall in 16 turns"),
        ("." * 30 + "hhh", "The last 3 turns failed"),
        ("." * 30 + "ccc", "No stall in 30 turns"),
    ],
)
def test_the_headline_follows_the_latest_turns(turns, headline):
    past = Past()
    for kind in turns:  # `h` is a client that gave up on a hanging upstream, and `c` one that left during the reply.
        result = {".": "healthy", "x": "error"}.get(kind, "cancelled")
        past.add(result, status=0 if kind == "h" else 200, reason="upstream_cut" if kind == "x" else None)
    assert f"<h1>{headline}</h1>" in past.page()


async def test_the_page_names_each_upstream_but_no_key_in_its_url(serve, upstream, tab):
    url = f"{upstream.origin}/SECRET/v1?key=SECRET"
    proxy = await serve(upstream="", upstreams={"a": {"url": url}, "b": {"url": url, "mode": "observe"}})
    upstream.script(CHAT.reply(text="hi"), refusal(status=404))
    for name in "ab":
        await proxy.http.post(f"/to/{name}{CHAT.path}", json=CHAT.request())
    await proxy.turn(2)
    await tab.open(f"{proxy.url}/unstall/")
    assert await texts(tab, "h1, #models tbody th") == ["The last turn to b failed", "m\na"]
    assert await rows(tab, "upstreams") == [
        [f"a\n{upstream.origin}", "working", f"{proxy.url}/to/a/v1", "recover", "1", "1"],
        [f"b\n{upstream.origin}", "failing", f"{proxy.url}/to/b/v1", "observe", "1", "0"],
    ]
    assert "SECRET" not in (await proxy.http.get("/unstall/")).text


async def test_a_browser_at_the_bare_address_comes_to_the_page_and_other_clients_to_the_upstream(proxy, upstream, tab):
    await tab.open(proxy.url)
    assert (await tab.value("location.pathname"), upstream.requests) == ("/unstall/", [])
    assert "unscripted" in (await proxy.http.get("/")).text


def test_recoveries_push_no_unrecovered_stall_off_the_page():
    past = Past()
    past.add("exhausted", id="the-one")
    past.add("recovered", 10 * LATEST_STALLS)
    assert "the-one" in past.page().partition('id="unrecovered"')[2]


def test_every_reason_in_the_manual_has_words_and_they_name_only_real_settings():
    docs = Path(__file__).parent.parent / "docs"
    table = (docs / "recovery.md").read_text().partition("## Outcomes")[2].partition("\n## ")[0]
    listed = {word for row in re.findall(r"^\|.*\|(.*)\|$", table, re.M) for word in re.findall(r"`(\w+)`", row)}
    reasons = listed - {"text", "tool_call", "other_output", "status"} | nudge.CORRECTIONS.keys()
    assert len(reasons) > 30 and reasons <= {*words.FAILURES, *words.UNRECOVERED, *words.LEFT_ALONE}
    assert (*words.CAUSES,) == get_args(Cause)
    said = str([words.FAILURES, words.UNRECOVERED, words.LEFT_ALONE, words.HINTS])
    others = {"previous_response_id", "upstream_request_id", "raise_cap", "steps_after_"}
    assert set(re.findall(r"`([a-z]+_[a-z_]+)`", said)) - others <= Settings.model_fields.keys()


@pytest.mark.parametrize(
    ("result", "fields", "help"),
    [
        ("left_alone", {"reason": "empty"}, "recover_empty"),
        ("failed", {"reason": "retry_budget"}, "retry_budget"),
        ("failed", {"reason": "upstream_timeout"}, "upstream_timeout"),
        ("exhausted", {}, "max_retries"),
        ("observed", {"mode": "recover"}, "steps_after_"),
        ("recovered", {"cause": "cut"}, "idle_timeout"),
        ("recovered", {"sent": (Sent(), Sent("nudge", Bill(unmetered=1)))}, "upstream_request_id"),
    ],
)
def test_a_finding_names_what_helps(result, fields, help):
    past = Past()
    past.add(result, **fields)
    assert f"<code>{help}</code>" in past.page().partition("What should I change?")[2].partition("</ul>")[0]


def test_the_proxy_starts_without_the_libraries_of_its_own_pages():
    start = "import sys; from unstall.proxy.app import *; App(Settings(upstream='http://h')); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", start], capture_output=True, text=True, check=True).stdout.split()
    assert "aiohttp" in modules and not {"fastapi", "jinja2"} & {*modules}


async def test_retries_with_no_usage_are_not_shown_as_free(proxy, turn, tab):
    await turn(proxy, "never", CHAT.reply("hm", usage=None), CHAT.reply(text="42", usage=None))
    await turn(proxy, "partly", CHAT.reply("hm"), CHAT.reply("hm", usage=None), CHAT.reply(text="42", usage=(8, 2)))
    await turn(proxy, "retries", CHAT.reply("hm", usage=None), CHAT.reply(text="42", usage=(4, 1)))
    await tab.open(f"{proxy.url}/unstall/")
    costs = {row[0]: row[-2:] for row in await rows(tab, "models")}
    assert costs == {"never": ["unknown", "unknown"], "partly": ["≥ 8", "≥ 2"], "retries": ["4", "1"]}
    assert (await texts(tab, "dd"))[2] == "≥ 15\n4 retries, of which 2 reported no usage"


@pytest.mark.parametrize("width", [320, 700, 980, 1100])
async def test_a_model_name_stays_text_and_inside_the_window(proxy, turn, tab, width):
    for name in ODD_NAMES:
        stall = RESPONSES.reply("hm", usage=(1_000_000, 9000))  # The widest row: it ends as `upstream_invalid`.
        await turn(proxy, name, stall, stall, Reply([], before=[b"no HTTP\r\n\r\n"]), wire=RESPONSES)
    await tab.open(f"{proxy.url}/unstall/", width=width)
    shown = [text or name for name, text in ODD_NAMES.items()]
    assert await texts(tab, "#models tbody th") == shown
    assert await texts(tab, "#unrecovered bdi") == shown[::-1]
    hidden = "[...document.querySelectorAll('th, td')].filter(cell => cell.scrollHeight > cell.clientHeight + 1)"
    assert await tab.value(f"{hidden}.length") == 0
    assert await texts(tab, "img, script, bdi *") == []
    assert await tab.value("document.documentElement.scrollWidth") == width


async def test_the_page_loads_nothing_else_and_its_policy_allows_only_its_own_style(proxy, upstream, turn, tab):
    await turn(proxy, "m", CHAT.reply("hm"), CHAT.reply(text="42"))
    backgrounds = set()
    for scheme in ("light", "dark"):
        await tab.open(f"{proxy.url}/unstall/", scheme=scheme)
        backgrounds.add(await tab.value("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert tab.events("Log.entryAdded") == []
    urls = {event["request"]["url"] for event in tab.events("Network.requestWillBeSent")}
    assert urls - {"data:,"} == {f"{proxy.url}/unstall/"}

    await tab.value("""for (const [tag, text] of [['script', 'document.title = 1'], ['style', 'h1 {display: none}']])
        document.body.append(Object.assign(document.createElement(tag), {textContent: text}))""")
    assert await tab.value("document.title") == "unstall"
    assert await tab.value("getComputedStyle(document.querySelector('h1')).display") == "block"
    assert [request.method for request in upstream.requests] == ["POST", "POST"]  # No /favicon.ico.


async def test_the_page_holds_no_content(proxy, turn):
    stall, answer = CHAT_JSON.reply("SECRET thought"), CHAT_JSON.reply(text="SECRET answer")
    await turn(proxy, "m", stall, answer, wire=CHAT_JSON, prompt="SECRET prompt")
    html = (await proxy.http.get("/unstall/")).text
    assert "Latest recoveries" in html and "SECRET" not in html


async def test_the_empty_page_gives_the_base_url_as_text(proxy):
    assert f"<code>{proxy.url}/v1</code>" in (await proxy.http.get("/unstall/")).text
    assert "http://&lt;b&gt;/v1" in (await proxy.http.get("/unstall/", headers={"host": "<b>"})).text


async def test_the_page_moves_to_the_admin_port(serve):
    proxy = await serve(admin_port=0)
    assert "No turns yet" in (await proxy.http.get(f"{proxy.server.urls[1]}/unstall/")).text
    assert "unscripted" in (await proxy.http.get("/unstall/")).text


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        ({"healthy": 99}, "too few to rule stalls out"),
        ({"healthy": 600}, "likely below 0.5%"),
        ({"healthy": 5000, "observed": 1}, "<b>&lt;0.1%</b>"),
        ({"recovered": 5000, "exhausted": 1}, "<b>99.9%</b>"),
    ],
)
def test_the_page_claims_no_more_than_the_counts_show(turns, words):
    past = Past()
    for result, count in turns.items():
        past.add(result, count)
    assert words in past.page()


def test_the_chart_puts_each_turn_in_its_period_and_widens_with_the_uptime():
    past = Past()
    past.add("healthy", 7)
    past.now += 60
    past.add("recovered")
    past.add("exhausted")
    past.now += 120
    past.add("healthy")
    past.now += 60
    assert past.history.periods(4, 1) == [(2, 2, 1), (0, 0, 0), (1, 0, 0), (0, 0, 0)]
    assert past.history.periods(2, 3) == [(9, 2, 1), (1, 0, 0)]
    assert "turns per minute (peak 7)" in past.page()
    past.now += 3600
    assert "turns per 3 minutes (peak 9)" in past.page()
    past.now += 86_400
    assert "turns per 24 minutes (peak 0)" in past.page()


def test_memory_and_the_page_stop_growing():
    past, bills = Past(), (Sent(), Sent("nudge"))

    def a_day():
        for _ in range(MINUTES):
            past.now += 60
            past.add("recovered", sent=bills)
        gc.collect()  # It also empties the lists of freed tuples.
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        _, first, second = a_day(), a_day(), a_day()  # The first day's counts are small, shared integers.
    finally:
        tracemalloc.stop()
    assert second - first < first / 3
    for number in range(3 * MAX_MODELS):
        past.add("recovered", model=f"m-{number}")
    assert past.page().count('<th scope="row">') == 1 + (MAX_MODELS + 1) + LATEST_STALLS
