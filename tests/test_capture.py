"""`capture` keeps each stalled turn as a HAR file, with no key in it."""

import asyncio
import gzip
import json
import os
import stat
import threading
from pathlib import Path

import httpx
import pytest

from tests.harness.command import run, serving
from tests.harness.proxy import read_until, until
from tests.harness.upstream import CUT, HANG, refusal
from tests.harness.wires import CHAT, CHAT_JSON, RESPONSES, chunk, stream
from unstall.telemetry import captures, har, tape
from unstall.telemetry.redaction import Redactor

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "captures"


@pytest.fixture
async def proxy(serve, folder):
    return await serve(capture=folder)


async def captured(proxy, number=1):
    path = Path((await proxy.turn(number))["capture"])
    await until(lambda: not proxy.app.proxy.telemetry.shelf.used)
    return path


def entries(path):
    return json.loads(path.read_text())["log"]["entries"]


async def test_a_stalled_turn_is_one_private_file_with_every_request_and_reply(wire, upstream, proxy, folder):
    replies = [wire.reply("Hm.", cut=True), refusal("Unknown field"), wire.reply(text="42 ½")]
    upstream.script(*replies)
    id = (await proxy.ask(wire)).headers["x-unstall-turn"]
    path = await captured(proxy)

    assert [*folder.iterdir()] == [path] == [folder / f"unstall-{id}.har"]
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, folder)] == [0o600, 0o700]
    assert [entry["request"]["postData"]["text"].encode() for entry in entries(path)] == [
        request.body for request in upstream.requests
    ]
    assert [(e["response"]["status"], e["response"]["content"]["text"].encode()) for e in entries(path)] == [
        (reply.status, reply.body) for reply in replies
    ]
    assert json.loads(path.read_text())["log"]["_unstall"]["turn"].items() < (await proxy.turn()).items()
    stall = har.read(path.read_bytes())
    assert (stall.api, stall.cause, stall.body, stall.reply) == (wire.api, "cap", wire.request(), replies[0].body)


async def test_a_healthy_turn_keeps_nothing_once_it_has_committed(upstream, proxy, folder):
    thought, shelf = asyncio.Event(), proxy.app.proxy.telemetry.shelf
    upstream.script(stream(chunk(reasoning_content="Hm"), thought, chunk(content="42"), HANG))
    async with proxy.open(CHAT) as response:
        await read_until(pieces := response.aiter_raw(), b"Hm")
        assert shelf.used
        thought.set()
        await read_until(pieces, b"42")
        assert shelf.used == 0
    assert "capture" not in await proxy.turn() and not folder.exists()


async def test_an_observed_stall_is_captured_with_its_request_decompressed(serve, upstream, folder):
    proxy = await serve(capture=folder, mode="observe")
    upstream.script(CHAT.reply("Hm."))
    content = gzip.compress(json.dumps(CHAT.request()).encode())
    await proxy.http.post(CHAT.path, content=content, headers={"content-encoding": "gzip"})
    stall = har.read((await captured(proxy)).read_bytes())
    assert stall.body == CHAT.request() and "content-encoding" not in stall.headers


async def test_a_reply_that_broke_or_that_the_client_left_says_so(upstream, proxy):
    upstream.script(stream(chunk(reasoning_content="Hm"), CUT), stream(chunk(reasoning_content="So"), HANG))
    async with proxy.open(CHAT):
        await upstream.asked(2)
    comments = [entry["response"]["comment"] for entry in entries(await captured(proxy))]
    assert comments == ["The reply failed: upstream_cut.", "The rest was not read."]


async def test_no_key_or_cookie_is_anywhere_in_a_capture(serve, upstream, folder):
    proxy = await serve(upstream=f"{upstream.origin}/v1?code=SECRET-own&api-version=2027-01-01", capture=folder)
    named = {name: f"SECRET/{name}" for name in ("x-api-key", "api-key", "x-goog-api-key", "helicone-auth")}
    headers = named | {"authorization": "Bearer SECRET-bearer", "cookie": "a=SECRET-a; b=SECRET-b", "x-odd": "SECRET"}
    tool = {
        "type": "mcp",
        "server_url": "https://u:SECRET-password@mcp.test/?k=SECRET-mcp",
        "authorization": "SECRET-oauth",
        "headers": {"X": "Bearer SECRET-header"},
    }
    own = {"type": "function", "name": "f", "parameters": {"properties": {"api_key": {"type": "string"}}}}
    body = RESPONSES.request("Is SECRET-bearer mine?", api_key="SECRET", store=False) | {"tools": [tool, own]}
    stall = RESPONSES.reply("Hm.", tools=[tool])
    stall.headers += [("Set-Cookie", "s=SECRET-set; Path=/"), ("Location", "/?k=SECRET")]
    echo = refusal(f"Bad: {named} SECRET-a SECRET-b SECRET-set SECRET-own SECRET+query", 401, code="SECRET-bearer")
    echo.pieces = [echo.body.replace(b"/x-api", b"\\/x-api")]
    upstream.script(stall, echo)

    await proxy.http.post(f"{RESPONSES.path}?key=SECRET%2Bquery&SECRET", json=body, headers=headers)

    path = await captured(proxy)
    assert "SECRET" not in path.read_text() and "Bad: " in path.read_text()
    stall = har.read(path.read_bytes())
    assert stall.url == f"{upstream.origin}/v1/responses?api-version=2027-01-01" and own in stall.body["tools"]


