"""`unstall run`, as a real process. A vendor's address is seen only in the CONNECT to an HTTP proxy that refuses it."""

import asyncio
import io
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.harness.command import run, started
from tests.harness.terminal import UNSTALL, shell
from tests.harness.upstream import Upstream, refusal
from tests.harness.wires import CHAT_JSON
from unstall.commands.run.proxy import Counting
from unstall.commands.run.tally import Tally
from unstall.config.settings import Settings
from unstall.core.outcome import Outcome
from unstall.telemetry.logs import make_logger

# Takes triples of a variable, a path and a key, and prints each reply's status and body.
ASK = """
import json, os, sys, urllib.request as http
for variable, path, key in zip(*[iter(sys.argv[1:])] * 3):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "6 x 7?"}]}).encode()
    headers = {"authorization": f"Bearer {key}"} | ({"anthropic-version": "1"} if "ANTHROPIC" in variable else {})
    headers |= json.loads(os.environ.get("MORE_HEADERS", "{}"))
    try:
        reply = http.urlopen(http.Request(os.environ[variable] + path, body, headers))
    except http.HTTPError as error:
        reply = error
    print(reply.status, reply.read().decode())
"""
OPENAI, ANTHROPIC = ("OPENAI_BASE_URL", "/chat/completions"), ("ANTHROPIC_BASE_URL", "/v1/messages")


@pytest.fixture(autouse=True)
async def outside(monkeypatch, tmp_path):
    """Stands for all that is not loopback."""
    outside = await Upstream().start()
    outside.respond = lambda _: refusal("Not in a test.", 403)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, outside.origin)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield outside
    await outside.stop()


def asking(*requests):
    return "--", sys.executable, "-c", ASK, *requests


def seen(upstream):
    return [(request.target, request.headers.get("authorization")) for request in upstream.requests]


async def test_a_stall_is_recovered_and_reported_on_standard_error(upstream, outside):
    upstream.script(CHAT_JSON.reply("Hm."), CHAT_JSON.reply(text="42"), CHAT_JSON.reply(text="43"))

    status, out, errors = await run("run", *asking(*[*OPENAI, "k"] * 2), OPENAI_BASE_URL=f"{upstream.origin}/api/v4")

    first, second = (json.loads(line.removeprefix("200 ")) for line in out.splitlines())
    assert [reply["choices"][0]["message"]["content"] for reply in (first, second)] == ["42", "43"]
    extra = second["usage"]["total_tokens"]
    assert errors == f"unstall: 2 turns to 127.0.0.1:{upstream.port}, 1 stall, 1 recovered, {extra} extra tokens.\n"
    assert (status, seen(upstream), outside.requests) == (0, [("/api/v4/chat/completions", "Bearer k")] * 3, [])


async def test_a_stall_that_stays_is_reported_and_captured_before_the_end(upstream, tmp_path):
    upstream.script(CHAT_JSON.reply("Hm."), CHAT_JSON.reply("Hm."), refusal("No.", 401))
    flags = ("--upstream", upstream.origin, "--max-retries=1", "--capture", "kept")

    _, _, errors = await run("run", *flags, *asking(*[*OPENAI, "k"] * 2))

    assert "1 stall, 0 recovered" in errors and "not recovered: " in errors and "1 turn failed: HTTP 401" in errors
    assert len(list((tmp_path / "kept").glob("*.har"))) == 1


async def test_each_variable_keeps_its_own_upstream_whatever_the_file_says(upstream, other, outside, tmp_path):
    upstream.script(CHAT_JSON.reply(text="42"))
    (tmp_path / "u.toml").write_text("upstream = 'http://a.test'\n[upstreams.openai]\nurl = 'http://b.test'")
    variables = {"OPENAI_BASE_URL": f"{upstream.origin}/v1/", "ANTHROPIC_BASE_URL": f"{other.origin}/anthropic"}
    requests = asking(OPENAI[0], "chat/completions", "o", *ANTHROPIC, "a")

    await run("run", "--config", "u.toml", *requests, **variables, UNSTALL_UPSTREAM="http://c.test")

    assert seen(upstream) == [("/v1/chat/completions", "Bearer o")]
    assert (seen(other), outside.requests) == ([("/anthropic/v1/messages", "Bearer a")], [])


