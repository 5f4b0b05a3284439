"""`unstall run` with each coding agent, whose own files name the upstream and are left as they are."""

import base64
import json
import re
import sys

import pytest

from tests.clients.clients import (
    CHAT,
    MESSAGES,
    RESPONSES,
    ClaudeCode,
    Codex,
    LangChain,
    Opencode,
    Pi,
    PydanticAi,
    Shown,
)
from tests.clients.model import Model, Move
from tests.harness.upstream import Upstream, refusal

RECOVERED = "1 stall, 1 recovered"


@pytest.fixture
async def upstream():
    upstream = await Upstream().start()
    model = Model(Move(), Move("It is 42."))
    upstream.respond = lambda request: model(request) if request.method == "POST" else refusal("Not found.", 404)
    yield upstream
    await upstream.stop()


@pytest.fixture
def under_run(upstream, environment, tmp_path):
    """Makes a client whose command is `unstall run FLAGS -- AGENT`. `edit` changes its setup before each start."""

    def under_run(kind, form, *flags, edit=lambda client, command: command, pure=False):
        class Launched(kind):
            async def _run(self, *command):
                if not pure:
                    self.env.pop("OPENCODE_PURE", None)
                return await super()._run(sys.executable, "-m", "unstall", "run", *flags, "--", *edit(self, command))

        variables = environment(tmp_path) | {"PYTHONPATH": ":".join(sys.path)}
        return Launched(form, f"{upstream.origin}/v1", "m", tmp_path, variables)

    return under_run


def turns(upstream):
    return [request for request in upstream.requests if request.method == "POST"]


@pytest.mark.parametrize(
    ("kind", "form"),
    [pytest.param(kind, form, id=f"{kind.name}-{form}") for kind in (Codex, Pi, Opencode) for form in kind.forms],
)
async def test_an_agent_with_a_provider_of_its_own_recovers(kind, form, upstream, under_run, capsys):
    client = under_run(kind, form)
    client.env["OPENAI_BASE_URL"] = "http://127.0.0.1:1/v1"  # Which is not that provider's.

    assert await client.converse("What is 6 x 7?") == [Shown("It is 42.")]

    assert f"1 turn to 127.0.0.1:{upstream.port}, {RECOVERED}" in capsys.readouterr().out
    assert [each.headers["authorization"] for each in turns(upstream)] == [f"Bearer {client.env['OPENAI_API_KEY']}"] * 2


async def test_opencode_without_plugins_recovers(under_run):
    assert await under_run(Opencode, CHAT, pure=True).converse("What is 6 x 7?") == [Shown("It is 42.")]


@pytest.mark.parametrize("place", ["variable", "settings", "flag"])
async def test_claude_code_recovers_wherever_its_base_url_is(place, upstream, other, under_run, capsys):
    url = f"{upstream.origin}/anthropic"

    def edit(client, command):
        client.env["ANTHROPIC_BASE_URL"] = url if place == "variable" else other.origin
        if place != "variable":
            (client.home / ".claude").mkdir()
            settings = {"env": {"ANTHROPIC_BASE_URL": url if place == "settings" else other.origin}}
            (client.home / ".claude/settings.json").write_text(json.dumps(settings))
        return command

    client = under_run(ClaudeCode, MESSAGES[0], *["--upstream", url] * (place == "flag"), edit=edit)

    assert await client.converse("What is 6 x 7?") == [Shown("It is 42.")]

    assert RECOVERED in capsys.readouterr().out
    assert [request.target for request in turns(upstream)] == ["/anthropic/v1/messages?beta=true"] * 2
    assert not other.requests


@pytest.mark.parametrize(("signed_in", "host"), [(False, "api.openai.com"), (True, "chatgpt.com")])
async def test_codex_is_sent_to_the_host_that_its_login_is_for(signed_in, host, other, under_run, capsys):
    other.respond = lambda _: refusal("Not in a test.", 403)

    def edit(client, command):
        client.env |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), other.origin)
        claims = json.dumps({"exp": 2**32, "https://api.openai.com/auth": {"chatgpt_account_id": "a"}})
        token = f"e30.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.c2ln"
        tokens = {"id_token": token, "access_token": token, "refresh_token": "r", "account_id": "a"}
        login = {"tokens": tokens, "last_refresh": "2100-01-01T00:00:00Z"}
        (client.home / ".codex/auth.json").write_text(
            json.dumps(login if signed_in else {"OPENAI_API_KEY": "sk-proj-1"})
        )
        return builtin_openai(client, command, key=False)

    await under_run(Codex, RESPONSES, edit=edit).converse("What is 6 x 7?")

    assert re.search(rf"unstall: \d+ turns? to {host}, no stall", capsys.readouterr().out)
    assert f"{host}:443" in [request.target for request in other.requests]


@pytest.mark.parametrize("kind", [LangChain, PydanticAi], ids=lambda kind: kind.name)
async def test_a_framework_that_names_no_base_url_recovers(kind, upstream, under_run, capsys):
    client = under_run(kind, CHAT)
    client.url, client.env["OPENAI_BASE_URL"] = None, client.url

    assert await client.converse("What is 6 x 7?") == [Shown("It is 42.")]

    assert RECOVERED in capsys.readouterr().out


def builtin_openai(client, command, key=True):
    """The agent's own provider `openai`, with no base URL anywhere."""
    match client.name:
        case "codex":
            client.env["CODEX_API_KEY"] = client.env["OPENAI_API_KEY"] * key
            return command[0], "-c", "model_provider=openai", *command[1:]
        case "pi":
            return [{"unstall": "openai", "m": "gpt-5"}.get(word, word) for word in command]
        case "opencode":
            client.env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"share": "disabled", "enabled_providers": ["openai"]})
            return [{"unstall/m": "openai/gpt-5"}.get(word, word) for word in command]


@pytest.mark.parametrize("kind", [Codex, Pi, Opencode], ids=lambda kind: kind.name)
async def test_upstream_takes_the_place_of_the_vendor(kind, upstream, under_run, capsys):
    client = under_run(kind, RESPONSES, "--upstream", f"openai={upstream.origin}/v1", edit=builtin_openai)

    assert await client.converse("What is 6 x 7?") == [Shown("It is 42.")]

    assert RECOVERED in capsys.readouterr().out
    assert [request.target for request in turns(upstream)] == ["/v1/responses"] * 2


async def test_upstream_does_not_get_the_key_of_another_of_pis_providers(other, under_run):
    assert await under_run(Pi, CHAT, "--upstream", f"openai={other.origin}").converse("6 x 7?") == [Shown("It is 42.")]
    assert not other.requests
