"""Chunks that go from socket to socket must come to the same as those that go through both HTTP libraries."""

import asyncio
import random

import pytest

from tests.harness.proxy import until
from tests.harness.upstream import HANG, SSE, Reply
from unstall.proxy.downstream import Downstream
from unstall.proxy.pool import Monitor

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
PAUSE = 0.002  # Enough for the proxy to read each write alone.


def paced(pieces, seconds=PAUSE):
    return [each for piece in pieces for each in (piece, seconds)]


def framed(content):
    return b"%x\r\n%b\r\n" % (len(content), content)


async def test_nearly_every_token_is_written_without_the_server(streamed, upstream, proxy, monkeypatch):
    written, write = [], Downstream.write
    monkeypatch.setattr(
        Downstream, "write", lambda self, data, **last: written.append(data) or write(self, data, **last)
    )
    reply = streamed.reply(*(" ".join(f"{kind}{number}" for number in range(40)) for kind in ("thought", "word")))
    upstream.script(Reply(paced(reply.pieces), SSE))
    assert (await proxy.ask(streamed)).content == reply.body
    assert len(written) < len(reply.pieces) / 3


@pytest.mark.parametrize("seed", range(12))
async def test_a_body_arrives_whole_however_its_chunks_are_cut(seed, upstream, proxy):
    """The contents look like chunks themselves, and the cuts fall around them."""
    rng, writes, body = random.Random(seed), [HEAD], b""
    for _ in range(25):
        parts = rng.choices([framed(b"abc"), b"0\r\n\r\n", b"\r\n", b"x" * 26], k=rng.randint(1, 3))
        body += (content := b"".join(parts))
        size = rng.choice([b"%x", b"%x", b"%X", b"0%x", b"%x;name=value"]) % len(content)
        match rng.randrange(5):
            case 0:
                writes += [size + b"\r\n", *parts, b"\r\n"]
            case 1:  # What follows the size's first digit looks like a whole chunk of the size that is left.
                body = body.removesuffix(content) + (content := b"abc\r\n" + b"y" * 14)
                writes[-1] += b"1"
                writes += [framed(b"abc"), b"y" * 14 + b"\r\n"]
            case 2:
                writes[-1] += size + b"\r\n" + content + b"\r\n"
            case _:
                writes.append(size + b"\r\n" + content + b"\r\n")
    upstream.script(Reply([], before=[*paced([*writes, b"0\r\n\r\n"]), HANG]))
    assert (await proxy.http.get("/v1/files/1")).content == body


async def test_a_client_that_reads_nothing_stops_the_upstream(upstream, proxy):
    sent, piece = [], b"x" * 30_000
    upstream.script(Reply([each for _ in range(2000) for each in (piece, 0.001, lambda: sent.append(1))], SSE))
    async with proxy.http.stream("GET", "/v1/files/1") as response:
        await until(lambda: sent)
        count = 0
        while count < (count := len(sent)):
            await asyncio.sleep(0.3)
        assert count < 1000
        size = 0
        async for data in response.aiter_raw():
            if (size := size + len(data)) > (count + 10) * len(piece):
                break
        assert len(sent) > count


async def test_an_answer_that_keeps_coming_is_not_timed_out(streamed, upstream, serve):
    reply = streamed.reply(text=" ".join(f"word{number}" for number in range(30)))
    upstream.script(Reply(paced(reply.pieces, 0.04), SSE))
    assert (await (await serve(upstream_timeout=0.6)).ask(streamed)).content == reply.body


async def test_a_chunk_does_not_overtake_one_that_came_in_the_same_turn_of_the_loop(upstream, proxy, monkeypatch):
    """The event loop reads again at once when a read has filled its buffer."""
    receive = Monitor.data_received
    monkeypatch.setattr(Monitor, "data_received", lambda self, data: [receive(self, d) for d in data.split(b"|")])
    writes = [HEAD, framed(b"1"), framed(b"2"), framed(b"3") + framed(b"4") + b"|" + framed(b"5"), framed(b"")]
    upstream.script(Reply([], before=[*paced(writes, 0.02), HANG]))
    assert (await proxy.http.get("/v1/files/1")).content == b"12345"
