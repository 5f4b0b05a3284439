"""A small run of mixed and faulty turns, proof that its checks can fail, and input that once exhausted memory."""

import asyncio
import contextlib
import gc
import gzip
import tracemalloc

import httpx
import pytest

from tests.harness.proxy import until
from tests.harness.upstream import CUT, refusal
from tests.harness.wires import CHAT, CHAT_JSON
from tests.stress import MB, faults
from unstall.core.carry import Carry
from unstall.core.commands import Failure
from unstall.core.watch import FirstAttempt
from unstall.proxy.downstream import Downstream
from unstall.proxy.response import Response
from unstall.wire.compression import decompress, measure, zstd
from unstall.wire.json import MAX_VALUES

COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress}


@pytest.fixture(autouse=True)
def idle_connections_close_soon(monkeypatch):
    monkeypatch.setattr("unstall.proxy.pool.IDLE_SECONDS", 0.2)


async def test_mixed_and_faulty_turns_end_as_promised_and_leave_nothing_behind():
    report = await faults.run(turns=400, concurrency=50, keep_alive=0.02, timeout=60)
    assert report.problems == []
    endings = {"relayed", "recovered", "own_ending", "bad_gateway", "broken", "broken_after_commit", "abandoned"}
    assert endings <= set(report.figures["endings"])


def change_a_byte(patch):
    watch = FirstAttempt.watch
    patch(FirstAttempt, "watch", lambda self, piece: watch(self, piece).replace(b"idea1", b"idea2"))


def share_reasoning(patch):
    thoughts = []
    patch(Carry, "adding", lambda self, thought, **_: thoughts.append(thought) or Carry(1000, tuple(thoughts)))


def hide_a_break(patch):
    read = Response.read

    async def read_or_end(self, bypass=None):
        with contextlib.suppress(Failure):
            return await read(self, bypass)
        return b""

    patch(Response, "read", read_or_end)


def leak_a_task(patch):
    close, tasks = Downstream.close, []
    patch(Downstream, "close", lambda self: (close(self), tasks.append(asyncio.create_task(asyncio.sleep(60)))))


@pytest.mark.parametrize(
    ("sabotage", "problem"),
    [
        (change_a_byte, "not byte-identical"),
        (share_reasoning, "another's text"),
        (hide_a_break, "passed off as whole"),
        (leak_a_task, "tasks"),
    ],
)
async def test_the_run_notices_a_broken_proxy(monkeypatch, sabotage, problem):
    sabotage(monkeypatch.setattr)
    report = await faults.run(turns=40, concurrency=10, timeout=60, settle=1)
    assert any(problem in each for each in report.problems), report.problems


@pytest.mark.parametrize("ending", [[], [CUT]], ids=["whole", "cut"])
async def test_a_turn_is_freed_without_the_cycle_collector(upstream, proxy, ending):
    upstream.script(reply := CHAT.reply(text="42"))
    reply.pieces += ending
    gc.collect()
    gc.disable()
    try:
        before = _turn_objects()
        with contextlib.suppress(httpx.RemoteProtocolError):
            await proxy.ask(CHAT, headers={"Connection": "close"})
        await until(lambda: _turn_objects() <= before)
    finally:
        gc.enable()


def _turn_objects():
    return sum(type(each) in (Downstream, Response) for each in gc.get_objects())


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_bomb_is_measured_without_being_kept(encoding):
    bomb = COMPRESS[encoding](bytes(80 * MB))
    tracemalloc.start()
    try:
        assert measure(bomb, encoding, 64 * MB)[0] > 64 * MB
        assert tracemalloc.get_traced_memory()[1] < 20 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", COMPRESS)
def test_a_few_frames_are_read_but_not_a_flood_or_a_cut_one(encoding):
    frame = COMPRESS[encoding](content := b"ab" * 3 * MB)
    assert (*measure(frame * 2, encoding, 64 * MB), decompress(frame * 2, encoding)) == (12 * MB, None, content * 2)
    assert measure(COMPRESS[encoding](b"") * 1000, encoding, MB) is None
    assert measure(frame[:-5], encoding, 64 * MB) is None


async def test_a_request_with_millions_of_values_is_not_built(upstream, proxy):
    upstream.script(reply := CHAT.reply("Hm."))
    assert (await proxy.ask(CHAT, CHAT.request(extra=[0] * MAX_VALUES))).content == reply.body
    assert (await proxy.turn())["outcome"] == "left_alone"


async def test_a_reply_with_millions_of_values_is_not_built(upstream, proxy):
    upstream.script(reply := CHAT_JSON.reply("Hm.", extra=[0] * MAX_VALUES))
    assert (await proxy.ask(CHAT_JSON)).content == reply.body
    assert (await proxy.turn())["outcome"] == "left_alone"


async def test_what_stays_parsed_of_a_request_counts_as_held(upstream, serve):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    response = await (await serve(max_held_bytes=MB)).ask(CHAT, CHAT.request(extra=[[]] * 50_000))
    assert CHAT.read(response).unstall["reason"] == "holding_limit"


@pytest.mark.parametrize("start", [b"X: ", b"Transfer-Encoding: chunked\r\n\r\n0\r\nX: "], ids=["header", "trailer"])
async def test_an_endless_header_is_cut_off(upstream, proxy, start):
    upstream.respond = lambda _: refusal()
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n" + start)
    with pytest.raises((OSError, RuntimeError)):  # uvloop raises the second for a write after the reset.
        for _ in range(40):
            writer.write(b"x" * MB)
            await writer.drain()
    writer.transport.abort()
