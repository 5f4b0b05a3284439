"""The doctor's usual work: finding the model, provoking a stall on each API, and running each trial on it."""

import asyncio

from unstall.commands.client import APIS, MESSAGES, ODD_REPLY, Api, Reply
from unstall.commands.doctor import report, trials
from unstall.commands.doctor.link import ANTHROPIC_VERSION, Link, key_variable
from unstall.commands.doctor.trials import MOST_RETRIES, Task, Trial
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.wire.json import Json, dumps, merge


class Visit:
    def __init__(self, settings: Settings, key: str, cap: int) -> None:
        self._cap, self._is_anthropics = cap, key_variable(settings.upstream) == "ANTHROPIC_API_KEY"
        self._plans = {api: trials.plan(api, settings.fallback_model) for api in APIS}
        self._stalls: dict[tuple[Api, Task], tuple[Json, Reply]] = {}
        self._notes: list[tuple[int, str]] = []  # Why an API gave no stall; the lowest rank says the most.
        most = 1  # The list of models.
        for api, plan in self._plans.items():
            advisable = 1 + sum(trial.step in trials.STEPS_BY_COST for trial in plan)  # One switch, and the steps.
            most += 2 + len(api.quirks(cap)) + sum(t.limit for t in plan) + MOST_RETRIES + 2 * advisable
        self._link = Link(settings, key, most)

    async def run(self, model: str | None) -> None:
        each = f"each of at most {self._cap} output tokens (raise_cap: {2 * self._cap})"
        print(f"At most {self._link.most} requests, {each}.", flush=True)
        async with self._link.opened():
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
        print(f"\n{report.table([trial.row for trial in done + jobs])}\n\nEach row is one try. {report.FOR_A_FILE}\n")
        print(report.advice(model, done + jobs))

    def _headers(self, anthropic: bool) -> dict[str, str]:
        return self._link.key_headers("x-api-key") | ANTHROPIC_VERSION if anthropic else self._link.key_headers()

    async def _only_model(self) -> str:
        response = await self._link.ask("/v1/models", None, self._headers(self._is_anthropics))
        self._link.check_key(response)
        try:
            names = [str(each["id"]) for each in response.json()["data"]]
        except ODD_REPLY:
            raise UsageError(
                f"no list of models ({self._link.said(response)}); check --upstream, or give --model"
            ) from None
        if len(names) != 1:
            raise UsageError(f"give --model; the upstream has {len(names)}: {', '.join(map(ascii, names[:8]))}")
        self._link.progress(f"the only model is {names[0]!a}")
        return names[0]

    async def _provoke(self, api: Api, model: str) -> None:
        """Ask the question and then the job, and keep their stalls."""
        own: Json = {"model": model, "stream": True}
        quirks = api.quirks(self._cap)
        tasks: list[Task] = ["question", "job"]
        while tasks:
            body = merge(trials.request(api, tasks[0], self._cap), own)
            headers = self._headers(api is MESSAGES) | {"cache-control": "no-cache"}
            reply = api.reply(await self._link.ask(api.path, dumps(body), headers))
            if not self._stalls:  # After that the key is known to be good, and a gateway is only closing one API to it.
                self._link.check_key(reply.response)
            if reply.response.is_client_error and (word := next((w for w in quirks if w in reply.response.text), "")):
                own |= quirks.pop(word)
                continue
            task = tasks.pop(0)
            if reply.text or reply.calls or not (reply.finish == "length" or (reply.finish and reply.thought)):
                return self._skip(api, task, model, reply)
            self._stalls[api, task] = body, reply
            self._link.progress(f"{api.name} {task}: stalled")

    def _skip(self, api: Api, task: Task, model: str, reply: Reply) -> None:
        status, said = reply.response.status_code, self._link.said(reply.response, reply.error)
        if status in (400, 404, 422) and "model" in said.lower():
            rank, note = 0, f"the upstream refuses the model {model!a} ({said}); check --model"
        elif reply.text or reply.calls:
            rank, note = 1, f"the model answered within {self._cap} tokens; if it is one that thinks, try a lower --cap"
        elif status >= 500 and reply.error.startswith("unstall: "):
            rank, note = 2, f"{said}; check --upstream"
            if not self._stalls and not self._notes:  # The other APIs would only make the user wait as long again.
                raise UsageError(note)
        elif status in (404, 405) or (status < 400 and not reply.error):
            rank, note = 3, f"no stream of any API ({said}); check --upstream, which usually ends in /v1"
        else:
            rank, note = 2, f"the upstream fails the request ({said})"
        self._notes.append((rank, note))
        self._link.progress(f"{api.name} {task}: skipped, {'no stall' if rank == 1 else said}")

    async def _try(self, trial: Trial) -> None:
        api, (body, stall) = trial.api, self._stalls[trial.api, trial.task]
        # This trial is what a user's client does: a new stall, and its retries at once.
        direct = (trial.task, trial.step) == ("question", "defaults")
        body = body | api.format(trials.FORMAT) if trial.step == "draft" else body
        headers = self._headers(api is MESSAGES)
        response, _ = await self._link.run(trial, api.path, body, headers, None if direct else stall.response)
        reply, retries = api.reply(response), [api.reply(retry.response) for retry in trial.retries]
        trial.count([(retry.thought, retry.tokens) for retry in retries if retry.finish])
        last = retries[-1] if retries and reply.finish else reply
        if last.response.is_error or not last.finish:
            kind = "refused" if last.response.is_client_error else "failed"
            trial.result = f"{kind}: {self._link.said(last.response, last.error)}"
        elif trial.only and not retries and reply.report:
            trial.result = trials.IMPOSSIBLE
        else:
            trial.result = trials.verdict(trial, reply, cut=bool(reply.report.get("cut_short")))
        self._link.progress(f"{api.name} {trial.task} {trial.step} {trial.switch}".rstrip() + f": {trial.result}")