async def test_a_table_for_the_same_host_gives_its_settings(upstream, tmp_path):
    upstream.script(CHAT_JSON.reply("Hm."))
    (tmp_path / "u.toml").write_text(f"[upstreams.mine]\nurl = '{upstream.origin}/v1'\nmode = 'observe'")
    _, _, errors = await run("run", "--config=u.toml", *asking(*OPENAI, "k"), OPENAI_BASE_URL=f"{upstream.origin}/v1")
    assert (len(upstream.requests), "1 stall, 0 recovered" in errors) == (1, True)


async def test_with_no_variable_a_vendor_gets_its_own_keys_and_no_other(outside):
    keys = (*OPENAI, "sk-proj-1", *ANTHROPIC, "sk-ant-1", *OPENAI, "sk-ant-1", *ANTHROPIC, "sk-1", *OPENAI, "sk-or-1")

    _, out, errors = await run("run", *asking(*keys))

    assert seen(outside) == [("api.openai.com:443", None), ("api.anthropic.com:443", None)]
    assert [line[:3] for line in out.splitlines()] == ["502", "502", "400", "400", "400"]
    assert "not sent to api.openai.com" in errors and "--upstream" in errors


@pytest.mark.parametrize(
    ("asked", "more"),
    [
        ((*OPENAI, "sk-proj-1"), {"Helicone-Auth": "Bearer gateways"}),
        ((*OPENAI, "sk-proj-1"), {"x-api-key": "gateways"}),
        ((*ANTHROPIC, "sk-ant-1"), {"cf-aig-authorization": "Bearer gateways"}),
        ((*ANTHROPIC, "sk-ant-1"), {"authorization": "Bearer gateways", "x-api-key": "sk-ant-1"}),
    ],
)
async def test_with_no_variable_a_gateways_key_does_not_reach_the_vendor(outside, asked, more):
    _, out, errors = await run("run", *asking(*asked), MORE_HEADERS=json.dumps(more))

    assert (out[:3], seen(outside)) == ("400", [])
    assert f"its header {next(iter(more)).lower()} " in errors and "gateways" not in out + errors


@pytest.mark.parametrize(
    ("asked", "more", "host"),
    [
        ((*OPENAI, "sk-proj-1"), {"Idempotency-Key": "1", "x-api-key": "", "x-author": "A"}, "api.openai.com"),
        ((*OPENAI, "a.login"), {"chatgpt-account-id": "1", "x-codex-turn-token": "1"}, "chatgpt.com"),
        ((*ANTHROPIC, "sk-ant-1"), {"x-api-key": "sk-ant-1"}, "api.anthropic.com"),
    ],
)
async def test_with_no_variable_a_vendors_own_headers_pass(outside, asked, more, host):
    await run("run", *asking(*asked), MORE_HEADERS=json.dumps(more))
    assert seen(outside) == [(f"{host}:443", None)]


async def test_a_gateways_key_goes_to_the_address_that_was_given(upstream):
    upstream.script(CHAT_JSON.reply(text="42"))
    variables = {"OPENAI_BASE_URL": f"{upstream.origin}/v1", "MORE_HEADERS": '{"Helicone-Auth": "gateways"}'}

    await run("run", *asking(*OPENAI, "sk-proj-1"), **variables)

    assert [request.headers["helicone-auth"] for request in upstream.requests] == ["gateways"]


async def test_upstream_takes_only_the_vendor_that_is_in_use(other, outside):
    requests = asking(*OPENAI, "k", *ANTHROPIC, "sk-ant-1")
    await run("run", "--upstream", f"{other.origin}/v1", *requests, OPENAI_BASE_URL="http://a.test")
    assert (seen(other), seen(outside)) == ([("/v1/chat/completions", "Bearer k")], [("api.anthropic.com:443", None)])


