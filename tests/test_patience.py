"""The client's side: its time-out, its leaving, our shutdown, and its share of the event loop."""

import asyncio
import json

import httpx
import openai
import pytest

from tests.harness.command import serving
from tests.harness.proxy import until
from tests.harness.upstream import HANG, Reply, json_reply
from tests.harness.wires import CHAT, CHAT_JSON, DONE, chunk, event, stream
from unstall.wire import sse

SILENT = Reply([], before=[HANG])


async def test_the_sdk_gets_the_stall_before_its_time_out_and_does_not_ask_again(upstream, proxy):
    upstream.script(*[CHAT_JSON.reply("Hm."), SILENT] * 3)
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="k", timeout=3) as client:
        reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "?"}])
    assert (reply.unstall["reason"], len(upstream.requests)) == ("recovery_timeout", 2)


@pytest.mark.parametrize("header", ["x-stainless-read-timeout", "x-stainless-timeout"])
async def test_a_slow_recovery_is_given_up_in_time_unless_keep_alives_hold_the_client(wire, upstream, proxy, header):
    slow = wire.reply(text="42")
    slow.before.append(2.2)
    upstream.script(wire.reply("Hm."), slow)
    seen = wire.read(await proxy.ask(wire, headers={header: "2"}, timeout=2))
    assert (seen.reasoning, seen.text) == ("Hm.", "42" if wire.streamed else "")


@pytest.mark.parametrize("stated", [None, "600", "NOT_GIVEN", "nan", "0", "-1"])
async def test_no_client_is_taken_to_wait_longer_than_nodes_fetch(upstream, proxy, monkeypatch, stated):
    monkeypatch.setattr("unstall.core.client._USUAL_PATIENCE", 0.5)
    upstream.script(CHAT_JSON.reply("Hm."), SILENT)
    response = await proxy.ask(CHAT_JSON, headers={"x-stainless-timeout": stated} if stated else {}, timeout=10)
    assert (CHAT_JSON.read(response).unstall["reason"], len(upstream.requests)) == ("recovery_timeout", 2)


async def test_a_client_that_pipelined_and_left_cancels_the_upstream_request(upstream, proxy):
    upstream.script(SILENT)
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST /v1/responses HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}" * 2)
    request = await upstream.asked(1)
    writer.close()
    await asyncio.wait_for(request.dropped.wait(), 10)
    await until(lambda: not proxy.server.server_state.tasks)
    assert len(upstream.requests) == 1


async def test_client_timeout_spares_a_slow_reply_and_an_idle_connection_but_not_later_headers(upstream, serve):
    upstream.respond = lambda _: json_reply({}, before=[0.8])
    reader, writer = await asyncio.open_connection("127.0.0.1", (await serve(client_timeout=0.4)).port)
    for _ in range(2):
        writer.write(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
        await reader.readuntil(b"{}")
        await asyncio.sleep(0.8)
    writer.write(b"GET /v1/models HTTP/1.1\r\nHo")
    assert await asyncio.wait_for(reader.read(), 10) == b""
    writer.close()


async def test_at_the_end_of_the_grace_a_turn_gets_our_error_or_its_own_stall(upstream):
    upstream.script(SILENT, CHAT_JSON.reply("Hm."), SILENT)
    async with (
        serving(upstream, "--drain-delay", "0", "--shutdown-grace", "100ms") as (process, url),
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as http,
    ):
        turns = []
        for requests in (1, 3):
            turns.append(asyncio.create_task(http.post(CHAT.path, json=CHAT_JSON.request())))
            await upstream.asked(requests)
        process.terminate()
        waiting, recovering = await asyncio.gather(*turns)
        assert (waiting.status_code, waiting.json()["error"]["code"]) == (503, "shutting_down")
        assert (recovering.status_code, CHAT_JSON.read(recovering).unstall["reason"]) == (200, "shutting_down")
        assert await process.wait() == 0


@pytest.mark.parametrize("tools", [{}, {"tools": ["f"]}], ids=len)
async def test_a_long_held_retry_is_released_over_many_turns_of_the_loop(upstream, proxy, monkeypatch, tools):
    thoughts = b"".join(event(chunk(reasoning_content=f"{n} ")) for n in range(20_000))
    upstream.script(CHAT.reply("Hm."), stream(thoughts, chunk(content="42"), chunk("stop"), DONE))
    encode, by_turn = sse.encode, [0]

    def counted(*arguments):
        by_turn[-1] += 1
        return encode(*arguments)

    async def count_turns():
        while True:
            await asyncio.sleep(0)
            by_turn.extend([0] * bool(by_turn[-1]))

    monkeypatch.setattr(sse, "encode", counted)
    counting = asyncio.create_task(count_turns())
    seen = CHAT.read(await proxy.http.post(CHAT.path, content=json.dumps(CHAT.request(**tools))))
    counting.cancel()
    assert seen.text == "42" and seen.reasoning.endswith("".join(f"{n} " for n in range(20_000)))
    assert sum(by_turn) > 20_000 and max(by_turn) < 5000
