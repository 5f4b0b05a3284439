"""Whatever becomes of standard error, turns are answered, cancelled and drained as usual."""

import asyncio
import contextlib
import json
import os
import re
import sys

import httpx
import pytest

from tests.harness.proxy import read_until
from tests.harness.upstream import HANG, Reply
from tests.harness.wires import CHAT
from tests.test_deploy import eventually, free_port, process

# With this name a log line takes 2.6 KB, so these turns overfill both a pipe and the queue.
LONG_NAME, TURNS = "\N{BRAIN}" * 200, 480


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as reading, open(writer, "wb", buffering=0) as writing:
        yield reading, writing


@pytest.fixture
def serving(upstream, pipe):
    @contextlib.asynccontextmanager
    async def serving(redirection=""):
        port = free_port()
        flags = ("--upstream", f"{upstream.origin}/v1", "--port", str(port), "--drain-delay", "0")
        command = ("sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "unstall", "serve", *flags)
        async with (
            asyncio.timeout(120),
            process(*command, stderr=pipe[1]) as proxy,
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as http,
        ):
            pipe[1].close()
            await eventually(lambda: http.get("/healthz"), lambda reply: reply.is_success)
            yield proxy, http

    return serving


async def turns(http, upstream, count, model=LONG_NAME):
    for _ in range(count):
        upstream.script(CHAT.reply(text="42"))
        assert CHAT.read(await http.post(CHAT.path, json=CHAT.request(model=model))).text == "42"


async def dropped(http):
    return float(re.search(r"^unstall_dropped_log_lines_total (.+)", (await http.get("/metrics")).text, re.M)[1])


async def rest_of(pipe):
    return [json.loads(line) for line in (await asyncio.to_thread(pipe[0].readall)).splitlines()]


@pytest.mark.parametrize("blocking", [True, False])
async def test_lines_that_nobody_read_in_time_are_counted_and_reported(serving, upstream, pipe, blocking):
    os.set_blocking(pipe[1].fileno(), blocking)
    async with serving() as (proxy, http):
        await turns(http, upstream, TURNS)
        counted = await dropped(http)
        reading = asyncio.create_task(rest_of(pipe))
        proxy.terminate()
        lines = await reading
        assert await proxy.wait() == 0
    assert sum(line["lines"] for line in lines if line["event"] == "dropped") >= counted > 0
    assert sum(line["event"] == "turn" for line in lines) == TURNS - counted


async def test_sigterm_does_not_wait_for_a_reader_that_never_comes(serving, upstream):
    async with serving() as (proxy, http):
        await turns(http, upstream, 50)
        proxy.terminate()
        assert await proxy.wait() == 0


async def test_the_last_lines_are_written_before_the_exit(serving, upstream, pipe):
    async with serving() as (proxy, http):
        await turns(http, upstream, 50)
        proxy.terminate()
        lines = await rest_of(pipe)
    assert [line["event"] for line in lines] == ["listening", *["turn"] * 50, "draining"]


@pytest.mark.parametrize("redirection", ["", "2>&-", "<&- >&- 2>&-", "2>/dev/full"])
async def test_with_nowhere_to_log_turns_are_still_answered_cancelled_and_drained(serving, upstream, pipe, redirection):
    pipe[0].close()
    async with serving(redirection) as (proxy, http):
        await turns(http, upstream, 3, "m")
        thinking = CHAT.reply("Hm.")
        upstream.script(Reply([*thinking.pieces[:2], HANG], thinking.kind))
        async with http.stream("POST", CHAT.path, json=CHAT.request()) as response:
            await read_until(response.aiter_raw(), b"data:")
        await upstream.requests[-1].dropped.wait()
        await eventually(lambda: dropped(http), lambda count: count == 5)  # `listening`, and four turns.
        proxy.terminate()
        assert await proxy.wait() == 0