async def test_with_both_vendors_in_use_upstream_needs_a_name(upstream, other):
    variables = {"OPENAI_BASE_URL": upstream.origin, "ANTHROPIC_API_KEY": "a"}
    requests = asking(*OPENAI, "o", *ANTHROPIC, "a")

    status, out, errors = await run("run", "--upstream", other.origin, *requests, **variables)
    assert (status, out, "--upstream anthropic=URL" in errors) == (2, "", True)

    await run("run", "--upstream", f"anthropic={other.origin}", *requests, **variables)
    assert (seen(upstream), seen(other)) == ([("/chat/completions", "Bearer o")], [("/v1/messages", "Bearer a")])


async def test_nested_runs_reach_the_same_upstream_and_retry_once(upstream):
    upstream.script(CHAT_JSON.reply("Hm."), CHAT_JSON.reply("Hm."))
    inner = (sys.executable, "-m", "unstall", "run", "--max-retries", "1", *asking(*OPENAI, "k"))
    await run("run", "--upstream", f"{upstream.origin}/v1", "--", *inner)
    assert seen(upstream) == [("/v1/chat/completions", "Bearer k")] * 2


@pytest.mark.parametrize(
    "saved", ["OPENAI_BASE_URL=http://a.test", '\ufeffexport OPENAI_API_BASE = "http://a.test"\r\n']
)
async def test_a_base_url_in_a_dotenv_file_is_neither_outranked_nor_followed(tmp_path, saved):
    (tmp_path / ".env").write_text(saved)
    _, out, errors = await run("run", "sh", "-c", "echo ${OPENAI_BASE_URL-unset}")
    assert (out, ".env sets a base URL" in errors) == ("unset\n", True)


@pytest.mark.parametrize(("url", "kept"), [("https://a.test", True), ("https://api.anthropic.com", False)])
async def test_a_base_url_in_a_profile_of_anthropics_is_not_outranked(agent, url, kept):
    files = {".config/anthropic/configs/default.json": json.dumps({"base_url": url})}
    for name in ("claude", "program"):
        assert (await agent(name, files=files) == [""]) == kept


async def test_a_program_for_azure_keeps_its_endpoint():
    _, out, errors = await run(
        "run", "sh", "-c", "echo ${OPENAI_BASE_URL-unset}", AZURE_OPENAI_ENDPOINT="http://a.test"
    )
    assert (out, "Azure OpenAI was left alone" in errors) == ("unset\n", True)


async def test_the_ca_that_the_command_trusts_is_trusted(authority, tmp_path):
    upstream = await Upstream().start(authority[1])
    upstream.script(CHAT_JSON.reply(text="42"))
    variables = {"NODE_EXTRA_CA_CERTS": str(tmp_path / "gone.pem"), "CODEX_CA_CERTIFICATE": str(authority[0])}
    _, out, _ = await run(
        "run", *asking(*OPENAI, "k"), OPENAI_BASE_URL=f"https://127.0.0.1:{upstream.port}", **variables
    )
    await upstream.stop()
    assert out.startswith("200 ")


async def test_an_older_variable_is_followed_and_not_outranked(other):
    show = ("sh", "-c", 'echo ${OPENAI_BASE_URL-unset}; exec "$@"', "sh")
    _, out, _ = await run("run", *show, *asking("OPENAI_API_BASE", OPENAI[1], "k")[1:], OPENAI_API_BASE=other.origin)
    assert (out.split()[0], other.requests[0].headers["x-unstall"]) == ("unset", "observe")


async def test_without_the_secret_the_proxy_is_no_relay(other):
    guess = f"OPENAI_BASE_URL=${{OPENAI_BASE_URL%/to/*}}/via/0/http/127.0.0.1:{other.port}"
    _, out, _ = await run("run", "sh", "-c", f'{guess} exec "$@"', "sh", *asking(*OPENAI, "k")[1:])
    assert (out[:3], other.requests) == ("404", [])


