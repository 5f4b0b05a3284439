"""The recovery benchmark, against a scripted upstream on a real socket and a real `unstall serve`."""

import json
import shutil
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench.recovery import apis
from bench.recovery.cli import main
from bench.recovery.jobs import JOB_KINDS, make_job
from bench.recovery.proxy import FORGE_VENV
from bench.recovery.reply import Reply
from bench.recovery.strategies import ROOT
from bench.recovery.tasks import TASK_KINDS, make_task

THOUGHT = "Let me look at what is left. " * 30 + "That is all."
CASES = [make_job(1, kind, index) for kind in JOB_KINDS for index in range(6)]
CASES += [make_task(1, kind, 0) for kind in TASK_KINDS]
AMPLE = 2048


def cap_of(body):
    return body.get("max_tokens") or body.get("max_output_tokens")


def able(body):
    """Makes the right move. With the ample cap it thinks at length first."""
    opening = (body.get("messages") or body["input"])[0]
    prompt = opening["content"] if isinstance(opening["content"], str) else opening["content"][0]["text"]
    task = next(task for task in CASES if task.request["messages"][0]["content"] == prompt)
    calls = {"step": task.expected, "call": [task.expected]}.get(task.kind, [])[:1]
    calls = [call | {"arguments": json.dumps(call["arguments"])} for call in calls]
    text = "" if calls or task.kind == "silent" else json.dumps(task.expected or "Done.")
    thinks = cap_of(body) == AMPLE or task.kind == "silent"
    return Reply(text, THOUGHT * thinks, calls, output_tokens=500 if cap_of(body) == AMPLE else 10)


class Model(ThreadingHTTPServer):
    request_queue_size = 64
    script = staticmethod(able)

    def handle_error(self, request, client_address):
        """A run that fails hangs up on its other requests."""

    @property
    def retries(self):
        return [body for body in self.seen if cap_of(body) != AMPLE]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(body)
        self.server.keys.add(self.headers["authorization"] or self.headers["x-api-key"])
        api = next(api for api in apis.APIS.values() if self.path == f"/v1{api.PATH}")
        match self.server.script(body):
            case Reply() as reply if body.get("stream"):
                status, kind, text = 200, "text/event-stream", api.stream(reply, [])
            case Reply() as reply:
                status, kind, text = 200, "application/json", json.dumps(api.whole(reply))
            case status, value:
                kind, text = "application/json", json.dumps(value)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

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
    return tmp_path / "results"


