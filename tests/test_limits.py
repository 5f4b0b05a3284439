"""Each limit: what is refused, what is released, and that other turns go on."""

import asyncio
import gc
import gzip
import json
import socket
import tracemalloc

import pytest

from tests.harness.proxy import read_until, until
from tests.harness.upstream import CUT, HANG, RESET, Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, chunk, stream
from unstall.wire.compression import zstd

LONG = " ".join(f"thought{n}" for n in range(3000))


async def in_pieces(body):
    for at in range(0, len(body), 1000):
        yield body[at : at + 1000]
        await asyncio.sleep(0)


@pytest.mark.parametrize("form", ["sized", "chunked", "gzip", "zstd"])
async def test_a_request_over_the_limit_is_refused(upstream, serve, form):
    body, packers = b'{"a": "%b"}' % (b" " * 300_000), {"gzip": gzip.compress, "zstd": zstd.compress}
    content = packers[form](body) if form in packers else body if form == "sized" else in_pieces(body)
    proxy = await serve(max_request_bytes="10 KB")

    response = await proxy.http.post(
        CHAT.path, content=content, headers={"Content-Encoding": form} if form in packers else {}
    )

    assert (response.status_code, response.json()["error"]["code"], upstream.requests) == (413, "request_too_large", [])
    assert "10240 bytes (max_request_bytes)" in response.text


async def test_a_declared_length_over_the_limit_is_refused_before_the_body_comes(proxy):
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST /v1/responses HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (64 * 2**20 + 1))
    assert b" 413 " in await reader.readline()
    writer.close()


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("limit", ["max_held_bytes", "max_held_total_bytes"])
async def test_past_a_holding_limit_attempt_1_is_released_whole(wire, upstream, serve, limit, stream_mode):
    upstream.script(long := wire.reply(LONG), wire.reply("Hm."), wire.reply(text="42"))
    proxy = await serve(**{limit: 20_000}, stream_mode=stream_mode)
    assert (await proxy.ask(wire)).content == long.body
    assert (await proxy.turn())["reason"] == "holding_limit"
    assert wire.read(await proxy.ask(wire)).text == "42"


@pytest.mark.parametrize("limit", ["max_held_bytes", "max_held_total_bytes"])
async def test_past_a_holding_limit_a_retry_is_dropped(wire, upstream, serve, limit):
    endless = wire.reply(LONG)
    upstream.script(wire.reply("Hm."), Reply([*endless.pieces[:3000], HANG], endless.kind))
    seen = wire.read(await (await serve(**{limit: 20_000})).ask(wire))
    assert (seen.reasoning, seen.unstall["reason"]) == ("Hm.", "holding_limit")
    await asyncio.wait_for(upstream.requests[1].dropped.wait(), 10)


async def test_an_endless_event_is_released_while_it_still_comes(upstream, serve):
    upstream.script(stream(chunk(reasoning_content="Hm."), b"data: " + b"x" * 5000 + b"END", HANG))
    async with (await serve(max_event_bytes=1000)).open(CHAT) as response:
        assert (await read_until(response.aiter_raw(), b"END")).count(b"x") >= 5000


async def test_a_request_that_there_is_no_room_for_is_relayed_unwatched(upstream, serve):
    upstream.script(stall := CHAT.reply("Hm."))
    body = b'{"messages": [], "pad": "%b"}' % (b"x" * 50_000)
    proxy = await serve(max_held_total_bytes=10_000)
    assert (await proxy.http.post(CHAT.path, content=in_pieces(body))).content == stall.body
    assert (upstream.requests[0].body, (await proxy.turn())["reason"]) == (body, "holding_limit")