async def test_the_input_the_output_and_the_status_are_the_commands(outside):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    command = (sys.executable, "-m", "unstall", "run", "--", "sh", "-c", 'cat; echo "$@" >&2; exit 7', "sh", "--", "-h")
    process = await asyncio.create_subprocess_exec(*command, **pipes)
    out, errors = await process.communicate(b"\xff\n")
    assert (process.returncode, out, outside.requests) == (7, b"\xff\n", [])
    assert errors.startswith(b"-- -h\nunstall: no request came through. It must take its base URL from")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -15), (signal.SIGHUP, 129), (signal.SIGUSR1, 138)])
async def test_a_signal_to_us_reaches_the_command(number, status):
    async with started("run", "sh", "-c", "echo up; exec sleep 100") as process:
        await process.stdout.readline()
        process.send_signal(number)
        assert await process.wait() == status


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "give a command"),
        (["--", "no-such-command"], 127, "cannot run 'no-such-command': no such command"),
        (["--", "/"], 126, "Permission denied"),
        (["--upstream", "localhost:8000", "true"], 2, "--upstream: must be a URL"),
        (["--upstream", "mine=http://a.test", "true"], 2, "--upstream openai=URL"),
        (["--upstream", "--", "true"], 2, "--upstream: needs a value"),
        (["--port", "1", "true"], 2, "use `serve`"),
        (["--mode", "fix", "sleep", "100"], 2, "--mode: should be"),
        (["--max-retrys", "1", "sleep", "100"], 2, "did you mean max_retries"),
    ],
)
async def test_a_mistake_is_named(words, status, message):
    found, out, errors = await run("run", *words)
    assert (found, out, message in errors) == (status, "", True), errors


async def test_a_mistake_is_named_even_if_the_command_will_not_stop():
    async with started("run", "--mode", "fix", "sh", "-c", "trap '' TERM; exec sleep 100") as process:
        assert b"--mode: should be" in await process.stderr.readline()
        process.send_signal(signal.SIGUSR1)
        assert await process.wait() == 2


async def test_no_library_is_loaded_before_the_command_starts():
    _, _, errors = await run("run", "--", "/no/such/command", PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in errors.splitlines() if "|" in line}
    assert "unstall" in loaded and not loaded & {"asyncio", "argparse", "pydantic", "aiohttp", "uvicorn", "msgspec"}


async def test_on_a_terminal_ctrl_c_and_ctrl_z_are_the_commands(upstream, tmp_path):
    upstream.script(CHAT_JSON.reply("Hm."), CHAT_JSON.reply(text="42"))
    (tmp_path / "agent.py").write_text(
        "import signal, time\ncaught = []\n"
        "signal.signal(signal.SIGINT, lambda *_: caught.append(1))\n"
        "print('asks')\nwhile not caught: time.sleep(0.01)\n"
        f"print('caught'); input(); print('interrupted', len(caught), 'time')\n{ASK}\n"
        "signal.signal(signal.SIGINT, signal.SIG_DFL); print('waits', flush=True); input()"
    )
    async with shell(tmp_path, OPENAI_BASE_URL=upstream.origin) as terminal:
        terminal.type(f"{UNSTALL} run -- {sys.executable} agent.py {' '.join(OPENAI)} k\n")
        await terminal.shows("asks")
        terminal.type("\x03")
        await terminal.shows("caught")
        terminal.type("\x1a")
        await terminal.shows("(?s)Stopped.*ready> ")
        terminal.type("fg\n")
        await terminal.shows("agent.py")
        terminal.type("\n")
        await terminal.shows('(?s)interrupted 1 time.*"42".*waits')
        terminal.type("\x03")
        await terminal.shows("(?s)1 stall, 1 recovered.*ready> ")
        terminal.type("echo status $?\n")
        await terminal.shows("status 130")


