"""SIGHUP and `unstall check`, on real processes."""

import asyncio
import contextlib
import itertools
import json
import re
import signal

import httpx
import psutil
import pytest

from tests.harness.command import run, started
from tests.harness.proxy import until
from tests.harness.terminal import UNSTALL, shell
from tests.harness.upstream import HANG, Reply, refusal
from tests.harness.wires import CHAT


class Served:
    def __init__(self, process, file):
        self.process, self.file = process, file
        self._lines = asyncio.Queue()

    async def read_log(self):
        async for line in self.process.stderr:
            if (fields := json.loads(line))["event"] != "turn":
                self._lines.put_nowait(fields)

    async def line(self):
        return await self._lines.get()

    async def reload(self, text):
        self.file.write_text(text)
        self.process.send_signal(signal.SIGHUP)
        return await self.line()

    async def ask(self, prefix=""):
        return CHAT.read(await self.http.post(prefix + CHAT.path, json=CHAT.request()))


@contextlib.asynccontextmanager
async def served(folder, text):
    (file := folder / "u.toml").write_text(text)
    async with started("serve", "--config", file) as process, asyncio.TaskGroup() as group:
        proxy = Served(process, file)
        reading = group.create_task(proxy.read_log())
        async with httpx.AsyncClient(base_url=(await proxy.line())["url"], trust_env=False, timeout=30) as proxy.http:
            yield proxy
        reading.cancel()


def settings(upstream, more=""):
    return f"port = 0\nupstream = '{upstream.origin}/v1'\n{more}"


async def test_a_turn_in_flight_keeps_its_upstream_and_the_next_takes_the_new_one(upstream, other, tmp_path):
    stall, gate = CHAT.reply("Hm."), asyncio.Event()
    stall.pieces.insert(2, gate)
    upstream.script(stall, CHAT.reply(text="old"))
    other.script(CHAT.reply(text="new"))
    async with served(tmp_path, settings(upstream)) as proxy:
        turn = asyncio.create_task(proxy.ask())
        await upstream.asked(1)

        line = await proxy.reload(settings(other, "mode = 'observe'"))
        gate.set()

        assert (line["event"], line["changed"]) == ("reloaded", ["mode", "upstream"])
        assert [(await turn).text, (await proxy.ask()).text] == ["old", "new"]


async def test_a_bad_file_changes_nothing_and_an_address_waits_for_a_restart(upstream, other, tmp_path):
    upstream.respond = lambda _: CHAT.reply(text="old")
    other.respond = lambda _: CHAT.reply(text="new")
    async with served(tmp_path, settings(upstream)) as proxy:
        for text, problem in (("", "upstream is not set"), ("[", "TOML"), (settings(other, "mod = 1"), "mean mode")):
            line = await proxy.reload(text)
            assert (line["event"], problem in line["problems"][0]) == ("reload_failed", True)
            assert (await proxy.ask()).text == "old"

        line = await proxy.reload(settings(other, "admin_port = 1"))
        assert (line["event"], line["settings"], (await proxy.ask()).text) == ("restart_needed", ["admin_port"], "new")


async def test_reloads_under_load_lose_no_turn(upstream, other, tmp_path):
    def respond(request):
        reply = CHAT.reply("Hm.") if len(request.json["messages"]) == 1 else CHAT.reply(text="42")
        reply.pieces.insert(1, 0.02)
        return reply

    upstream.respond = other.respond = respond
    named = "[upstreams.b]\nurl = '{}'"
    files = (settings(other, named.format(upstream.origin)), "[", settings(upstream, named.format(other.origin)))
    texts, reloading = [], True

    async def converse(prefix):
        while reloading:
            texts.append((await proxy.ask(prefix)).text)

    async with served(tmp_path, files[-1]) as proxy, asyncio.TaskGroup() as group:
        for prefix in ("", "/to/b") * 10:
            group.create_task(converse(prefix))
        events = [(await proxy.reload(text))["event"] for text in itertools.islice(itertools.cycle(files), 15)]
        reloading = False

    assert events == ["reloaded", "reload_failed", "reloaded"] * 5
    assert set(texts) == {"42"} and len(upstream.requests) + len(other.requests) == 2 * len(texts)


async def test_closing_its_terminal_still_ends_the_proxy(upstream, tmp_path):
    async with shell(tmp_path) as terminal:
        terminal.type(f"sh -c 'echo pid $$; exec {UNSTALL} serve --upstream {upstream.origin} --port 0'\n")
        process = psutil.Process(int((await terminal.shows(r"pid (\d+)\s"))[1]))
        await terminal.shows("listening")

    def ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    await until(ended)


async def test_check_shows_each_setting_with_its_source_and_no_secret(upstream, other, tmp_path):
    upstream.script(refusal("No key.", 401))
    (tmp_path / "unstall").mkdir()
    (file := tmp_path / "unstall/config.toml").write_text(
        "max_retries = 1\ncarry_chars = 1\n"
        f"[upstreams.b]\nurl = '{other.origin}/v1?key=hush'\n[models.'m*']\nmode = 'off'"
    )
    variables = {"XDG_CONFIG_HOME": str(tmp_path), "UNSTALL_CARRY_CHARS": "2", "OPENAI_API_KEY": "hush"}

    status, out, errors = await run("check", "--upstream", f"{upstream.origin}?key=hush", **variables)

    rows = {row[0]: row[1:] for row in (re.split("  +", line) for line in out.splitlines())}
    assert (rows["max_retries"], rows["carry_chars"]) == (["1", str(file)], ["2", "UNSTALL_CARRY_CHARS"])
    assert (rows["port"], rows['models."m*".mode']) == (["8484", "default"], ['"off"', str(file)])
    assert out.endswith(f"answers, and wants a key (HTTP 401)\nupstream b, {other.origin}/v1: answers\n")
    assert (status, errors, "hush" in out, "authorization" in upstream.requests[0].headers) == (0, "", False, False)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (refusal("Loading.", 503), "an error (HTTP 503)"),
        (Reply([b"<html>"], "text/html"), "a web page"),
        (Reply([], before=[HANG]), "no answer within"),
        (None, "connection refused"),
    ],
)
async def test_check_fails_when_an_upstream_does(upstream, reply, words):
    upstream.script(reply)
    url = upstream.origin if reply else "http://127.0.0.1:1"
    status, out, _ = await run("check", "--upstream", url, "--connect-timeout", "1")
    assert (status, words in out.splitlines()[-1]) == (1, True)