@pytest.mark.parametrize("path", [CHAT.path, "/v1/files"])
async def test_a_client_that_pauses_in_its_body_gets_408(serve, path):
    reader, writer = await asyncio.open_connection("127.0.0.1", (await serve(client_timeout=0.2)).port)
    writer.write(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{" % path.encode())
    assert b" 408 " in await asyncio.wait_for(reader.readline(), 10)
    writer.close()


@pytest.mark.parametrize("sent", [b"", b"POST /v1/responses HTTP/1.1\r\nHo"])
async def test_a_client_that_never_finishes_its_headers_is_cut_off(serve, sent):
    proxy = await serve(client_timeout=0.1)
    with socket.create_connection(("127.0.0.1", proxy.port)) as client:
        client.sendall(sent)
        await until(lambda: proxy.server.server_state.connections)
        await until(lambda: not proxy.server.server_state.connections)


async def test_a_slow_reader_slows_only_its_own_upstream_and_is_cut_off_in_the_end(upstream, serve):
    upstream.script(Reply([b"x" * 2**20] * 64, "audio/mpeg"), CHAT_JSON.reply(text="42"))
    proxy = await serve(client_timeout=1)
    with socket.create_connection(("127.0.0.1", proxy.port)) as slow:
        slow.sendall(b"GET /v1/files/f/content HTTP/1.1\r\nHost: x\r\n\r\n")
        request = await upstream.asked(1)
        assert CHAT_JSON.read(await proxy.ask(CHAT_JSON)).text == "42"
        connections = proxy.server.server_state.connections
        await until(lambda: any(each.flow.write_paused for each in connections))
        await asyncio.sleep(0.2)
        assert all(each.transport.get_write_buffer_size() < 2**21 for each in connections)
        await asyncio.wait_for(request.dropped.wait(), 20)


async def test_a_committed_turn_lets_go_of_its_request(upstream, proxy):
    upstream.script(stream(chunk(content="4"), HANG))
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    tracemalloc.start()
    try:
        writer.write(
            b'POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 8000009\r\n\r\n{"a": "%b"}'
            % (b"x" * 8_000_000)
        )
        await reader.readuntil(b'"4"')
        upstream.requests[0].body = b""
        await asyncio.sleep(0.05)
        assert tracemalloc.get_traced_memory()[0] < 4_000_000 and proxy.app.proxy.memory.used == 0
    finally:
        tracemalloc.stop()
        writer.close()


ENDINGS = {
    "healthy": lambda wire: [wire.reply(text="42")],
    "recovered": lambda wire: [wire.reply("Hm."), refusal("Context length exceeded"), wire.reply(text="42")],
    "exhausted": lambda wire: [wire.reply("Hm.")] * 3,
    "reset": lambda wire: [Reply([], before=[RESET])],
    "retry cut": lambda wire: [wire.reply("Hm."), Reply([b" ", CUT], wire.reply().kind)],
    "retry late": lambda wire: [wire.reply("Hm."), Reply([], before=[HANG])],
    "retry unsent": lambda wire: [wire.reply("Hm.")],
    "client left": lambda wire: [Reply([], before=[HANG])],
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_request_is_freed_with_its_turn_and_does_not_wait_for_the_collector(wire, upstream, serve, ending):
    upstream.script(*(replies := ENDINGS[ending](wire)))
    proxy = await serve(recovery_timeout={"retry late": 0.5, "retry unsent": 1e-20}.get(ending, 30))
    body = json.dumps(wire.request("x" * 1_000_000)).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    gc.disable()
    tracemalloc.start()
    try:
        writer.write(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (wire.path.encode(), len(body), body)
        )
        await upstream.asked(len(replies))
        if ending == "client left":
            writer.close()
        await proxy.turn()
        await asyncio.sleep(0.02)
        for request in upstream.requests:
            request.body = b""
        assert tracemalloc.get_traced_memory()[0] < 800_000
    finally:
        tracemalloc.stop()
        gc.enable()
        writer.close()


async def test_memory_does_not_grow_with_the_number_of_turns(wire, upstream, serve):
    upstream.respond = lambda request: wire.reply("Hm.", "42" * (b"Hm." in request.body))
    proxy = await serve(log_level="error")

    async def objects_after(turns):
        for _ in range(turns):
            await proxy.ask(wire)
        upstream.requests.clear()
        gc.collect()
        return len(gc.get_objects())

    settled = await objects_after(120)
    assert await objects_after(120) - settled < 100