@pytest.fixture
def agent(tmp_path):
    """Runs a stand-in with an agent's name, and gives its arguments and its variable for Anthropic."""

    async def agent(name, *arguments, files=None, flags=(), **variables):
        for path, text in (files or {}).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "${ANTHROPIC_BASE_URL-}" "$@"')
        (tmp_path / name).chmod(0o755)
        _, out, _ = await run("run", *flags, "--", f"./{name}", *arguments, **variables)
        return re.sub(r"http://127.0.0.1:\d+(/via/\w+)?", "US", out).splitlines()

    return agent


@pytest.mark.parametrize(
    ("files", "arguments", "added"),
    [
        ({}, [], ['openai_base_url="US/to/openai/v1"']),
        ({"config": "openai_base_url = 'https://a/v1'"}, [], ['openai_base_url="US/https/a/v1"']),
        ({"config": "openai_base_url = 'https://a'"}, ["--ignore-user-config"], ['openai_base_url="US/to/openai/v1"']),
        ({"config": "chatgpt_base_url = 'https://a'"}, [], []),
        ({"config": "not TOML"}, [], []),
        (
            {"config": "openai_base_url = 'https://a'", "w.config": "openai_base_url = 'https://b'"},
            ["-pw"],
            ['openai_base_url="US/https/b"'],
        ),
        (
            {"config": "model_provider = 'p'\nmodel_providers.p.base_url = 'https://a'"},
            ["exec", "--config=model_providers.p.base_url=https://b"],
            ['model_providers.p.base_url="US/https/b"'],
        ),
    ],
)
async def test_codex_keeps_the_address_that_its_configuration_gives(agent, files, arguments, added):
    files = {f".codex/{name}.toml": text for name, text in files.items()}
    _, *words = await agent("codex", *arguments, files=files, OPENAI_BASE_URL="https://ignored")
    ours = [word for pair in added for word in ("-c", pair)]
    assert words == ([*arguments, *ours] if "exec" in arguments else [*ours, *arguments])


def claude_settings(url):
    return json.dumps({"env": {"ANTHROPIC_BASE_URL": url}})


@pytest.mark.parametrize(
    ("files", "arguments", "added"),
    [
        ({}, [], []),
        ({"settings": "https://a"}, [], ["--settings", claude_settings("US/https/a")]),
        ({"settings": "https://a"}, ["--setting-sources=project"], []),
        ({"settings": "https://a", "settings.local": "https://b"}, [], []),
    ],
)
async def test_claude_code_keeps_the_address_that_its_settings_give(agent, files, arguments, added):
    files = {f".claude/{name}.json": claude_settings(url) for name, url in files.items()}
    assert await agent("claude", *arguments, files=files) == ["US/https/api.anthropic.com", *added, *arguments]


async def test_claude_code_in_a_worktree_keeps_the_address_of_the_main_checkout(agent, tmp_path):
    files = {
        ".git": f"gitdir: {tmp_path}/main/.git/worktrees/w\n",
        ".claude/settings.json": claude_settings("https://a"),
        "main/.claude/settings.local.json": claude_settings("https://b"),
    }
    assert await agent("claude", files=files) == ["US/https/api.anthropic.com"]


async def test_a_turn_is_counted_before_its_request_is_over():
    tally = Tally()
    with tally.request():
        Counting(make_logger(Settings(), io.StringIO()), tally).report(Outcome("chat", result="healthy"), {}, None)

    assert tally.lines("", []) == ["1 turn to default, no stall."]


async def test_a_turn_that_outlives_the_command_is_counted(upstream):
    reply = CHAT_JSON.reply(text="42")
    reply.before = [Path("asked").touch, 0.2]
    upstream.script(reply)
    script = '"$@" > /dev/null 2>&1 & while [ ! -e asked ]; do sleep 0.01; done'
    command = "sh", "-c", script, "sh", *asking(*OPENAI, "k")[1:]

    _, _, errors = await run("run", "--", *command, OPENAI_BASE_URL=f"{upstream.origin}/v1")

    assert "1 turn to" in errors