NESTED_KEYS = {
    "Vercel's gateway": {"providerOptions": {"gateway": {"byok": {"anthropic": [{"apiKey": "SECRET-1"}]}}}},
    "LiteLLM": {"user_config": {"model_list": [{"litellm_params": {"api_key": "SECRET-1"}}]}},
    "Azure": {"data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": "SECRET-1"}}}]},
    "a hosted shell": {"tools": [{"environment": {"network_policy": {"domain_secrets": [{"value": "SECRET-1"}]}}}]},
}


@pytest.mark.parametrize("whose", NESTED_KEYS)
def test_a_key_is_found_at_any_depth_of_the_body_and_the_users_own_fields_stay(whose):
    own = {
        "messages": [{"role": "user", "content": [{"image_url": {"url": "https://a.test/api_key.png"}}]}],
        "response_format": {"json_schema": {"schema": {"properties": {"password": {"type": "string"}}}}},
        "chat_template_kwargs": {"eos_token": "<|im_end|>"},
    }
    body = json.dumps(own | NESTED_KEYS[whose]).encode()
    redactor = Redactor([tape.Track("POST", "http://a.test", [], body)])
    kept = redactor.request_body(body)
    assert "SECRET" not in kept + redactor.text(b"Bad key: SECRET-1")
    assert own.items() <= json.loads(kept).items()


def test_a_url_loses_its_user_and_password():
    assert Redactor([]).url("https://me:pw@host:1/v1?k=v") == "https://host:1/v1"


async def test_a_placeholder_for_a_key_leaves_the_prompt_as_it_was(upstream, proxy):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    await proxy.ask(CHAT, headers={"authorization": "Bearer x"})
    stall = har.read((await captured(proxy)).read_bytes())
    assert (stall.body, stall.headers["authorization"]) == (CHAT.request(), "[redacted]")


@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_FILES", 3, 3), ("MAX_FOLDER_BYTES", 1, 1)])
async def test_only_the_oldest_of_our_own_files_make_room(upstream, proxy, folder, monkeypatch, limit, value, kept):
    monkeypatch.setattr(captures, limit, value)
    folder.mkdir(parents=True)
    (others := folder / "unstall-mine.har").touch()
    paths = []
    for number in range(1, 6):
        upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
        await proxy.ask(CHAT)
        paths.append(await captured(proxy, number))
        os.utime(paths[-1], (number, number))
    assert {*folder.iterdir()} == {others, *paths[-kept:]}


async def test_a_stuck_disk_holds_up_no_turn_and_takes_bounded_memory(upstream, proxy, folder, monkeypatch):
    disk, write = threading.Event(), har.write
    monkeypatch.setattr(har, "write", lambda *tape: disk.wait(30) and write(*tape))
    monkeypatch.setattr(tape, "MAX_TAPED_BYTES", 50_000)
    for _ in range(5):
        upstream.script(CHAT_JSON.reply("Hm."), CHAT_JSON.reply(text="42"))
        assert CHAT_JSON.read(await proxy.ask(CHAT_JSON, CHAT_JSON.request("x" * 10_000))).text == "42"
    await proxy.turn(5)
    assert [line["turn"] for line in proxy.lines("not_captured")] == [line["turn"] for line in proxy.lines()[2:]]
    disk.set()
    await captured(proxy, 2)
    assert len([*folder.iterdir()]) == 2


async def test_a_folder_that_has_become_unusable_is_logged_and_costs_no_turn(upstream, proxy, folder):
    folder.parent.touch()
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    assert CHAT.read(await proxy.ask(CHAT)).text == "42"
    await captured(proxy)
    assert [line["error"] for line in proxy.lines("not_captured")] == [f"{folder}: Not a directory"]


async def test_the_flag_captures_up_to_the_last_turn_before_the_end(upstream, folder):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    async with serving(upstream, "--capture", f' "{folder}/" ', "--drain-delay", "0") as (process, url):
        async with httpx.AsyncClient(trust_env=False) as http:
            await http.post(url + CHAT.path, json=CHAT.request())
        process.terminate()
        await process.wait()
    assert [len(entries(path)) for path in folder.iterdir()] == [2]


async def test_a_file_in_place_of_the_folder_is_refused_at_the_start(upstream):
    status, _, errors = await run("serve", "--upstream", upstream.origin, "--port", "0", "--capture", __file__)
    assert status == 2 and errors.startswith("unstall: --capture: should be a folder")


@pytest.mark.parametrize("number", range(1, har.FORMAT + 1))
def test_a_capture_of_every_format_can_be_read(number):
    """Each sample was written by the commit that brought its format in. Never write one again."""
    stall = har.read((SAMPLES / f"capture-{number}.har").read_bytes())
    assert (stall.api, stall.cause, stall.upstream, stall.status) == ("chat", "cap", "default", 200)
    assert stall.body["messages"] == [{"role": "user", "content": "What is 6 x 7?"}]
    assert stall.reply.endswith(b"data: [DONE]\n\n")
