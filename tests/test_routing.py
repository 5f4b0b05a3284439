"""Several upstreams in one process."""

import httpx
import pytest

from tests.harness.command import run, serving
from tests.harness.upstream import Reply
from tests.harness.wires import CHAT
from tests.test_forwarding import raw


async def test_each_upstream_gets_its_own_turns_with_its_own_settings(wire, upstream, other, serve):
    upstream.script(wire.reply("Hm."))
    other.script(wire.reply("Hm."), wire.reply(text="42"))
    proxy = await serve(mode="observe", upstreams={"b": {"url": f"{other.origin}/api/v1", "mode": "recover"}})

    assert wire.read(await proxy.ask(wire)).text == ""
    assert wire.read(await proxy.http.post(f"/to/b{wire.path}", json=wire.request())).text == "42"

    assert [request.target for request in upstream.requests] == [wire.path]
    assert [request.target for request in other.requests] == [f"/api{wire.path}"] * 2


@pytest.mark.parametrize("path", ["/to/b/v1/x", "/to/B/x", "//to//b/x", "/TO/%62/x", "http://elsewhere.test/to/b/x"])
async def test_a_name_as_people_type_it(upstream, other, serve, path):
    await raw(await serve(upstreams={"b": {"url": f"{other.origin}/v1"}}), f"GET {path} HTTP/1.1")
    assert ([request.target for request in other.requests], upstream.requests) == (["/v1/x"], [])


@pytest.mark.parametrize("path", ["/to/c/v1/models", "/to/bb/x", "/to/v1/chat/completions", "/to/", "/to", "//to/c/x"])
async def test_an_unknown_name_reaches_no_upstream(upstream, other, serve, path):
    proxy = await serve(upstreams={"b": {"url": other.origin}})
    assert " 404 " in await raw(proxy, f"POST {path} HTTP/1.1")
    assert upstream.requests == other.requests == []


async def test_with_no_unnamed_upstream_a_plain_path_is_told_the_names(other, serve):
    response = await (await serve(upstream="", upstreams={"b": {"url": other.origin}})).ask(CHAT)
    assert (response.status_code, other.requests) == (404, [])
    assert response.json()["error"]["message"].endswith("/to/b")


async def test_a_redirect_does_not_take_the_key_to_another_upstream(upstream, other, serve):
    other.script(Reply([b""], status=307, headers=[("Location", "/api/v1/models/")]))
    proxy = await serve(upstreams={"b": {"url": f"{other.origin}/api/v1"}})
    await proxy.http.get("/to/b/v1/models", follow_redirects=True)
    assert [request.target for request in other.requests] == ["/api/v1/models", "/api/v1/models/"]
    assert not upstream.requests


async def test_each_upstream_has_its_own_retry_budget(upstream, serve):
    upstream.respond = lambda _: CHAT.reply("Hm.")
    proxy = await serve(retry_budget=2, upstreams={"b": {"url": f"{upstream.origin}/v1"}})
    replies = [await proxy.http.post(prefix + CHAT.path, json=CHAT.request()) for prefix in ("", "", "/to/b")]
    assert [CHAT.read(reply).unstall["attempts"] for reply in replies] == [3, 1, 3]


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("/api", "/v1/messages/count_tokens", "/api/v1/messages/count_tokens"),
        ("/anthropic/v1/messages", "/v1/messages?beta=true", "/anthropic/v1/messages?beta=true"),
        ("/v1", "/v1/messages", "/v1/messages"),
        ("/v1", "/messages", "/v1/messages"),
        ("", "/v1/messages", "/v1/messages"),
    ],
)
async def test_anthropics_clients_keep_their_version(other, serve, base, asked, sent):
    proxy = await serve(upstream=other.origin + base)
    await proxy.http.post(asked, headers={"anthropic-version": "2023-06-01"})
    assert [request.target for request in other.requests] == [sent]


async def test_the_command_takes_names_and_refuses_two_without(upstream, other):
    async with (
        serving(upstream, "--upstream", f"b={other.origin}") as (_, url),
        httpx.AsyncClient(trust_env=False) as http,
    ):
        assert (await http.get(f"{url}/to/b/v1/models")).status_code == 200
    status, _, errors = await run("serve", "--upstream", upstream.origin, "--upstream", other.origin)
    assert (status, "only one upstream can be without a name" in errors) == (2, True)
