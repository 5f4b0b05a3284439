"""`unstall doctor` against scripted models, over real sockets."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from tests.harness.command import run
from tests.harness.upstream import CUT, HANG, RESET, SSE, Reply, json_reply, refusal
from tests.harness.wires import CHAT, MESSAGES, RESPONSES, chunk, stream
from unstall.commands import client
from unstall.commands.doctor.link import key_variable
from unstall.commands.doctor.trials import ANSWER, is_right
from unstall.commands.doctor.visit import Visit
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.proxy.pool import PROBATION_SECONDS

NAME = "the[1].model"
THOUGHT = "count."  # How the stall ends, and so what a retry carries.
STREAMS = (CHAT, RESPONSES, MESSAGES)
ORDER = [("order_labels", f'{{"bags": {ANSWER}}}')]


def model(answers, *, ends_early=lambda wire, body: False, apis=(CHAT,)):
    """A model that spends its cap thinking, unless `answers(wire, body)` is true or is a reply."""

    def respond(request):
        if request.method == "GET":
            return json_reply({"data": [{"id": NAME}]})
        wire, body = next(each for each in STREAMS if request.target.endswith(each.path)), request.json
        answer = answers(wire, body) if wire in apis else refusal("Not found", 404)
        if isinstance(answer, Reply):
            return answer
        if "tools" in body and THOUGHT in str(body) and ends_early(wire, body):
            return wire.reply(text="The labels are ordered.")
        if not answer:
            return wire.reply(f"Let me think, and {THOUGHT}", cut=True)
        return wire.reply(calls=ORDER) if "tools" in body else wire.reply(text=ANSWER)

    return respond


def effort_none(wire, body):
    return wire.effort(body) == "none"


def raised(wire, body):
    return body[wire.cap] > 65


@pytest.fixture
def visit(upstream, capsys):
    async def visit(respond, **settings):
        """What the doctor prints, and the policy that its TOML gives the model."""
        upstream.respond = respond
        await Visit(Settings(upstream=upstream.origin, **settings), "", 65).run(None)
        out = capsys.readouterr().out
        assert len(upstream.requests) <= int(re.match(r"At most (\d+) requests", out)[1])
        return out, Settings(upstream=upstream.origin, **tomllib.loads(out[out.index("[models.") :])).policy(NAME)

    return visit


async def test_the_doctor_says_first_what_it_will_ask_and_then_what_works(upstream):
    def answers(wire, body):
        if "enable_thinking" in body:
            return refusal("Unknown\nfield sk-1")
        if "tools" in body and THOUGHT not in str(body):  # Meanwhile the pool sees that connections stay open.
            return replace(wire.reply(f"Let me think, and {THOUGHT}", cut=True), before=[PROBATION_SECONDS + 0.2])
        return effort_none(wire, body) or "tools" in body

    upstream.respond = model(answers, apis=STREAMS)

    status, out, progress = await run("doctor", "--upstream", f"{upstream.origin}/v1/", OPENAI_API_KEY=" sk-1\n")

    promised = int(re.match(r"At most (\d+) requests", out)[1])
    assert status == 0 and len(upstream.requests) <= promised
    assert progress.splitlines()[-1].startswith(f"[{len(upstream.requests)}/{promised}] ")
    assert {request.headers["authorization"] for request in upstream.requests} == {"Bearer sk-1"}
    assert all(request.json["stream"] for request in upstream.requests[1:])
    assert len({request.dropped for request in upstream.requests}) < len(upstream.requests) / 2  # Connections.
    anthropic = {(r.headers.get("x-api-key"), r.headers.get("anthropic-version"), r.target) for r in upstream.requests}
    assert [each for each in anthropic if each[0] or each[1]] == [("sk-1", "2023-06-01", MESSAGES.path)]
    for api in ("chat", "responses", "messages"):
        assert re.search(rf"{api} +question +defaults +answered\n", out)
        assert re.search(rf"{api} +question +think_less +default +no +5 +answered\n", out)
        assert re.search(
            rf"{api} +question +think_less +enable_thinking +refused: HTTP 400, Unknown field \.\.\.\n", out
        )
        assert re.search(rf"{api} +question +nudge +yes +5 +stalled again\n", out)
        assert re.search(rf"{api} +job +defaults +no +5 +went on\n", out)
    assert "The defaults work" in out


async def test_the_doctor_keeps_its_own_traffic_away_from_an_http_proxy(upstream):
    upstream.respond = model(effort_none)  # It is the HTTP proxy too.
    variables = {"http_proxy": upstream.origin, "no_proxy": "", "NO_PROXY": ""}
    _, out, _ = await run("doctor", "--upstream", upstream.origin, **variables)
    assert all(request.target.startswith(f"{upstream.origin}/") for request in upstream.requests)
    assert "The defaults work" in out


@pytest.mark.parametrize(
    ("formatted", "result"),
    [
        (lambda wire: wire.reply(text=f'{{"bags": {ANSWER}}}'), "no +10 +answered"),
        (lambda wire: wire.reply(text=ANSWER), "no +10 +rejected: bad_format"),
        (lambda _: refusal("No formats here"), "no +5 +refused: HTTP 400, No formats here"),
    ],
)
async def test_the_doctor_tries_a_draft_and_then_the_format(visit, formatted, result):
    def answers(wire, body):
        return formatted(wire) if "json_schema" in str(body) else effort_none(wire, body)

    out, _ = await visit(model(answers, apis=(CHAT, RESPONSES)))
    assert re.findall(rf"(\w+) +question +draft +{result}\n", out) == ["chat", "responses"]


async def test_a_draft_that_the_cap_cut_is_followed_up_too(visit):
    def answers(wire, body):
        if "json_schema" in str(body):
            return wire.reply(text=f'{{"bags": {ANSWER}}}')
        return effort_none(wire, body) and wire.reply(text="First, the", cut=True)

    out, _ = await visit(model(answers))
    assert re.search(r"draft +no +10 +answered\n", out) and "The upstream failed" not in out


async def test_the_doctor_advises_the_switch_that_works(visit):
    _, policy = await visit(model(lambda _, body: body.get("enable_thinking") is False))
    assert policy.thinking_off["enable_thinking"] is False


async def test_the_doctor_advises_another_step_when_no_switch_works(visit):
    _, policy = await visit(model(raised))
    assert policy.steps_after_cap == ("raise_cap",)


async def test_the_doctor_does_not_praise_defaults_whose_every_reply_is_wrong(visit):
    out, _ = await visit(
        model(lambda wire, body: effort_none(wire, body) and "tools" not in body and wire.reply(text="7"))
    )
    assert re.search(r"defaults +answered wrongly", out) and "The defaults work" not in out


async def test_the_doctor_does_not_praise_defaults_that_were_wrong_for_a_switch_that_was_right(visit):
    right = model(effort_none)

    def respond(request):  # Only the trial of the defaults comes straight from a proxy that recovers.
        is_wrong = request.headers["x-unstall"] == "observe" and "x-unstall-retry" in request.headers
        return CHAT.reply(text="7") if is_wrong else right(request)

    out, _ = await visit(respond)
    assert re.search(r"defaults +answered wrongly", out) and re.search(r"default +no +5 +answered\n", out)
    assert "The defaults work" not in out


@pytest.mark.parametrize("text", ["54", "**54** full bags, and 13 left over.", "931 / 17 = 54.76\nSo 54.\nDone!"])
def test_a_right_answer_is_right_in_any_wording(text):
    assert is_right(text)


@pytest.mark.parametrize("text", ["", "154", "540", "54.76", "54 x 17 = 918\nThe answer is 13.", "54, rounded up: 55"])
def test_a_wrong_answer_is_not_right_for_having_the_digits_in_it(text):
    assert not is_right(text)


async def test_the_defaults_work_for_a_model_that_can_only_think_less(visit):
    def answers(wire, body):
        if effort_none(wire, body):
            return refusal("Unsupported value of reasoning_effort")
        return "tools" in body or (wire.effort(body) == "low" and wire.reply("So.", ANSWER))

    assert "The defaults work" in (await visit(model(answers)))[0]


async def test_advice_to_fall_back_names_the_model(visit):
    _, policy = await visit(model(lambda _, body: body["model"] == "big"), fallback_model="big")
    assert (policy.steps_after_cap, policy.fallback_model) == (("fallback",), "big")


async def test_an_api_that_a_gateway_closes_to_the_key_is_skipped(visit):
    def answers(wire, body):
        return refusal("Not for you", 403) if wire is MESSAGES else effort_none(wire, body)

    assert "The defaults work" in (await visit(model(answers, apis=STREAMS)))[0]


@pytest.mark.parametrize(
    ("url", "vendor"),
    [
        ("https://api.anthropic.com", "ANTHROPIC"),
        ("https://gateway.test/anthropic", "ANTHROPIC"),
        ("http://gateway.test", "OPENAI"),
        ("https://api.openai.com/v1", "OPENAI"),
    ],
)
def test_anthropics_key_goes_only_where_anthropics_clients_send_it(monkeypatch, url, vendor):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "k")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gateway.test/anthropic")
    assert key_variable(url) == f"{vendor}_API_KEY"


async def test_the_doctor_advises_neither_defaults_nor_a_switch_nor_a_step_that_ends_a_job_early(visit):
    out, policy = await visit(model(lambda _, body: THOUGHT in str(body), ends_early=lambda *asked: not raised(*asked)))
    for tried in ("defaults", r"think_less +\S+", "nudge"):
        assert re.search(rf"chat +job +{tried} +no +(5|10) +ended early\n", out)
    assert (policy.steps_after_cap, policy.steps_after_stop, policy.thinking_off) == (("raise_cap",),) * 2 + (None,)


async def test_when_everything_ends_a_job_early_the_doctor_advises_to_pass_the_stall(visit):
    _, policy = await visit(model(effort_none, ends_early=lambda *_: True))
    assert policy.mode == "observe"


async def test_the_doctor_says_when_it_could_not_try_a_job(visit):
    out, _ = await visit(model(lambda wire, body: "tools" in body or effort_none(wire, body)))
    assert "no stall in mid-job" in out and " job " not in out


async def test_the_doctor_asks_in_the_form_that_the_upstream_takes(visit, upstream):
    def answers(_, body):
        if "max_tokens" in body:
            return refusal("Use max_completion_tokens")
        return "stream_options" in body and refusal("Unknown field stream_options", 422)

    await visit(model(answers))
    assert 130 in [request.json.get("max_completion_tokens") for request in upstream.requests[1:]]


async def test_an_upstream_that_refuses_every_retry_gets_no_more_requests_than_were_announced(visit):
    out, _ = await visit(model(lambda _, body: THOUGHT in str(body) and refusal("Unknown field reasoning_effort")))
    assert re.search(r"nudge +refused: HTTP 400", out) and "The defaults work" not in out


FAILURES = {
    "silent": Reply([], before=[HANG]),
    "silent in mid-stream": stream(chunk(reasoning_content="Hm"), HANG),
    "closed": Reply([], before=[CUT]),
    "reset in mid-stream": stream(chunk(reasoning_content="Hm"), RESET),
    "not HTTP": Reply([], before=[b"SSH-2.0\r\n\r\n", CUT]),
    "an error event": stream({"error": {"message": "Overloaded"}}),
    "not JSON": Reply([b"data: {\n\n"], SSE),
    "other shapes": stream({"choices": 1, "usage": []}),
    "false gzip": Reply([b"{}"], headers=[("Content-Encoding", "gzip")]),
}


@pytest.mark.parametrize("name", ["m", None])
@pytest.mark.parametrize("failure", FAILURES)
async def test_an_upstream_that_fails_from_the_start_is_a_usage_error(upstream, failure, name):
    upstream.respond = lambda _: FAILURES[failure]
    with pytest.raises(UsageError, match="upstream"):
        await Visit(Settings(upstream=upstream.origin, upstream_timeout=0.3), "", 256).run(name)


async def test_each_failure_of_a_retry_is_a_row_of_the_table(visit):
    failures = list(FAILURES.values())

    def answers(wire, body):
        switched = wire.effort(body) == "low" or THOUGHT in str(body) or "enable_thinking" in body
        return switched and "tools" not in body and (failures.pop() if len(failures) > 1 else failures[0])

    out, _ = await visit(model(answers), upstream_timeout=2)
    assert len(re.findall(r"think_less .* failed: ", out)) == 9 and "The defaults work" not in out
    assert "# The upstream failed in " in out


@pytest.mark.parametrize(
    ("reply", "name", "message"),
    [
        (refusal("Bad key sk-1", 401), "m", r"refuses the key \(HTTP 401, Bad key \.\.\.\); set OPENAI_API_KEY"),
        (refusal("The model `m` does not exist", 404), "m", "check --model"),
        (refusal("Not found", 404), "m", "check --upstream"),
        (Reply([b"<html>"], "text/html"), "m", "check --upstream"),
        (json_reply({"data": [{"id": "a"}, {"id": "b"}]}), None, "give --model; the upstream has 2: 'a', 'b'"),
        (CHAT.reply(text="54"), "m", "try a lower --cap"),
        (refusal("Slow down", 429), "m", "HTTP 429, Slow down"),
    ],
)
async def test_the_doctor_explains_a_wrong_url_key_or_model(upstream, reply, name, message):
    upstream.respond = lambda _: reply
    with pytest.raises(UsageError, match=message):
        await Visit(Settings(upstream=upstream.origin), "sk-1", 256).run(name)


async def test_the_doctor_explains_an_upstream_that_is_silent_or_not_there_in_one_line(upstream):
    upstream.respond = lambda _: FAILURES["silent"]
    command = ("doctor", "--upstream", upstream.origin, "--model", "m")
    status, _, errors = await run(*command, UNSTALL_UPSTREAM_TIMEOUT="1")
    assert (status, errors) == (2, "unstall: the upstream sent nothing for 1 s; check --upstream\n")

    await upstream.stop()
    status, _, errors = await run(*command)
    where = f"127.0.0.1:{upstream.port}"
    assert (status, errors) == (
        2,
        f"unstall: cannot reach the upstream at {where}: connection refused; check --upstream\n",
    )


@pytest.mark.parametrize(
    ("deltas", "text", "thought"),
    [
        ([{"content": "<think>Hm"}, {"content": ".</think> 54"}], "54", True),
        ([{"content": "\n<think>Hm"}], "", True),
        ([{"content": "<think>\n\n</think>54"}], "54", False),
        ([{"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "54"}]}], "54", True),
        ([{"reasoning": "Hm"}, {"content": "54"}], "54", True),
    ],
)
async def test_the_doctor_tells_thinking_from_text_in_each_dialect(upstream, proxy, deltas, text, thought):
    upstream.script(stream(*(chunk(**delta) for delta in deltas), chunk("stop")))
    reply = client.CHAT.reply(await proxy.ask(CHAT, headers={"x-unstall": "off"}))
    assert (reply.text, reply.thought) == (text, thought)


@pytest.mark.parametrize(
    ("api", "capture", "answered"),
    [
        (client.CHAT, "chat-cap", False),
        (client.RESPONSES, "responses-cap", False),
        (client.RESPONSES, "responses-answer", True),
    ],
)
def test_the_doctor_reads_the_streams_of_llama_cpp(api, capture, answered):
    content = (Path(__file__).parent / "captures" / f"llama-cpp-{capture}.sse").read_bytes()
    reply = api.reply(httpx.Response(200, headers={"content-type": SSE}, content=content))
    assert reply.finish and bool(reply.text) == answered and (answered or reply.thought)
