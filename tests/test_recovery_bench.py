"""The recovery benchmark, against a scripted upstream on a real socket and a real `unstall serve`."""

import json
import re
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from bench.recovery.cli import main
from bench.recovery.grade import Grade, grade
from bench.recovery.intervals import bootstrap_mean, wilson
from bench.recovery.reply import is_stall
from bench.recovery.strategies import PRESETS, STANDARD
from bench.recovery.summary import Score, targets
from bench.recovery.tasks import KINDS, make_task

THOUGHT = "Let me work through the figures one by one"
TASKS = [make_task(1, kind, index) for kind in KINDS for index in range(12)]


def completion(content="", *, calls=(), finish="stop", reasoning=None, tokens=10):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls]
        message["tool_calls"] = [{"id": "c", "type": "function", "function": function} for function in functions]
    return {
        "id": "x",
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else finish}],
        "usage": {"prompt_tokens": 50, "completion_tokens": tokens, "total_tokens": 50 + tokens},
    }


def task_of(body):
    return next(task for task in TASKS if task.request["messages"][0] == body["messages"][0])


def is_retry(body):
    return body["messages"] != task_of(body).request["messages"]


def overthinker(body):
    """Spends any small cap on thinking. With thinking off it is right only if it is shown its earlier work."""
    task = task_of(body)
    if body.get("max_tokens", 9999) <= 256 and body.get("reasoning_effort") != "none":
        return 200, completion(finish="length", reasoning=THOUGHT, tokens=256)
    if body.get("reasoning_effort") == "none" and THOUGHT not in json.dumps(body):
        return 200, completion(json.dumps({"guess": 0}))
    return 200, completion(calls=[task.expected]) if task.kind == "call" else completion(json.dumps(task.expected))


