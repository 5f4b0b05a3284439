"""Streams one request without and with the proxy, and prints the replies side by side."""

import asyncio
import contextlib
import itertools
import json
import shlex
import signal
import textwrap

import httpx

from unstall.commands.client import CHAT, Reply
from unstall.commands.demo import model
from unstall.commands.loopback import local_upstream
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer

_REQUEST = {"model": "scripted", "messages": [{"role": "user", "content": model.QUESTION}], "stream": True}
_WIDTH = 32


def demo(serve: bool, port: int) -> None:
    if not 0 <= port <= 65535:
        raise UsageError("--port: should be from 0 to 65535")
    asyncio.run(_show(serve, port))


async def _show(serve: bool, port: int) -> None:
    async with local_upstream(model.app) as upstream:
        values = {"upstream": f"{upstream}/v1", "port": port, "log_level": "info" if serve else "error"}
        async with ProxyServer(App(Settings.model_validate(values))).running() as proxy:
            async with httpx.AsyncClient(trust_env=False) as client:
                replies = [await client.post(url + CHAT.path, json=_REQUEST) for url in (upstream, proxy)]
            print("The upstream is scripted: no model runs, and it stalls on cue. The proxy is the real one.\n")
            print(f"Request: {model.QUESTION}\n")
            print(_table(*(_facts(CHAT.reply(reply)) for reply in replies)), flush=True)
            if serve:
                await _stay_up(upstream, proxy)


def _facts(reply: Reply) -> dict[str, str]:
    report = reply.report
    return {
        "status": f"{reply.response.status_code}, finish {reply.finish}",
        "reasoning": reply.reasoning,
        "answer": reply.text or "(nothing)",
        "outcome": f"{report['outcome']} by {', '.join(report['steps'])}" if report else "a stall; nobody is told",
    }


def _table(left: dict[str, str], right: dict[str, str]) -> str:
    rows = [("", "without unstall", "with unstall"), ("", "-" * _WIDTH, "-" * _WIDTH)]
    for label in left:
        cells = (textwrap.wrap(side[label], _WIDTH) for side in (left, right))
        rows += itertools.zip_longest([label], *cells, fillvalue="")  # type: ignore[arg-type]
    return "\n".join(f"{label:<11}{one:<{_WIDTH + 3}}{other}".rstrip() for label, one, other in rows)


async def _stay_up(upstream: str, proxy: str) -> None:
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C cancels the wait instead.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    data = shlex.quote(json.dumps(_REQUEST))
    print(f"\nBoth stay up until Ctrl-C. Try this, and then the same on {upstream}:\n")
    print(f"curl -N {proxy}/v1/chat/completions -H 'content-type: application/json' -d {data}\n")
    print(f"The status page is at {proxy}/unstall/", flush=True)
    await stop.wait()
