"""Headless Chromium, driven over its DevTools socket."""

import asyncio
import base64
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import aiohttp
import pytest

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--hide-scrollbars",
    "--remote-debugging-port=0",
]


@contextlib.contextmanager
def chromium():
    """Start it, and yield the URL of its DevTools."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH; install Debian's chromium")
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # It does not start as root otherwise.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *_FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                ports, deadline = Path(profile, "DevToolsActivePort"), time.monotonic() + 120
                while not (ports.exists() and "\n" in ports.read_text()):
                    assert process.poll() is None and time.monotonic() < deadline, "chromium did not start"
                    time.sleep(0.05)
                yield f"http://127.0.0.1:{ports.read_text().split()[0]}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


class Tab:
    def __init__(self, socket):
        self._socket, self._ids, self._events = socket, itertools.count(1), []

    def events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    async def call(self, method, **params):
        id = next(self._ids)
        await self._socket.send_json({"id": id, "method": method, "params": params})
        while (message := await self._receive()).get("id") != id:
            pass
        assert "error" not in message, message
        return message["result"]

    async def open(self, url, *, width=1100, scheme="light"):
        await self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=400, deviceScaleFactor=1, mobile=False
        )
        await self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._events.clear()
        await self.call("Page.navigate", url=url)
        while not self.events("Page.loadEventFired"):
            await self._receive()

    async def value(self, expression):
        result = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    async def screenshot(self):
        size = (await self.call("Page.getLayoutMetrics"))["cssContentSize"]
        shot = await self.call("Page.captureScreenshot", captureBeyondViewport=True, clip=size | {"scale": 1})
        return base64.b64decode(shot["data"])

    async def _receive(self):
        async with asyncio.timeout(120):
            self._events.append(await self._socket.receive_json())
        return self._events[-1]


@contextlib.asynccontextmanager
async def new_tab(devtools):
    async with aiohttp.ClientSession() as http:
        target = await (await http.put(f"{devtools}/json/new")).json()
        async with http.ws_connect(target["webSocketDebuggerUrl"], max_msg_size=0) as socket:
            tab = Tab(socket)
            for domain in ("Page", "Log", "Network"):
                await tab.call(f"{domain}.enable")
            yield tab
        await (await http.get(f"{devtools}/json/close/{target['id']}")).read()
