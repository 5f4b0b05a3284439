"""The doctor's way to the upstream. Each request goes through a real proxy, as a user's would."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import httpx

from unstall.commands.client import ODD_REPLY, error_in
from unstall.commands.doctor.relay import Relay
from unstall.commands.doctor.trials import Trial
from unstall.commands.loopback import local_upstream
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.core.outcome import Outcome
from unstall.core.policy import Policy
from unstall.core.values import bare
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer
from unstall.wire.json import Json, dumps

ANTHROPIC_VERSION = {"anthropic-version": "2023-06-01"}

_AT_ONCE = 4
_SILENCE_SECONDS = 180  # Unless `upstream_timeout` is set: its default is too long for someone at a terminal.
_PRIVATE: Json = {
    "host": "127.0.0.1",
    "port": 0,
    "admin_host": None,
    "admin_port": None,
    "log_level": "error",
    "capture": None,
    "models": {},
    "upstreams": {},
    "shutdown_grace": 1,
}


def key_variable(upstream: str) -> str:
    """Anthropic's key goes only where Anthropic's clients would send it, and OpenAI's never goes to Anthropic."""
    origin = urlsplit(upstream)[:2]
    if origin == ("https", "api.anthropic.com"):
        return "ANTHROPIC_API_KEY"
    with contextlib.suppress(ValueError):
        chosen = urlsplit(bare(os.environ.get("ANTHROPIC_BASE_URL", "")).lower())[:2]
        if origin == chosen and os.environ.get("ANTHROPIC_API_KEY"):
            return "ANTHROPIC_API_KEY"
    return "OPENAI_API_KEY"


def one_line(text: str, length: int) -> str:
    """Another's text, made safe for a terminal."""
    line = "".join(filter(str.isprintable, " ".join(text.split())))
    return line if len(line) <= length else line[: length - 3] + "..."


class Link:
    def __init__(self, settings: Settings, key: str, most: int) -> None:
        """`most` is the number of requests that was announced."""
        self.key, self.sent, self.most, self._settings = key, 0, most, settings
        given = "upstream_timeout" in settings.model_fields_set
        self._silence = settings.upstream_timeout if given else _SILENCE_SECONDS
        self._http = httpx.AsyncClient(headers={"content-type": "application/json"}, timeout=None, trust_env=False)
        self._slots = asyncio.Semaphore(_AT_ONCE)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        # This proxy only relays. It gives the doctor the paths, the certificates and the pool that `serve` would use.
        async with ProxyServer(self._app(mode="off")).running() as self._upstream, self._http:
            yield

    def key_headers(self, *others: str) -> dict[str, str]:
        """The key as a bearer's, which every gateway takes, and in the `others`."""
        return {"authorization": f"Bearer {self.key}"} | dict.fromkeys(others, self.key) if self.key else {}

    async def ask(self, path: str, body: bytes | None, headers: dict[str, str]) -> httpx.Response:
        """A GET if there is no body."""
        self.sent += 1
        # The header keeps another unstall further up from recovering the stall.
        return await self._send(self._upstream + path, body, headers | {"x-unstall": "off"})

    async def run(
        self, trial: Trial, path: str, body: Json, headers: dict[str, str], stall: httpx.Response | None
    ) -> tuple[httpx.Response, Outcome | None]:
        """Send a request through a proxy with the trial's settings. Return what a client gets, and the turn's outcome.

        `stall` stands in for attempt 1. Without it, the trial does what a user's client does.
        """
        async with self._slots, contextlib.AsyncExitStack() as stack:
            values = trial.settings
            if stall:
                relay = await stack.enter_async_context(local_upstream(Relay(trial, stall, self.ask)))
                # The relay is silent until it has a retry's whole reply, so behind it only `_send` keeps the time.
                values = values | {"upstream": relay, "upstream_timeout": 10**6, "recovery_timeout": 10**6}
            app = self._app(**values)
            proxy = await stack.enter_async_context(ProxyServer(app).running())
            response = await self._send(proxy + path, dumps(body), headers, trial.limit if stall else 1)
        history = app.proxy.telemetry.history
        outcome = next((each for _, each in (*history.recovered, *history.unrecovered)), None)
        outcome = outcome or next((finding.outcome for finding in history.findings.values()), None)
        self.sent += 0 if stall else max(len(outcome.sent if outcome else ()), 1)
        return response, outcome

    def progress(self, line: str) -> None:
        print(f"[{self.sent}/{self.most}] {line}", file=sys.stderr, flush=True)

    def check_key(self, response: httpx.Response) -> None:
        if response.status_code in (401, 403):
            fix = "the upstream refuses the key" if self.key else "the upstream wants a key"
            variable = key_variable(self._settings.upstream)
            raise UsageError(f"{fix} ({self.said(response)}); set {variable} or give --api-key")

    def said(self, response: httpx.Response, error: str = "") -> str:
        """A response's status and error on one short line, without the key."""
        with contextlib.suppress(*ODD_REPLY):
            error = error_in(response.json())
        words = one_line(error.replace(self.key or "\0", "..."), 140)
        if words.startswith("unstall: "):
            return words.removeprefix("unstall: ")
        return f"HTTP {response.status_code}" + (f", {words}" if words else "")

    def _app(self, **values: object) -> App:
        """A proxy with the user's settings for connections, and the default ones for recovery except for `values`."""
        base = self._settings.model_dump() | Policy().model_dump() | _PRIVATE | {"upstream_timeout": self._silence}
        return App(Settings.model_validate(base | values))

    async def _send(self, url: str, body: bytes | None, headers: dict[str, str], replies: int = 1) -> httpx.Response:
        """The whole response. When it breaks off or never ends, a 502 that says so, as the proxy's own errors do."""
        content, seconds = bytearray(), 10 * self._silence * replies
        try:
            request = self._http.stream("POST" if body else "GET", url, content=body, headers=headers)
            async with asyncio.timeout(seconds), request as response:
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > self._settings.max_held_bytes:
                        raise httpx.ReadError("too long")
            return httpx.Response(response.status_code, headers=response.headers, content=bytes(content))
        except httpx.HTTPError, TimeoutError:
            return httpx.Response(502, json={"error": "unstall: the upstream did not finish its reply"})
