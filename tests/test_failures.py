"""Clients that leave and upstreams that fail, among them the faults that gateways keep shipping."""

import asyncio
import socket

import httpx
import pytest

from tests.harness.proxy import until
from tests.harness.upstream import CUT, HANG, RESET, SSE, Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON
from unstall.config.settings import Settings
from unstall.proxy.upstream import Upstream


async def leave(proxy, upstream, wire, requests, path=None):
    """Go away once the upstream has had `requests`, and see that the last of them is dropped."""
    asking = asyncio.create_task(proxy.http.post(path or wire.path, json=wire.request()))
    last = await upstream.asked(requests)
    await asyncio.sleep(0.05)
    asking.cancel()
    await asyncio.wait_for(last.dropped.wait(), 10)
    await until(lambda: not proxy.server.server_state.tasks)
    assert len(upstream.requests) == requests


def unfinished(wire, stage):
    if stage == "before the headers":
        return Reply([], before=[HANG])
    reply = wire.reply("Hm.", "4 2" if stage == "speaking" else "")
    return Reply([*reply.pieces[:-3], b" ", HANG], reply.kind)


@pytest.mark.parametrize("attempt", [1, 2, 3])
@pytest.mark.parametrize("stage", ["before the headers", "thinking", "speaking"])
async def test_a_client_that_leaves_cancels_the_upstream_request(wire, upstream, proxy, stage, attempt):
    upstream.script(*[wire.reply("Hm.")] * (attempt - 1), unfinished(wire, stage))
    await leave(proxy, upstream, wire, attempt)
    committed = stage == "speaking" and wire.streamed
    assert (await proxy.turn())["outcome"] == (
        ("healthy" if attempt == 1 else "recovered") if committed else "cancelled"
    )


async def test_a_client_that_leaves_cancels_an_unwatched_request(upstream, proxy):
    upstream.script(unfinished(CHAT, "speaking"))
    await leave(proxy, upstream, CHAT, 1, "/v1/audio/speech")


async def test_a_client_that_leaves_in_an_upload_is_not_passed_off_as_done(upstream, proxy):
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST /v1/files HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
    await until(lambda: upstream.connections)
    writer.close()
    await until(lambda: not upstream.connections and not proxy.server.server_state.tasks)
    assert not upstream.requests


async def test_no_retry_starts_for_a_client_that_has_left(wire, upstream, proxy):
    stall, gate = wire.reply("Hm."), asyncio.Event()
    upstream.script(Reply([stall.body[:-9], gate, stall.body[-9:]], stall.kind))
    await leave(proxy, upstream, wire, 1)
    gate.set()
    await asyncio.sleep(0.05)
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("status", [400, 401, 429, 503])
async def test_an_upstreams_error_keeps_its_status_and_body(wire, upstream, proxy, status):
    error = refusal("Not now", status)
    error.headers.append(("Retry-After", "7"))
    upstream.script(error)
    response = await proxy.ask(wire)
    assert (response.status_code, response.content, response.headers["retry-after"]) == (status, error.body, "7")


