"""Plays recordings to a real proxy with the default settings, and judges what its client gets."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple

import httpx
from fastapi import FastAPI, Response

from bench.replay.recordings import Recording, parsed
from unstall.commands.loopback import local_upstream
from unstall.config.settings import Settings
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer

type Check = Literal["unchanged", "recovered", "not retried"]


class Finding(NamedTuple):
    check: Check
    fault: str | None


class Runner:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._script: list[bytes] = []
        self._played: list[bytes] = []
        self._streamed = False

    def play(self) -> Response:
        self._played.append(body := self._script[min(len(self._played), len(self._script) - 1)])
        return Response(body, media_type="text/event-stream" if self._streamed else "application/json")

    async def run(self, recording: Recording) -> list[Finding]:
        dialect, events = recording.dialect, recording.events
        kind, stall = dialect.kind(events), recording.encoded(dialect.without_output(events))
        call = recording.encoded(dialect.call(recording.streamed))
        if kind == "ordinary" and not any(dialect.shown(events)):  # It is a stall as it is.
            return [Finding("recovered", await self._recovers(recording, recording.body, call))]
        findings = [Finding("unchanged", await self._passes(recording, recording.body))]
        if kind == "server tool":
            findings.append(Finding("not retried", await self._passes(recording, stall)))
        elif kind == "ordinary":
            # The recording answers its own stall. A guard may refuse it, as when the cap cut its call.
            findings.append(Finding("recovered", await self._recovers(recording, stall, recording.body, call)))
        return findings

    async def _passes(self, recording: Recording, body: bytes) -> str | None:
        reply = await self._ask(recording, body)
        return "it was retried" if len(self._played) > 1 else None if reply == body else "its bytes were changed"

    async def _recovers(self, recording: Recording, *script: bytes) -> str | None:
        reply = await self._ask(recording, *script)
        if len(self._played) == 1:
            return "it was not retried"
        got, sent = (recording.dialect.shown(parsed(body, recording.streamed)) for body in (reply, self._played[-1]))
        return None if got == sent else "the client did not get the retry's output"

    async def _ask(self, recording: Recording, *script: bytes) -> bytes:
        self._script, self._played, self._streamed = [*script], [], recording.streamed
        key = {"authorization": f"Bearer {hash(recording.path)}"}  # Each has a retry budget of its own.
        return (await self._client.post(recording.dialect.path, json=recording.request, headers=key)).content


@asynccontextmanager
async def running() -> AsyncIterator[Runner]:
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        runner, upstream = Runner(client), FastAPI(openapi_url=None)
        upstream.post("/{path:path}")(runner.play)
        async with local_upstream(upstream) as url:
            settings = Settings.model_validate({"upstream": url, "port": 0, "log_level": "error"})
            async with ProxyServer(App(settings)).running() as proxy:
                client.base_url = httpx.URL(proxy)
                yield runner
