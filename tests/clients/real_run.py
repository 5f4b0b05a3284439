"""`unstall run` with each coding agent, whose own files name the upstream and are left as they are."""

import json
import sys

import pytest

from tests.clients.clients import CHAT, RESPONSES, Codex, Opencode, Pi, Shown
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


def builtin_openai(client, command):
    """The agent's own provider `openai`, with no base URL anywhere."""
    match client.name:
        case "codex":
            client.env["CODEX_API_KEY"] = client.env["OPENAI_API_KEY"]
            return command[0], "-c", "model_provider=openai", *command[1:]
        case "pi":
            return [{"unstall": "openai", "m": "gpt-5"}.get(word, word) for word in command]
        case "opencode":
            client.env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"share": "disabled", "enabled_providers": ["openai"]})
            return [{"unstall/m": "openai/gpt-5"}.get(word, word) for word in command]


@pytest.mark.parametrize("kind", [Codex, Pi, Opencode], ids=lambda kind: kind.name)
async def test_upstream_takes_the_place_of_the_vendor(kind, upstream, under_run, capsys):
    client = under_run(kind, RESPONSES, "--upstream", f"{upstream.origin}/v1", edit=builtin_openai)

    assert await client.converse("What is 6 x 7?") == [Shown("It is 42.")]

    assert RECOVERED in capsys.readouterr().out
    assert [request.target for request in turns(upstream)] == ["/v1/responses"] * 2


async def test_upstream_does_not_get_the_key_of_another_of_pis_providers(other, under_run):
    assert await under_run(Pi, CHAT, "--upstream", other.origin).converse("6 x 7?") == [Shown("It is 42.")]
    assert not other.requests