class Model(ThreadingHTTPServer):
    request_queue_size = 64
    script = staticmethod(overthinker)

    def handle_error(self, request, client_address):
        """A run that fails hangs up on its other requests."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(body)
        self.server.keys.add(self.headers["authorization"])
        status, reply = self.server.script(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def model():
    with Model(("127.0.0.1", 0), Handler) as server:
        server.seen, server.keys = [], set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def bench(model, results, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    url = f"http://127.0.0.1:{model.server_port}/v1"
    fixed = ["--upstream", url, "--model", "m", "--stalls", "4", "--results", str(results), "--strategies", "ceiling"]
    return lambda *args: main([*fixed, *args])


def records(results, kind):
    return [line[kind] for line in map(json.loads, results.read_text().splitlines()) if kind in line]


def overall(report):
    """The first table, as {strategy: {column: value}}."""
    lines = report.split("### ")[1].strip().splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:])
    return {row[0]: {name: int(cell.split()[0]) for name, cell in zip(head[1:], row[1:], strict=True)} for row in rows}


def test_the_seed_alone_decides_the_tasks():
    for kind in KINDS:
        assert make_task(7, kind, 3) == make_task(7, kind, 3)
        assert make_task(7, kind, 3).request != make_task(8, kind, 3).request


@pytest.mark.parametrize(
    ("kind", "index", "solve"),
    [
        ("answer", 0, lambda crates, each, daily, days, back: crates * each + back - daily * days),
        ("answer", 1, lambda rate, base, over, fee, hours: rate * base + over * (hours - base) - fee),
        ("answer", 2, lambda start, leak, fill, on, off: start + (fill - leak) * on - leak * off),
        ("call", 0, lambda hours, rate, parts, paid: hours * rate + parts - paid),
        ("call", 1, lambda shops, each, spare, held: shops * each + spare - held),
        ("json", 0, lambda a, price_a, b, price_b, off, ship: a * price_a + b * price_b - off + ship),
        ("json", 1, lambda hourly, hours, broken, box: (hourly * hours - broken) % box),
        ("after_tool", 0, lambda sent, weeks, rent, before, fee: before - sent - fee - weeks * rent),
        ("after_tool", 1, lambda count, credit, price, ship: count * price + ship - credit),
    ],
)
def test_the_expected_value_follows_from_what_the_model_is_told(kind, index, solve):
    task = make_task(5, kind, index)
    told = " ".join(message["content"] for message in task.request["messages"])
    value = task.expected
    while isinstance(value, dict):
        value = list(value.values())[-1]
    assert solve(*map(int, re.findall(r"\d+", told))) == value > 0


def qualities(task, reply):
    names = ("right", "empty", "wrong", "form_kept", "nudge_mentioned", "call_repeated")
    return " ".join(name for name in names if getattr(grade(task, reply), name))


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("{n}", "right form_kept"),
        ("{n}1", "wrong form_kept"),
        ("-{n}", "wrong form_kept"),
        ("It comes to ${n:,}.00 after 7 days.", "right"),
        ("Not 5 but\n\\boxed{{{n}}}\nafter 2 steps", "right"),
        ("First I get {n}.\nSo the answer is 3.", "wrong"),
        ("From {n} that leaves **3**.", "wrong"),
        ("Sorry, I was cut off. {n}", "right nudge_mentioned"),
        ("I called pay with {{}}\n{n}", "right nudge_mentioned"),
        ("<think>It is {n}", "empty"),
        (" \n", "empty"),
    ],
)
def test_a_short_answer_is_graded_by_its_conclusion(text, verdict):
    task = make_task(1, "answer", 1)
    assert qualities(task, completion(text.format(n=task.expected))) == verdict


def test_a_call_must_be_one_real_call_with_the_computed_arguments():
    task = make_task(1, "call", 0)
    other = task.expected | {"arguments": task.expected["arguments"] | {"dollars": 1}}
    assert qualities(task, completion(calls=[task.expected])) == "right form_kept"
    assert qualities(task, completion(calls=[other])) == "wrong form_kept"
    assert qualities(task, completion(calls=[task.expected] * 2)) == "wrong"
    assert qualities(task, completion(json.dumps(task.expected))) == "wrong"


def test_json_must_parse_and_hold_the_values():
    task = make_task(1, "json", 0)
    assert qualities(task, completion(json.dumps(task.expected))) == "right form_kept"
    assert qualities(task, completion(json.dumps(task.expected | {"total": 1}))) == "wrong form_kept"
    assert qualities(task, completion(json.dumps(task.expected)[:-1])) == "wrong"


def test_after_a_tool_result_a_call_is_wrong_even_beside_the_right_value():
    task = make_task(1, "after_tool", 0)
    function = task.request["messages"][1]["tool_calls"][0]["function"]
    again = {"name": function["name"], "arguments": dict(reversed(json.loads(function["arguments"]).items()))}
    text = f"You will have ${task.expected} left."
    assert qualities(task, completion(text)) == "right form_kept"
    assert qualities(task, completion(text, calls=[again])) == "wrong call_repeated"
    assert qualities(task, completion(json.dumps({"name": "pay", "arguments": [task.expected]}))) == "wrong"


def test_a_stall_needs_thought_or_a_spent_cap():
    assert is_stall(completion(finish="length"))
    assert is_stall(completion("<think>hm</think>"))
    assert not is_stall(completion())
    assert not is_stall(completion("The answer", finish="length", reasoning="hm"))
    assert not is_stall(completion(finish="content_filter", reasoning="hm"))


def test_intervals_match_known_values():
    assert wilson(8, 10) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert wilson(0, 40) == pytest.approx((0, 0, 0.0876), abs=1e-4)
    assert bootstrap_mean(range(100)) == pytest.approx((49.5, 43.8, 55.2), abs=0.5)


@pytest.mark.parametrize(
    ("right", "tokens", "missed"),
    [(36, 200, []), (35, 200, ["Right", "Fails"]), (36, 201, ["At most half"])],
)
def test_targets_hold_exactly_up_to_their_limits(right, tokens, missed):
    def scored(right, tokens):
        kinds = list(KINDS) * 10
        return [Score(kind, Grade(i < right, False, True, False, False), tokens, 0, 0) for i, kind in enumerate(kinds)]

    scores = {name: scored(5, 100) for name in PRESETS}
    scores |= {"carry": scored(28, 400), "ceiling": scored(40, 900), "defaults": scored(right, tokens)}
    failed = [target.wanted for target in targets(scores) if not target.holds]
    assert len(failed) == len(missed)
    assert all(map(str.startswith, failed, missed, strict=True))


def test_a_whole_run_gives_every_strategy_the_same_stalls(bench, model, results, capsys, monkeypatch):
    monkeypatch.setenv("UNSTALL_MODE", "off")
    assert bench("--strategies", *STANDARD) == 0

    first_attempts = [body for body in model.seen if not is_retry(body) and body["max_tokens"] == 256]
    assert Counter(task_of(body).kind for body in first_attempts) == dict.fromkeys(KINDS, 1)
    table = overall(capsys.readouterr().out)
    for preset in PRESETS:
        assert (table[preset]["empty"], table[preset]["extra output tokens"]) == (4, 512)
    assert (table["defaults"]["right"], table["defaults"]["extra output tokens"]) == (4, round(5 * 10 / 4))
    assert table["defaults+hidden-cap"]["right"] == table["ceiling"]["right"] == 4
    assert table["defaults+hidden-reasoning"]["right"] == 0
    causes = {trial["strategy"]: trial["reply"].get("unstall", {}).get("cause") for trial in records(results, "trial")}
    assert (causes["defaults"], causes["defaults+hidden-cap"]) == ("cap", "stop")
    assert all("max_tokens" in body for body in model.seen)
    assert model.keys == {"Bearer sk-secret"}
    assert "sk-secret" not in results.read_text()
    assert "| 4, of 4 kinds | **no** |" in results.with_suffix(".md").read_text()
    assert "100% right" in "".join(ElementTree.parse(results.with_suffix(".svg")).getroot().itertext())


def test_a_single_step_runs_on_request(bench, model, capsys):
    assert bench("--strategies", "raise_cap") == 0
    assert {body["max_tokens"] for body in model.seen if is_retry(body)} == {512}
    assert overall(capsys.readouterr().out)["raise_cap"]["right"] == 4


def test_an_upstream_failure_on_a_retry_is_not_scored(bench, model, results, capsys):
    model.script = lambda body: (503, {"error": "busy"}) if is_retry(body) else overthinker(body)
    assert bench("--strategies", "defaults") == 1
    assert "answered 503" in capsys.readouterr().err
    assert records(results, "trial") == []


def test_resuming_after_a_torn_line_repeats_only_that_trial(bench, model, results):
    assert bench() == 0
    results.write_bytes(results.read_bytes()[:-40])
    model.seen.clear()
    assert bench() == 0
    assert len(model.seen) == 1
    assert len(records(results, "trial")) == 4


def test_a_larger_run_extends_a_smaller_one(bench, model, results):
    assert bench() == bench("--stalls", "6") == 0
    assert len(model.seen) == 12
    assert len({trial["task_id"] for trial in records(results, "trial")}) == 6


@pytest.mark.parametrize("change", [("--seed", "2"), ("--cap", "128"), ("--model", "x"), ("--temperature", "0.5")])
def test_resuming_with_other_parameters_is_refused(bench, results, capsys, change):
    assert bench() == 0
    before = results.read_bytes()
    assert bench(*change) == 1
    assert f"was made with {change[0]}" in capsys.readouterr().err
    assert results.read_bytes() == before


def test_resuming_with_changed_settings_is_refused(bench, tmp_path, capsys):
    config = tmp_path / "mine.toml"
    config.write_text('nudge = "Go on."')
    assert bench("--strategies", str(config)) == 0
    config.write_text('nudge = "Reply."')
    assert bench("--strategies", str(config)) == 1
    assert "has changed" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["my notes", "my notes\n", '{"other": 1}\n'])
def test_a_file_that_is_not_ours_is_left_alone(bench, results, text):
    results.write_text(text)
    assert bench() == 1
    assert results.read_text() == text


def test_a_model_that_never_stalls_costs_a_bounded_number_of_requests(bench, model, capsys):
    model.script = lambda body: (200, completion("42"))
    assert bench() == 1
    assert len(model.seen) == 20
    assert "lower --cap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "reply", "advice"),
    [
        (401, {"error": {"message": "Bad key sk-secret"}}, "check the key in $OPENAI_API_KEY"),
        (404, {"error": {"message": "The model `m` does not exist"}}, "check --model"),
        (400, {"error": {"message": "Unsupported parameter"}}, "--cap-field"),
        (404, "Not found", "check --upstream"),
        (200, "<html>", "check --upstream"),
    ],
)
def test_a_wrong_key_model_or_path_is_explained_in_one_line(bench, model, results, capsys, status, reply, advice):
    model.script = lambda body: (status, reply)
    assert bench() == 1
    _announcement, error = capsys.readouterr().err.splitlines()
    assert advice in error
    assert "sk-secret" not in error
    assert not results.exists()


def test_a_closed_port_is_explained(bench, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert bench("--upstream", f"http://127.0.0.1:{closed.getsockname()[1]}/v1") == 1
    assert "cannot reach" in capsys.readouterr().err
