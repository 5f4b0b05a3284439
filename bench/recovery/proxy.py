"""A real proxy in a process of its own: `unstall serve` with one strategy's settings, or forge-guardrails'."""

import asyncio
import os
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from bench.recovery import BenchError
from bench.recovery.results import digest
from bench.recovery.strategies import ROOT, Strategy

START_SECONDS = 90
FORGE_VENV = ROOT / ".cache" / "forge"


@dataclass(frozen=True)
class Proxies:
    client: httpx.AsyncClient
    source: Path
    """The checkout whose unstall is run."""
    timeout: int
    """Replaces each proxy's own time limit, which on a busy local model would measure the machine."""

    def fingerprint(self, strategy: Strategy) -> str:
        """Changes with the strategy's settings and with the proxy's code."""
        if strategy.settings is None:
            if not (found := sorted(FORGE_VENV.glob("lib/*/site-packages/forge_guardrails-*"))):
                raise BenchError("forge-guardrails is not installed; run scripts/setup-forge")
            return digest([path.name for path in found])
        if not (found := sorted(self.source.glob("src/unstall/**/*.py"))):
            raise BenchError(f"{self.source} has no src/unstall; check --source")
        return digest([strategy.toml(), *(path.read_text(encoding="utf-8") for path in found)])

    @asynccontextmanager
    async def serve(self, strategy: Strategy, upstream: str) -> AsyncIterator[str]:
        """Yields the base URL of a proxy in front of the origin `upstream`."""
        with tempfile.TemporaryDirectory() as folder:
            config, log, port = Path(folder, "unstall.toml"), Path(folder, "log"), _free_port()
            # The user's own variables would override the strategy.
            environment = {k: v for k, v in os.environ.items() if not k.upper().startswith(("UNSTALL_", "FORGE_"))}
            environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "PYTHONPATH": str(self.source / "src")}
            environment["UNSTALL_RETRY_BUDGET"] = "0"  # Or one trial's failure would count against the next.
            if strategy.settings is None:
                command = [str(FORGE_VENV / "bin" / "python"), "-m", "forge.proxy", "--backend-url", upstream]
                options, health = ["--backend-timeout", str(self.timeout)], "/forge/health"
            else:
                config.write_text(strategy.toml(), encoding="utf-8")
                command = [sys.executable, "-m", "unstall", "serve", "--upstream", f"{upstream}/v1"]
                options, health = ["--config", str(config), "--recovery-timeout", str(self.timeout)], "/healthz"
            with log.open("wb") as output:
                process = await asyncio.create_subprocess_exec(
                    *command, *options, "--port", str(port), env=environment, stdout=output, stderr=output
                )
            try:
                origin, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
                while not await self._answers(origin + health):
                    if process.returncode is not None or time.monotonic() > deadline:
                        said = " ".join(log.read_text(errors="replace").split())[-300:]
                        raise BenchError(f"the proxy did not start for {strategy.name}: {said}")
                    await asyncio.sleep(0.1)
                yield f"{origin}/v1"
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def _answers(self, url: str) -> bool:
        try:
            return (await self.client.get(url, timeout=5)).is_success
        except httpx.HTTPError:
            return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
