"""The doctor's requests: finding the model, provoking the stalls, and running each trial on a real proxy."""

import asyncio
import contextlib
import logging
import os
import sys
from contextlib import AbstractAsyncContextManager

import httpx

from unstall.commands.client import APIS, ODD_REPLY, Api, Reply, error_in
from unstall.commands.doctor import report, trials
from unstall.commands.doctor.relay import Relay
from unstall.commands.doctor.trials import MOST_RETRIES, Task, Trial
from unstall.commands.loopback import local_upstream
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.sources import load_one
from unstall.core.policy import Policy
from unstall.core.values import bare
from unstall.proxy.app import App
from unstall.proxy.server import ProxyServer
from unstall.wire.json import Json, dumps, merge

_LEAST_CAP = 65  # The proxy takes a smaller cap for a probe, and leaves the turn alone.
_AT_ONCE = 4
_SILENCE_SECONDS = 180  # Unless `upstream_timeout` is set: its default is too long for someone at a terminal.
_PRIVATE = {
    "host": "127.0.0.1",
    "port": 0,
    "admin_host": None,
    "admin_port": None,
    "log_level": "error",
    "capture": None,
    "models": {},
}


def doctor(model: str | None, api_key: str | None, cap: int, **flags: str | None) -> None:
    if cap < _LEAST_CAP:
        raise UsageError(f"--cap: should be at least {_LEAST_CAP}; unstall takes a smaller cap for a probe")
    key = bare(api_key or os.environ.get("OPENAI_API_KEY", "")).removeprefix("Bearer ")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the key has a character that no key has; copy it again")
    logging.getLogger().addHandler(logging.NullHandler())  # uvicorn would log each stream that the upstream cuts.
    asyncio.run(Visit(load_one({**flags, "port": 0}), key, cap).run(bare(model)))


