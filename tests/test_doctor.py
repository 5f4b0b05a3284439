"""`unstall doctor` against scripted models."""

import re
import tomllib

import pytest

from tests.harness.command import run
from tests.harness.upstream import Reply, json_reply, refusal
from tests.harness.wires import CHAT_JSON, RESPONSES_JSON
from unstall.commands.doctor.trials import ANSWER
from unstall.commands.doctor.visit import Visit
from unstall.config.errors import UsageError
from unstall.config.settings import Settings


def model(answers, has_responses=True):
    """A model that spends its cap thinking, unless `answers(wire, body)`."""

    def respond(request):
        if request.method == "GET":
            return json_reply({"data": [{"id": "the[1].model"}]})
        wire = CHAT_JSON if "chat" in request.target else RESPONSES_JSON
        if wire is RESPONSES_JSON and not has_responses:
            return refusal("Not found", 404)
        answer = answers(wire, request.json)
        return (
            answer
            if isinstance(answer, Reply)
            else wire.reply(text=ANSWER)
            if answer
            else wire.reply("Let me count.", cut=True)
        )

    return respond


async def advice(upstream, capsys):
    """The settings that the doctor's TOML gives the model."""
    await Visit(Settings(upstream=upstream.origin), "", 256).run(None)
    out = capsys.readouterr().out
    return Settings(upstream=upstream.origin, **tomllib.loads(out[out.index("[models.") :])).policy("the[1].model")


async def test_the_doctor_says_first_what_it_will_ask_and_then_what_works(upstream):
    upstream.respond = model(
        lambda wire, body: refusal("Unknown\nfield") if "thinking" in body else wire.effort(body) == "none"
    )

    status, out, progress = await run("doctor", "--upstream", f"{upstream.origin}/v1/", OPENAI_API_KEY=" k\n")

    promised = int(re.match(r"At most (\d+) requests", out)[1])
    assert status == 0 and len(upstream.requests) == promised - 1  # The cap had its usual name.
    assert progress.splitlines()[-1].startswith(f"[{promised - 1}/{promised}] ")
    assert {request.headers["authorization"] for request in upstream.requests} == {"Bearer k"}
    for api in ("chat", "responses"):
        assert re.search(rf"{api} +think_less +effort none +no +5 +answered\n", out)
        assert re.search(rf"{api} +think_less +thinking.type +refused: HTTP 400, Unknown field\n", out)
        assert re.search(rf"{api} +nudge +yes +5 +stalled again\n", out)
    assert "The defaults work" in out


@pytest.mark.parametrize(
    ("formatted", "result"),
    [
        (lambda wire: wire.reply(text=f'{{"bags": {ANSWER}}}'), "no +10 +answered"),
        (lambda wire: wire.reply(text=ANSWER), "no +10 +failed: bad_format"),
        (lambda _: refusal("No formats here"), "no +5 +refused: HTTP 400, No formats here"),
    ],
)
async def test_the_doctor_tries_a_draft_and_then_the_format(upstream, capsys, formatted, result):
    upstream.respond = model(
        lambda wire, body: formatted(wire) if "json_schema" in str(body) else wire.effort(body) == "none"
    )
    await Visit(Settings(upstream=upstream.origin), "", 256).run(None)
    assert re.findall(rf"(\w+) +draft +{result}\n", capsys.readouterr().out) == ["chat", "responses"]


async def test_the_doctor_advises_the_switch_that_works(upstream, capsys):
    upstream.respond = model(lambda _, body: body.get("enable_thinking") is False, has_responses=False)
    assert (await advice(upstream, capsys)).thinking_off["enable_thinking"] is False


async def test_the_doctor_advises_another_step_when_no_switch_works(upstream, capsys):
    upstream.respond = model(lambda wire, body: body[wire.cap] > 256)
    assert (await advice(upstream, capsys)).steps_after_cap == ("raise_cap",)


async def test_the_doctor_uses_the_name_that_the_upstream_has_for_the_cap(upstream, capsys):
    upstream.respond = model(lambda _, body: "max_tokens" in body and refusal("Use max_completion_tokens"), False)
    await advice(upstream, capsys)
    assert 512 in [request.json.get("max_completion_tokens") for request in upstream.requests[1:]]


@pytest.mark.parametrize(
    ("reply", "name", "message"),
    [
        (refusal("Bad key sk-1", 401), "m", r"refuses the key \(HTTP 401, Bad key \.\.\.\); set OPENAI_API_KEY"),
        (refusal("The model `m` does not exist", 404), "m", "check --model"),
        (refusal("Not found", 404), "m", "check --upstream"),
        (Reply([b"<html>"], "text/html"), "m", "check --upstream"),
        (json_reply({"data": [{"id": "a"}, {"id": "b"}]}), None, "give --model; the upstream has 2: 'a', 'b'"),
        (CHAT_JSON.reply(text="54"), "m", "try a lower --cap"),
        (refusal("Slow down", 429), "m", "HTTP 429, Slow down"),
    ],
)
async def test_the_doctor_explains_a_wrong_url_key_or_model(upstream, reply, name, message):
    upstream.respond = lambda _: reply
    with pytest.raises(UsageError, match=message):
        await Visit(Settings(upstream=upstream.origin), "sk-1", 256).run(name)


async def test_the_doctor_explains_an_upstream_that_is_not_there_in_one_line(upstream):
    await upstream.stop()
    status, _, errors = await run("doctor", "--upstream", upstream.origin, "--model", "m")
    where = f"127.0.0.1:{upstream.port}"
    assert (status, errors) == (
        2,
        f"unstall: cannot reach the upstream at {where}: connection refused; check --upstream\n",
    )