@pytest.fixture
def bench(model, results, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    fixed = ["--upstream", f"http://127.0.0.1:{model.server_port}/v1", "--model", "m", "--results", str(results)]
    fixed += ["--apis", "chat", "responses"]
    return lambda *args: main([*fixed, "--cases", "step=4", "--strategies", "not-stalled", *args])


def column(results, title, name):
    """Of one of the report's tables, as {strategy: number}."""
    lines = (results / "report.md").read_text().split(f"### {title}\n\n")[1].split("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: int(row[head.index(name)].split()[0]) for row in rows}


@pytest.mark.parametrize(
    ("capture", "api", "finish"),
    [("chat-cap.sse", "chat", "length"), ("responses-cap.sse", "responses", "stop")],
)
def test_a_real_server_s_stall_is_read_and_replayed_with_its_marks(capture, api, finish):
    body = (Path(__file__).parent / "captures" / f"llama-cpp-{capture}").read_text()
    reply = apis.read(api, body)
    assert (reply.is_stall, reply.finish, reply.output_tokens) == (True, finish, 12)
    assert "Okay" in reply.reasoning
    replayed = apis.APIS[api].stream(reply, apis.payloads(body))
    assert apis.read(api, replayed) == reply
    assert "timings" in apis.payloads(replayed)[-1]
    with pytest.raises(ValueError):
        apis.read(api, "\n\n".join(body.split("\n\n")[:4]))


def test_jobs_run_on_messages_too(bench, model, results):
    assert bench("--apis", "messages", "--strategies", "not-stalled", "defaults") == 0
    assert column(results, "A step is left", "right") == {"not-stalled": 4, "defaults": 4}
    assert model.keys == {"sk-secret"} and all("input_schema" in body["tools"][0] for body in model.seen)


def test_every_strategy_gets_the_same_stalled_jobs_on_both_apis(bench, model, results, monkeypatch):
    monkeypatch.setenv("UNSTALL_MODE", "off")
    names = ("not-stalled", "defaults", "one-shot", "length-nudge")
    assert bench("--cases", "step=4", "finished=2", "silent=2", "--strategies", *names) == 0

    assert column(results, "A step is left", "right") == dict(zip(names, (4, 4, 2, 2), strict=True))
    assert column(results, "A step is left", "output tokens") == dict(zip(names, (500, 10, 5, 5), strict=True))
    split = "The right call, by cause and API"
    assert column(results, split, "after stop") == dict(zip(names, (2, 2, 2, 0), strict=True))
    assert column(results, split, "on responses") == dict(zip(names, (2, 2, 1, 1), strict=True))
    assert column(results, "The job is finished", "right")["defaults"] == 2
    assert column(results, "Finished, and silence is asked for", "right")["defaults"] == 2
    assert Counter(map(cap_of, model.seen)).keys() == {AMPLE, 256}
    assert len(model.seen) - len(model.retries) == 8
    assert all(body["stream"] for body in model.seen)
    assert model.keys == {"Bearer sk-secret"}
    assert not any("sk-secret" in path.read_text() for path in results.rglob("*.*"))
    report = (results / "report.md").read_text()
    assert "| 2 + 2 and 2 + 2 | **no** |" in report
    assert "| 4 against 4, of 4 | yes |" in report
    assert "| 0 of 4 to compare with | not run |" in report
    assert "4 of 4 right" in "".join(ElementTree.parse(results / "chart.svg").getroot().itertext())
    assert "client got: " in (results / "replies.md").read_text().split("**defaults: right**")[1]


def test_tasks_are_recovered_behind_a_hidden_cap_and_hidden_reasoning(bench, model, results):
    names = ("nudge+hidden-cap", "nudge+hidden-reasoning")
    assert bench("--cases", *(f"{kind}=1" for kind in TASK_KINDS), "--strategies", *names) == 0
    assert column(results, "All tasks", "right") == dict.fromkeys(names, 4)
    assert {cap_of(body) for body in model.retries} == {256}
    assert Counter("what is left" in json.dumps(body) for body in model.retries) == {True: 4, False: 4}


def test_the_proxy_can_recognise_the_server_unless_it_is_hidden(bench, model, monkeypatch):
    monkeypatch.setattr(Handler, "version_string", lambda self: "llama.cpp")
    for name, role in (("defaults", "assistant"), ("defaults+hidden-server", "user")):
        model.seen.clear()
        assert bench("--cases", "step=1", "--strategies", name) == 0
        assert [body["messages"][-1]["role"] for body in model.retries] == [role]


@pytest.mark.skipif(not FORGE_VENV.exists(), reason="run scripts/setup-forge")
def test_the_peer_gets_every_job_over_chat(bench, model, results):
    assert bench("--strategies", "forge-guardrails") == 0
    assert column(results, "A step is left", "right") == {"forge-guardrails": 4}
    assert [("messages" in body, cap_of(body)) for body in model.retries] == [(True, 256)] * 4


def test_a_rerun_asks_only_for_requests_that_have_changed(bench, model, results, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    config = tmp_path / "mine.toml"
    config.write_text('steps_after_stop = ["resend"]\nsteps_after_cap = ["resend"]')
    model.script = lambda body: able(body) if cap_of(body) == AMPLE else Reply(reasoning="Hm.", output_tokens=10)
    options = ("--cases", "step=2", "--strategies", str(config), "--source", str(tmp_path))
    assert bench(*options) == 0
    assert len(model.retries) == 4  # The same request twice in a trial is two samples.

    model.seen.clear()
    model.script = able
    config.write_text('steps_after_stop = ["resend"]\nsteps_after_cap = ["raise_cap"]')
    assert bench(*options) == 0
    assert [cap_of(body) for body in model.seen] == [512]
    assert column(results, "A step is left", "right") == {str(config): 1}

    (tmp_path / "src/unstall/__main__.py").write_text("raise SystemExit(3)")
    assert bench(*options) == 1
    assert bench(*options, "--report-only") == 0


def test_an_upstream_failure_on_a_retry_is_not_scored(bench, model, results, capsys):
    model.script = lambda body: able(body) if cap_of(body) == AMPLE else (503, {"error": "busy"})
    assert bench("--strategies", "defaults") == 1
    assert "answered 503" in capsys.readouterr().err
    assert not (results / "trials").exists()


def test_a_larger_run_extends_a_smaller_one(bench, model):
    assert bench() == bench("--cases", "step=6") == 0
    assert len(model.seen) == 6


@pytest.mark.parametrize("change", [("--seed", "2"), ("--cap", "128"), ("--model", "x"), ("--apis", "chat")])
def test_resuming_with_other_parameters_is_refused(bench, model, capsys, change):
    assert bench() == 0
    assert bench(*change) == 1
    assert f"was made with {change[0]}" in capsys.readouterr().err
    assert len(model.seen) == 4


def test_a_folder_that_is_not_ours_is_left_alone(bench, results):
    results.mkdir()
    (results / "report.md").write_text("my notes")
    assert bench() == bench("--results", str(results / "report.md")) == 1
    assert [path.read_text() for path in results.iterdir()] == ["my notes"]


def test_a_model_that_never_thinks_costs_a_bounded_number_of_requests(bench, model, capsys):
    model.script = lambda body: Reply("42")
    assert bench() == 1
    assert len(model.seen) == 20
    assert "one that reasons" in capsys.readouterr().err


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
