"""The doctor's requests: finding the model, provoking the stall, and running the trials."""

import asyncio
import sys

from unstall.commands.doctor import report, trials
from unstall.commands.doctor.trials import Answer, Trial, complaint
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.core.api import APIS, CHAT, Api
from unstall.core.policy import Policy
from unstall.proxy import forwarding
from unstall.proxy.failure import Failure
from unstall.proxy.forwarding import Routes
from unstall.proxy.upstream import Upstream
from unstall.wire.json import MALFORMED, Json, dumps, loads

_AT_ONCE = 4


class Visit:
    def __init__(self, settings: Settings, key: str, cap: int) -> None:
        self._settings, self._key, self._cap = settings, key, cap
        self._routes, self._upstream = Routes(settings.upstream), Upstream(settings)
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._plans = {api: trials.plan(api, bool(settings.fallback_model)) for api in APIS}
        # Beside the trials: the list of models, a stall on each API, and Chat's again under the cap's other name.
        self._most = sum(len(trial.steps) for plan in self._plans.values() for trial in plan) + len(APIS) + 2
        self._sent = 0
        self._notes: list[tuple[int, str]] = []  # Why an API gave no stall; the lowest rank says the most.

    async def run(self, model: str | None) -> None:
        print(f"At most {self._most} requests, each of at most {self._cap} output tokens (raise_cap: {2 * self._cap}).")
        sys.stdout.flush()
        try:
            model = model or await self._only_model()
            stalls = {api: await self._provoke(api, model) for api in APIS}
            if not any(stalls.values()):
                raise UsageError(min(self._notes)[1])
            done = [trial for api, stall in stalls.items() if stall for trial in await self._try_all(api, *stall)]
        except Failure as failure:
            raise UsageError(f"{failure}; check --upstream") from None
        finally:
            await self._upstream.close()
        print(f"\n{report.table(done)}\n\nEach row is one try. For a file given to `unstall serve --config`:\n")
        print(report.advice(model, done))

    async def _send(self, method: str, path: str, body: bytes = b"") -> Answer:
        headers = [(b"content-type", b"application/json"), (b"x-unstall", b"off")]
        headers += [(b"authorization", f"Bearer {self._key}".encode())] if self._key else []
        url = self._routes.url(f"/v1{path}", "")
        response = await self._upstream.send(method, url, forwarding.new_request_headers(headers), body)
        try:
            content = await response.read_all(self._settings.max_held_bytes)
        finally:
            response.close()
        return forwarding.describe(response.status, response.headers), content

    async def _post(self, api: Api, body: bytes) -> Answer:
        async with self._slots, asyncio.timeout(self._settings.upstream_timeout):
            return await self._send("POST", api.path, body)

    def _progress(self, line: str, requests: int = 1) -> None:
        self._sent += requests
        print(f"[{self._sent}/{self._most}] {line}", file=sys.stderr, flush=True)

    def _check_key(self, answer: Answer) -> None:
        if answer[0].status in (401, 403):
            fix = "the upstream refuses the key" if self._key else "the upstream wants a key"
            said = complaint(answer[0].status, answer[1].replace(self._key.encode() or b"\0", b"..."))
            raise UsageError(f"{fix} ({said}); set OPENAI_API_KEY or give --api-key")

    async def _only_model(self) -> str:
        answer = await self._send("GET", "/models")
        self._check_key(answer)
        try:
            names: list[str] = [str(each["id"]) for each in loads(answer[1])["data"]]
        except MALFORMED:
            raise UsageError(
                f"no list of models (HTTP {answer[0].status}); check --upstream, or give --model"
            ) from None
        if len(names) != 1:
            raise UsageError(f"give --model; the upstream has {len(names)}: {', '.join(map(ascii, names[:8]))}")
        self._progress(f"the only model is {names[0]!a}")
        return names[0]

    async def _provoke(self, api: Api, model: str) -> tuple[Json, Answer] | None:
        """A request and its stalled reply; None when this API gives none, with the reason in `_notes`."""
        body = trials.request(api, model, self._cap, "max_tokens")
        answer = await self._post(api, dumps(body))
        if api is CHAT and answer[0].status == 400 and b"max_completion_tokens" in answer[1]:
            self._progress("chat: the cap is called max_completion_tokens here")
            body = trials.request(api, model, self._cap, "max_completion_tokens")
            answer = await self._post(api, dumps(body))
        self._check_key(answer)
        status, said = answer[0].status, complaint(answer[0].status, answer[1])
        outcome = trials.first_attempt(api, body, answer, Policy(max_retries=0)).turn.outcome
        if outcome.cause:
            self._progress(f"{api.name}: stalled, cause {outcome.cause}")
            return body, answer
        if status in (400, 404, 422) and "model" in said.lower():
            rank, note = 0, f"the upstream refuses the model {model!a} ({said}); check --model"
        elif outcome.result == "healthy":
            rank, note = 1, f"the model answered within {self._cap} tokens; if it is one that thinks, try a lower --cap"
        elif status in (404, 405) or status < 400:
            rank, note = 3, f"no OpenAI-style reply ({said}); check --upstream, which usually ends in /v1"
        else:
            rank, note = 2, f"the upstream fails the request ({said})"
        self._notes.append((rank, note))
        self._progress(f"{api.name}: skipped, {'no stall' if rank == 1 else said}")
        return None

    async def _try_all(self, api: Api, body: Json, stall: Answer) -> list[Trial]:
        async def one(trial: Trial) -> None:
            try:
                await trials.run(trial, body, stall, self._settings.fallback_model, self._post)
            except (Failure, TimeoutError) as failure:
                trial.result = f"failed: {str(failure) or 'no reply in time'}"
            self._progress(f"{api.name} {trial.step} {trial.switch}".rstrip() + f": {trial.result}", trial.requests)

        await asyncio.gather(*map(one, self._plans[api]))
        return self._plans[api]