class Visit:
    def __init__(self, settings: Settings, key: str, cap: int) -> None:
        self._settings, self._key, self._cap = settings, key, cap
        self._silence = (
            settings.upstream_timeout if "upstream_timeout" in settings.model_fields_set else _SILENCE_SECONDS
        )
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._http = httpx.AsyncClient(headers=headers, timeout=None, trust_env=False)
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._plans = {api: trials.plan(api, settings.fallback_model) for api in APIS}
        self._stalls: dict[tuple[Api, Task], tuple[Json, Reply]] = {}
        self._notes: list[tuple[int, str]] = []  # Why an API gave no stall; the lowest rank says the most.
        self._sent, self._most = 0, 1  # The list of models.
        for api, plan in self._plans.items():
            advisable = 1 + sum(trial.step in trials.STEPS_BY_COST for trial in plan)  # One switch, and the steps.
            self._most += 2 + len(api.quirks(cap)) + sum(t.limit for t in plan) + MOST_RETRIES + 2 * advisable

    async def run(self, model: str | None) -> None:
        each = f"each of at most {self._cap} output tokens (raise_cap: {2 * self._cap})"
        print(f"At most {self._most} requests, {each}.", flush=True)
        # This proxy only relays. It gives the doctor the paths, the certificates and the pool that `serve` would use.
        async with self._proxy(mode="off") as self._upstream, self._http:
            model = model or await self._only_model()
            for api in APIS:
                await self._provoke(api, model)
            if not self._stalls:
                raise UsageError(min(self._notes)[1])
            done = [trial for api, task in self._stalls if task == "question" for trial in self._plans[api]]
            await asyncio.gather(*map(self._try, done))
            jobs = [Trial(api, "job", "defaults", limit=MOST_RETRIES) for api in APIS]
            jobs += [trial.in_job() for trial in report.candidates(done)]
            jobs = [trial for trial in jobs if (trial.api, "job") in self._stalls]
            await asyncio.gather(*map(self._try, jobs))
        print(f"\n{report.table(done + jobs)}\n\nEach row is one try. For a file given to `unstall serve --config`:\n")
        print(report.advice(model, done + jobs))

    def _proxy(self, **values: object) -> AbstractAsyncContextManager[str]:
        """A proxy with the user's settings for connections, and the default ones for recovery except for `values`."""
        limits = {"upstream_timeout": self._silence, "shutdown_grace": 1}
        values = self._settings.model_dump() | Policy().model_dump() | _PRIVATE | limits | values
        return ProxyServer(App(Settings.model_validate(values))).running()

    async def _send(self, url: str, body: bytes | None, headers: dict[str, str]) -> httpx.Response:
        """The whole response. When it breaks off or never ends, a 502 that says so, as the proxy's own errors do."""
        content, seconds = bytearray(), 10 * self._silence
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

    async def _post(self, api: Api, body: bytes, headers: dict[str, str]) -> Reply:
        self._sent += 1
        # The header keeps another unstall further up from recovering the stall.
        return api.reply(await self._send(self._upstream + api.path, body, headers | {"x-unstall": "off"}))

    async def _only_model(self) -> str:
        self._sent += 1
        response = await self._send(f"{self._upstream}/v1/models", None, {})
        self._check_key(response)
        try:
            names = [str(each["id"]) for each in response.json()["data"]]
        except ODD_REPLY:
            raise UsageError(f"no list of models ({self._said(response)}); check --upstream, or give --model") from None
        if len(names) != 1:
            raise UsageError(f"give --model; the upstream has {len(names)}: {', '.join(map(ascii, names[:8]))}")
        self._progress(f"the only model is {names[0]!a}")
        return names[0]

    async def _provoke(self, api: Api, model: str) -> None:
        """Ask the question and then the job, and keep their stalls."""
        own: Json = {"model": model, "stream": True}
        quirks = api.quirks(self._cap)
        tasks: list[Task] = ["question", "job"]
        while tasks:
            body = merge(trials.request(api, tasks[0], self._cap), own)
            reply = await self._post(api, dumps(body), {"cache-control": "no-cache"})
            self._check_key(reply.response)
            if reply.response.is_client_error and (word := next((w for w in quirks if w in reply.response.text), "")):
                own |= quirks.pop(word)
                continue
            task = tasks.pop(0)
            if reply.text or reply.calls or not (reply.finish == "length" or (reply.finish and reply.thought)):
                return self._skip(api, task, model, reply)
            self._stalls[api, task] = body, reply
            self._progress(f"{api.name} {task}: stalled")

    def _skip(self, api: Api, task: Task, model: str, reply: Reply) -> None:
        status, said = reply.response.status_code, self._said(reply.response, reply.error)
        if status in (400, 404, 422) and "model" in said.lower():
            rank, note = 0, f"the upstream refuses the model {model!a} ({said}); check --model"
        elif reply.text or reply.calls:
            rank, note = 1, f"the model answered within {self._cap} tokens; if it is one that thinks, try a lower --cap"
        elif status >= 500 and reply.error.startswith("unstall: "):
            rank, note = 2, f"{said}; check --upstream"
            if not self._stalls and not self._notes:  # The other APIs would only make the user wait as long again.
                raise UsageError(note)
        elif status in (404, 405) or (status < 400 and not reply.error):
            rank, note = 3, f"no OpenAI-style stream ({said}); check --upstream, which usually ends in /v1"
        else:
            rank, note = 2, f"the upstream fails the request ({said})"
        self._notes.append((rank, note))
        self._progress(f"{api.name} {task}: skipped, {'no stall' if rank == 1 else said}")

    async def _try(self, trial: Trial) -> None:
        api, (body, stall) = trial.api, self._stalls[trial.api, trial.task]
        # With no relay in between, this trial is what a user's client does: a new stall, and its retries at once.
        direct = (trial.task, trial.step) == ("question", "defaults")
        async with contextlib.AsyncExitStack() as stack:
            upstream = self._settings.upstream
            if not direct:
                relay = Relay(trial, stall, lambda body, headers: self._post(api, body, headers))
                upstream = await stack.enter_async_context(local_upstream(relay))
            # The relay is silent until it has a retry's whole reply, so behind it only `_send` keeps the time.
            patience = {} if direct else dict.fromkeys(("upstream_timeout", "recovery_timeout"), 10**6)
            proxy = await stack.enter_async_context(self._proxy(upstream=upstream, **patience, **trial.settings))
            body = body | api.format(trials.FORMAT) if trial.step == "draft" else body
            async with self._slots:
                reply = api.reply(await self._send(proxy + api.path, dumps(body), {}))
        self._sent += reply.report.get("attempts", 1) if direct else 0
        last = trial.retries[-1] if trial.retries and reply.finish else reply
        if last.response.is_error or not last.finish:
            kind = "refused" if last.response.is_client_error else "failed"
            trial.result = f"{kind}: {self._said(last.response, last.error)}"
        else:
            # llama.cpp's Responses end cleanly at the cap. The usage that a client sees includes the stall's tokens.
            spent = reply.tokens - stall.tokens >= self._cap * (2 if trial.step == "raise_cap" else 1)
            trial.result = trials.verdict(trial, reply, cut=spent or reply.finish == "length")
        self._progress(f"{api.name} {trial.task} {trial.step} {trial.switch}".rstrip() + f": {trial.result}")

    def _progress(self, line: str) -> None:
        print(f"[{self._sent}/{self._most}] {line}", file=sys.stderr, flush=True)

    def _check_key(self, response: httpx.Response) -> None:
        if response.status_code in (401, 403):
            fix = "the upstream refuses the key" if self._key else "the upstream wants a key"
            raise UsageError(f"{fix} ({self._said(response)}); set OPENAI_API_KEY or give --api-key")

    def _said(self, response: httpx.Response, error: str = "") -> str:
        """A response's status and error on one short line, without the key."""
        with contextlib.suppress(*ODD_REPLY):
            error = error_in(response.json())
        words = "".join(filter(str.isprintable, " ".join(error.replace(self._key or "\0", "...").split())))[:140]
        if words.startswith("unstall: "):
            return words.removeprefix("unstall: ")
        return f"HTTP {response.status_code}" + (f", {words}" if words else "")