async def test_an_unreachable_upstream_is_a_502_that_names_the_cause(wire, serve):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        response = await (await serve(upstream=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")).ask(wire)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (502, "upstream_unreachable")
    assert "connection refused" in error["message"] and set(error) - {"param"} == {"message", "type", "code"}
    assert response.json().get("type") == ("error" if wire.api == "messages" else None)


@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (Reply([], before=[HANG]), 504, "upstream_timeout"),
        (Reply([b'{"choi', HANG]), 504, "upstream_timeout"),
        (Reply([], before=[CUT]), 502, "upstream_cut"),
        (Reply([], before=[RESET]), 502, "upstream_cut"),
        (Reply([b'{"choi', CUT]), 502, "upstream_cut"),
        (Reply([], before=[b"SSH-2.0\r\n\r\n", HANG]), 502, "upstream_invalid"),
    ],
)
async def test_an_upstream_that_gives_no_reply_is_an_error_that_names_the_cause(upstream, serve, reply, status, code):
    upstream.script(reply)
    proxy = await serve(upstream_timeout=0.3 if status == 504 else 30)
    response = await proxy.ask(CHAT_JSON)
    assert (response.status_code, response.json()["error"]["code"], (await proxy.turn())["reason"]) == (
        status,
        code,
        code,
    )


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
async def test_a_cut_stream_arrives_whole_up_to_the_cut(streamed, upstream, serve, stream_mode):
    reply = streamed.reply("Hm.", "\n")
    reply.pieces[-1:] = [b"data: {", CUT]
    upstream.script(reply)
    proxy, seen = await serve(stream_mode=stream_mode, steps_after_cut="", steps_after_stop=""), b""
    with pytest.raises(httpx.RemoteProtocolError):
        async with proxy.open(streamed) as response:
            async for chunk in response.aiter_raw():
                seen += chunk
    assert (seen, len(upstream.requests)) == (reply.body, 1)


async def test_what_came_before_a_cut_is_not_lost_behind_it(upstream):
    upstream.script(Reply([b"one", 0.02, b"two", CUT], SSE))
    client = Upstream(Settings(upstream=upstream.origin))
    response = await client.send("GET", upstream.origin, [], b"")
    await upstream.requests[0].dropped.wait()
    await asyncio.sleep(0.05)
    assert await response.read() == b"onetwo"
    response.close()
    await client.close()


async def test_a_silent_upstream_is_timed_from_its_last_byte_and_not_from_ours(upstream, serve):
    upstream.script(Reply([*(piece for _ in range(8) for piece in (b": still here\n\n", 0.2)), HANG], SSE))
    proxy, seen = await serve(upstream_timeout=1, keep_alive=0.05, stream_mode="buffer"), b""
    with pytest.raises(httpx.RemoteProtocolError):
        async with proxy.open(CHAT) as response:
            async for chunk in response.aiter_raw():
                seen += chunk
    assert (seen.count(b"still here"), (await proxy.turn())["reason"]) == (8, "upstream_timeout")


async def test_no_default_time_out_kills_long_thinking(upstream, proxy):
    reply = CHAT_JSON.reply(text="42")
    reply.before.append(5.5)  # Past the default of httpx.
    upstream.script(reply)
    assert (await proxy.ask(CHAT_JSON)).content == reply.body


async def test_no_pool_limit_queues_the_101st_stream_and_none_is_leaked(upstream, proxy):
    upstream.respond = lambda _: unfinished(CHAT, "thinking")
    streams = [asyncio.create_task(proxy.ask(CHAT)) for _ in range(120)]
    await upstream.asked(120)
    for stream in streams:
        stream.cancel()
    await until(lambda: not upstream.connections and not proxy.server.server_state.tasks)


async def test_a_held_stream_is_never_silent_for_as_long_as_a_load_balancer_allows(streamed, upstream, serve):
    upstream.script(unfinished(streamed, "thinking"))
    assert Settings(upstream=upstream.origin).keep_alive <= 30
    async with (await serve(stream_mode="buffer", keep_alive=0.02)).open(streamed) as response:
        chunks = response.aiter_raw()
        assert {line for _ in range(3) for line in (await anext(chunks)).split(b"\n\n")} == {
            streamed.keep_alive[:-2],
            b"",
        }


async def test_a_fault_of_ours_is_a_500_that_quotes_nothing(upstream, proxy, monkeypatch):
    monkeypatch.setattr(Upstream, "send", lambda *_: {}["key=k"])
    response = await proxy.ask(CHAT)
    assert (response.status_code, (await proxy.turn())["outcome"], len(proxy.lines("crash"))) == (500, "error", 1)
    assert "key=k" not in response.text + proxy.log.getvalue()
    proxy.log.seek(0)
    proxy.log.truncate()  # The fixture fails a test that leaves a crash in the log.
