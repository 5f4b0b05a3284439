"""`unstall doctor --replay`, on captures that a real proxy has just written."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from tests.harness.command import run
from tests.harness.proxy import until
from tests.harness.upstream import CUT, refusal
from tests.harness.wires import CHAT, MESSAGES, RESPONSES, RESPONSES_JSON, chunk, stream
from unstall.commands.doctor.hosted import without_hosted_tools
from unstall.commands.doctor.replay import Replay, read_capture
from unstall.config.errors import UsageError
from unstall.config.settings import Settings

SAMPLE = Path(__file__).parent / "samples" / "capture-1.har"


@pytest.fixture
def capture(serve, upstream, tmp_path):
    async def capture(wire, body, stall=None, path=None, **options):
        proxy = await serve(upstream=upstream.origin, capture=tmp_path, mode="observe")
        upstream.respond = lambda _: stall or wire.reply("Hm.", cut=True)
        await proxy.http.post(path or wire.path, json=body, **options)
        file = Path((await proxy.turn())["capture"])
        await until(file.exists)
        upstream.requests.clear()
        return file

    return capture


@pytest.fixture
def replay(upstream, capsys):
    async def replay(file, respond, **settings):
        """What the doctor prints, and its TOML."""
        upstream.respond = respond
        await Replay(Settings(upstream=upstream.origin, **settings), "sk-new", read_capture(str(file))).run()
        out = capsys.readouterr().out
        assert len(upstream.requests) <= int(re.search(r"At most (\d+) requests", out)[1])
        return out, tomllib.loads(out[out.index("[models.") :])["models"]

    return replay


def steps(upstream):
    return {request.headers["x-unstall-step"] for request in upstream.requests}


async def test_the_settings_that_a_replay_prints_recover_the_turn(wire, upstream, serve, capture, replay):
    def respond(request):
        return wire.reply(text="42") if request.json[wire.cap] > 100 else wire.reply("Hm.", cut=True)

    body = wire.request(**{wire.cap: 100})
    out, models = await replay(await capture(wire, body), respond)

    assert re.search(r"as set +yes +10 +stalled again\n", out) and re.search(r"raise_cap +no +5 +says: 42\n", out)
    assert re.search(r"resume +not possible here\n", out)
    assert steps(upstream) - {"prefill"} == {"think_less", "nudge", "raise_cap", "resend"}
    assert models == {"m": {"steps_after_cap": ["raise_cap"]}}
    assert wire.read(await (await serve(models=models)).ask(wire, body)).text == "42"


async def test_a_replay_finds_the_switch(capture, replay):
    def respond(request):
        return CHAT.reply(text="42") if request.json.get("enable_thinking") is False else CHAT.reply("Hm.")

    _, models = await replay(await capture(CHAT, CHAT.request(), CHAT.reply("Hm.")), respond)
    assert (
        models["m"]["steps_after_stop"] == ["think_less"] and '"enable_thinking": false' in models["m"]["thinking_off"]
    )


async def test_calls_are_shown_and_outrank_a_reply_that_ends_the_job(wire, upstream, capture, replay):
    def respond(request):
        calls = [("send", '{"to": "me"}')] * (request.headers["x-unstall-step"] == "resend")
        return wire.reply(text="" if calls else "All \x1b[2Jdone.\nReally.", calls=calls)

    out, models = await replay(await capture(wire, wire.request(tools=["send"], ran=[("read", "{}")])), respond)
    assert re.search(r'resend +no +5 +calls send\(\{"to": ?"me"\}\)\n', out) and "says: All [2Jdone. Really.\n" in out
    assert models == {"m": {"steps_after_cap": ["resend"]}}


async def test_a_job_that_no_try_goes_on_with_gets_its_advice_only_as_a_comment(capture, replay):
    out, models = await replay(await capture(CHAT, CHAT.request(tools=["send"])), lambda _: CHAT.reply(text="Done."))
    assert models == {"m": {}} and "\n# steps_after_cap = " in out


@pytest.mark.parametrize(
    ("reply", "advice"),
    [(CHAT.reply("Hm.", cut=True), "No step recovered it"), (CHAT.reply(text="It is", cut=True), "cap cut short")],
)
async def test_a_replay_advises_nothing_that_did_not_work(capture, replay, reply, advice):
    out, models = await replay(await capture(CHAT, CHAT.request()), lambda _: reply)
    assert models == {"m": {}} and advice in out


@pytest.mark.parametrize(
    ("stall", "cause"),
    [
        (stream(chunk(reasoning_content="Hm"), chunk("error")), "cut"),
        (CHAT.reply("Wait, let me check that once more. " * 800, cut=True), "loop"),
        (CHAT.reply(), "empty"),
    ],
    ids=["cut", "loop", "empty"],
)
async def test_the_advice_is_for_the_captured_cause(capture, replay, stall, cause):
    file = await capture(CHAT, CHAT.request(schema={"type": "object"}), stall)
    _, models = await replay(file, lambda _: CHAT.reply(text="{}"), max_retries=0)
    assert [*models["m"]] == [f"steps_after_{cause}"]


async def test_a_replay_uses_the_users_own_settings_and_fallback(upstream, capture, replay):
    def respond(request):
        return CHAT.reply(text="42") if request.json["model"] == "big" else refusal("No")

    file = await capture(CHAT, CHAT.request())
    out, models = await replay(file, respond, fallback_model="big", models={"m": {"nudge": "My own words"}})
    assert models == {"m": {"steps_after_cap": ["fallback"], "fallback_model": "big"}}
    assert re.search(r"nudge +refused: HTTP 400, No\n", out) and b"My own words" in upstream.requests[0].body


async def test_a_replay_goes_to_the_captured_deployment_with_the_key_in_the_same_header(upstream, capture, replay):
    path = "/openai/deployments/d/chat/completions?api-version=1"
    file = await capture(CHAT, CHAT.request(api_key="old"), path=f"{path}&key=old", headers={"api-key": "old"})
    await replay(file, lambda _: CHAT.reply(text="42"))
    assert {(r.target, r.headers["api-key"], "api_key" in r.json) for r in upstream.requests} == {
        (path, "sk-new", False)
    }


async def test_a_replay_on_messages_keeps_the_version_and_the_betas(upstream, capture, replay):
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "a,b", "x-api-key": "old"}
    await replay(await capture(MESSAGES, MESSAGES.request(), headers=headers), lambda _: MESSAGES.reply(text="42"))
    assert all((headers | {"x-api-key": "sk-new"}).items() <= request.headers.items() for request in upstream.requests)


async def test_a_stored_turns_earlier_calls_are_fetched(upstream, capture, replay):
    def respond(request):
        return (RESPONSES_JSON if request.method == "GET" else RESPONSES).reply(calls=[("send", "{}")])

    results = [{"type": "function_call_output", "call_id": "c", "output": ""}]
    file = await capture(RESPONSES, RESPONSES.request(tools=["send"], previous_response_id="resp_0", input=results))
    out, _ = await replay(file, respond)
    assert re.search(r"nudge .* the retry repeated a call that had already run\n", out)
    assert {request.target for request in upstream.requests if request.method == "GET"} == {"/v1/responses/resp_0"}


async def test_the_upstream_is_offered_no_tool_that_it_would_run_itself(upstream, capture, replay):
    body = RESPONSES.request(tools=["send"])
    hosted = [{"type": "mcp", "server_label": "mail"}, {"type": "web_search"}, {"type": "next_years"}]
    file = await capture(RESPONSES, body | {"tools": body["tools"] + hosted, "plugins": [{"id": "web"}]})
    out, _ = await replay(file, lambda _: RESPONSES.reply(text="42"))
    assert all(
        request.json["tools"] == body["tools"] and "plugins" not in request.json for request in upstream.requests
    )
    assert "would run them: plugins, mcp, web_search, next_years." in out


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": {"id": "p"}},
        {"input": [{"type": "configuration_update", "tools": {"add": [{"type": "mcp"}]}}]},
        {"messages": [{"role": "system", "content": [{"tool": {"definition": {"type": "web_fetch_20260101"}}}]}]},
    ],
)
def test_a_request_whose_hosted_tools_cannot_be_taken_out_is_not_replayed(body):
    with pytest.raises(UsageError, match="would run again"):
        without_hosted_tools(body)


@pytest.mark.parametrize(
    ("reply", "message"), [(refusal("Who?", 401), "refuses the key"), (refusal("Where?", 404), "check --upstream")]
)
async def test_a_wrong_key_or_address_costs_one_request(upstream, replay, reply, message):
    with pytest.raises(UsageError, match=message):
        await replay(SAMPLE, lambda _: reply)
    assert len(upstream.requests) == 1


async def test_the_command_replays_the_first_formats_sample(upstream):
    upstream.respond = lambda _: CHAT.reply(text="42")
    status, out, _ = await run("doctor", "--upstream", upstream.origin, "--replay", str(SAMPLE), OPENAI_API_KEY="sk-1")
    assert status == 0 and "Your settings recovered it" in out and "\nsteps_after" not in out
    assert {request.headers["authorization"] for request in upstream.requests} == {"Bearer sk-1"}


async def test_without_the_flag_only_a_set_upstream_that_is_the_captured_one_gets_the_request(upstream, capture):
    command = ("doctor", "--replay", str(await capture(CHAT, CHAT.request())))
    upstream.respond = lambda _: stream(CUT)
    for variables in ({}, {"UNSTALL_UPSTREAM": f"{upstream.origin}/other"}):
        status, _, errors = await run(*command, **variables)
        assert (status, upstream.requests) == (2, []) and "give --upstream; the captured request went to http" in errors
    status, _, _ = await run(*command, UNSTALL_UPSTREAM=f"{upstream.origin}/other, mine={upstream.origin}/v1")
    assert (status, {request.target for request in upstream.requests}) == (0, {CHAT.path})


def changed(change):
    capture = json.loads(SAMPLE.read_text())
    change(capture["log"])
    return json.dumps(capture).encode()


BAD_FILES = {
    "is not JSON": SAMPLE.read_bytes()[:999],
    "is not a file that": changed(lambda log: log.pop("_unstall")),
    "from a later unstall": changed(lambda log: log["_unstall"].update(format=99)),
    "is damaged": changed(lambda log: log["entries"].pop(0)),
    "is damaged: it": changed(lambda log: log["entries"][0]["request"]["postData"].update(text="[]")),
    "not one that unstall can retry": changed(lambda log: log["entries"][0]["request"]["postData"].update(text="{}")),
    "not one that unstall can": changed(lambda log: log["_unstall"]["turn"].update(api="other")),
    "No such file": None,
}


@pytest.mark.parametrize("message", BAD_FILES)
async def test_a_bad_file_is_a_clear_error(replay, tmp_path, message):
    if BAD_FILES[message]:
        (tmp_path / "a.har").write_bytes(BAD_FILES[message])
    with pytest.raises(UsageError, match=message):
        await replay(tmp_path / "a.har", None)


def test_a_capture_that_an_editor_has_saved_is_read_alike(tmp_path):
    (tmp_path / "a.har").write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert read_capture(str(tmp_path / "a.har")) == read_capture(str(SAMPLE))
