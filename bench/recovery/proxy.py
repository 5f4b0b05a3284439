"""A real `unstall serve`, in a process of its own, with one strategy's settings."""

import asyncio
import os
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from bench.recovery import BenchError
from bench.recovery.strategies import Strategy

START_SECONDS = 90


@asynccontextmanager
async def serve_proxy(session: aiohttp.ClientSession, strategy: Strategy, upstream: str) -> AsyncIterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "unstall.toml"), Path(folder, "log")
        config.write_text(strategy.toml(), encoding="utf-8")
        port = _free_port()
        # The user's own UNSTALL_* variables would override the strategy.
        environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("UNSTALL_")}
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "unstall", "serve"),
                *("--upstream", upstream, "--port", str(port), "--config", str(config)),
                env=environment | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"},
                stdout=output,
                stderr=output,
            )
        try:
            origin = f"http://127.0.0.1:{port}"
            deadline = time.monotonic() + START_SECONDS
            while not await _healthy(session, origin):
                if process.returncode is not None or time.monotonic() > deadline:
                    said = " ".join(log.read_text(errors="replace").split())[-300:]
                    raise BenchError(f"unstall did not start for {strategy.name}: {said}")
                await asyncio.sleep(0.1)
            yield f"{origin}/v1"
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


async def _healthy(session: aiohttp.ClientSession, origin: str) -> bool:
    try:
        async with session.get(f"{origin}/healthz", timeout=aiohttp.ClientTimeout(total=5)) as response:
            return response.status == 200
    except aiohttp.ClientError, TimeoutError:
        return False
