"""A body's way from socket to socket: taken as it comes, queued while the client is slow, and never out of order."""

import asyncio
import random
import time

import httpx
import pytest
import uvloop

from tests.harness.proxy import until
from tests.harness.upstream import CUT, SSE, Reply
from tests.harness.wires import CHAT, DONE, chunk, event, stream
from unstall.config.settings import Settings
from unstall.proxy.upstream import Upstream


@pytest.mark.parametrize("field", ["reasoning_content", "content"])
async def test_a_client_that_pauses_and_reads_on_gets_every_byte_in_order(upstream, proxy, field):
    rng = random.Random(1)
    deltas = [chunk(**{field: rng.randbytes(30_000).hex()}) for _ in range(250)]
    reply = stream(*(part for delta in deltas for part in (delta, 0.001)), chunk("stop", content="42"), DONE)
    upstream.script(reply)
    async with proxy.open(CHAT) as response:
        await until(lambda: any(each.flow.write_paused for each in proxy.server.server_state.connections))
        await asyncio.sleep(0.05)
        assert await response.aread() == reply.body


async def test_streams_that_follow_each_other_on_a_connection_stay_apart(upstream, proxy, monkeypatch):
    monkeypatch.setattr("unstall.proxy.pool.PROBATION_SECONDS", 0)

    def reply(name):
        return stream(*(part for n in range(5) for part in (chunk(content=f"{name} {n}"), 0.001)), chunk("stop"), DONE)

    async def client(number):
        for name in (f"{number}/{turn}" for turn in range(10)):
            assert (await proxy.ask(CHAT, CHAT.request(name))).content == reply(name).body

    upstream.respond = lambda request: reply(request.json["messages"][0]["content"])
    await asyncio.gather(*map(client, range(8)))
    assert len({request.dropped for request in upstream.requests}) < 40


@pytest.mark.parametrize(("head", "whole"), [(b"", True), (b"Content-Length: 99\r\n", False)])
async def test_a_body_may_end_with_its_connection_only_if_it_has_no_length(upstream, proxy, head, whole):
    upstream.script(Reply([], before=[b"HTTP/1.1 200 OK\r\n%b\r\n" % head, b"one", 0.02, b"two", 0.02, CUT]))
    seen, ended = b"", True
    try:
        async with proxy.http.stream("GET", "/v1/files/f/content") as response:
            async for piece in response.aiter_raw():
                seen += piece
    except httpx.RemoteProtocolError:
        ended = False
    assert (seen, ended) == (b"onetwo", whole)


async def test_broken_framing_in_mid_stream_breaks_the_reply(upstream, serve):
    proxy = await serve(steps_after_cut="")
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    thought = event(chunk(reasoning_content="Hm."))
    upstream.script(Reply([], before=[head, b"%x\r\n%b\r\n" % (len(thought), thought), 0.02, b"zz\r\n", 30]))
    with pytest.raises(httpx.RemoteProtocolError):
        await proxy.ask(CHAT)
    assert (await proxy.turn())["reason"] == "upstream_cut"


async def test_a_burst_is_taken_over_many_turns_of_the_loop(upstream):
    """Only uvloop reads a socket many times in one turn, so this runs on a loop of its own."""
    upstream.script(Reply([b"x", 0.05, b"x" * 2**24], SSE))
    by_turn = [0]

    def take(piece):
        by_turn[-1] += len(piece)
        if len(piece) > 1:
            time.sleep(0.002)  # As parsing would, so that the socket stays full.

    def tick():
        by_turn.append(0)
        asyncio.get_running_loop().call_soon(tick)

    async def read():
        client = Upstream(Settings(upstream=upstream.origin))
        response = await client.send("GET", upstream.origin, [], b"")
        tick()
        while piece := await response.read():
            take(piece)
        response.close()
        await client.close()

    await asyncio.to_thread(uvloop.run, read())
    assert (sum(by_turn), max(by_turn) < 2**21) == (2**24 + 1, True)
