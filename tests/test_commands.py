"""`serve` and `demo`, as real processes."""

import asyncio
import re
import shlex
import signal
from pathlib import Path

import httpx
import pytest

from tests.harness.command import run, serving, started
from tests.harness.upstream import HANG
from tests.harness.wires import CHAT, WIRES
from tests.test_sdk import ask


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        yield client


async def test_the_demo_shows_what_the_readme_says(upstream):
    status, out, errors = await run("demo", http_proxy=upstream.origin, no_proxy="", UNSTALL_MODE="off")
    assert (status, errors) == (0, "")
    assert "scripted" in out and re.search(r"\(nothing\) +408 pens", out)
    assert out in (Path(__file__).parent.parent / "README.md").read_text()
    assert "finish stop" in out and "recovered by nudge" in out  # The first step of the ladder after a stop.


async def test_the_demo_stays_up_for_its_curl_command_and_for_sdks(http):
    async with started("demo", "--serve") as process:
        await process.stdout.readuntil(b"curl ")
        words = shlex.split((await process.stdout.readline()).decode())
        assert CHAT.read(await http.post(words[1], content=words[-1])).text == "408 pens."
        for wire in WIRES:
            assert await ask(words[1].removesuffix(CHAT.path), wire, structured=False) == ("408 pens.", None, [])
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0


async def test_a_bad_setting_or_a_busy_port_is_one_line(upstream):
    assert await run("serve", "--upstream", upstream.origin, "--mode", "fix") == (
        2,
        "",
        "unstall: --mode: should be 'recover', 'observe' or 'off', not 'fix'\n",
    )
    status, _, errors = await run("serve", "--upstream", "http://127.0.0.1:1", "--port", str(upstream.port))
    assert (status, errors) == (2, f"unstall: cannot listen on 127.0.0.1:{upstream.port}: Address already in use\n")


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"https_proxy": "socks://127.0.0.1:1", "no_proxy": ""}, "HTTPS_PROXY"),
        ({"SSL_CERT_FILE": "nowhere.pem"}, "SSL_CERT_FILE"),
        ({"UNSTALL_HOST": "127.0..1"}, "127.0..1"),
    ],
)
async def test_a_mistake_in_the_environment_is_one_line(variables, named):
    status, _, errors = await run("serve", "--upstream", "https://127.0.0.1:1", "--port", "0", **variables)
    assert (status, len(errors.splitlines()), named in errors) == (2, 1, True)


async def test_on_sigterm_readiness_fails_and_a_turn_in_flight_finishes(upstream, http):
    stall, gate = CHAT.reply("Hm."), asyncio.Event()
    stall.pieces.insert(2, gate)
    upstream.script(stall, CHAT.reply(text="42"))
    async with serving(upstream) as (process, url):
        assert url.startswith("http://127.0.0.1:") and (await http.get(f"{url}/readyz")).status_code == 200
        turn = asyncio.create_task(http.post(url + CHAT.path, json=CHAT.request()))
        await upstream.asked(1)

        process.terminate()
        await process.stderr.readuntil(b"draining")
        assert [(await http.get(url + path)).status_code for path in ("/readyz", "/healthz")] == [503, 200]
        await asyncio.sleep(2.5)  # Past `drain_delay`.
        gate.set()

        assert (CHAT.read(await turn).text, await process.wait()) == ("42", 0)


async def test_past_the_grace_period_a_turn_is_broken_off(upstream, http):
    endless = CHAT.reply("Hm.")
    endless.pieces.insert(2, HANG)
    upstream.script(endless)
    async with serving(upstream, "--drain-delay", "0", "--shutdown-grace", "200ms") as (process, url):
        with pytest.raises(httpx.RemoteProtocolError):
            async with http.stream("POST", url + CHAT.path, json=CHAT.request()) as response:
                process.terminate()
                await response.aread()
        assert await process.wait() == 0 and b"Traceback" not in await process.stderr.read()
