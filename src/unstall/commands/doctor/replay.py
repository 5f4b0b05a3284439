"""`unstall doctor --replay`: tries each step on a captured stall. It cannot judge a reply, so it shows each."""

import asyncio
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from unstall import apis
from unstall.commands import client
from unstall.commands.doctor import report, trials
from unstall.commands.doctor.hosted import without_hosted_tools
from unstall.commands.doctor.link import Link, one_line
from unstall.commands.doctor.trials import Trial
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.urls import shown
from unstall.core.attempt import Attempt
from unstall.core.headers import ReplyHead
from unstall.core.ladder import MAX_STEP_DOWNS
from unstall.core.outcome import Outcome
from unstall.core.pacing import MAX_WAITS
from unstall.core.policy import Policy
from unstall.core.reader import Reader
from unstall.proxy.forwarding import KEY_HEADERS
from unstall.telemetry import har
from unstall.telemetry.redaction import REDACTED
from unstall.telemetry.status import words
from unstall.wire.json import UNREADABLE, dumps

_AS_SET = "as set"
_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")  # They change what a request means.
_KEY_HEADERS = [name.decode() for name in KEY_HEADERS if name != b"authorization"]
_REQUESTS_A_STEP = 3  # An upstream may refuse two additions of ours before it takes the step itself.
_SHOWN_CHARS = 200


def read_capture(name: str) -> har.Stall:
    try:
        return har.read(Path(os.path.expanduser(name)).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except har.NoCapture as error:
        raise UsageError(f"{name} {error}") from None


class Replay:
    def __init__(self, settings: Settings, key: str, stall: har.Stall) -> None:
        self._stall, self._origin = stall, shown(settings.upstream)
        try:
            self._api = next(api for api in apis.APIS if api.name == stall.api)
            asking = next(api for api in client.APIS if api.name == stall.api)
            self._cause = words.CAUSES[stall.cause][0]  # type: ignore[index]
            body, self._removed = without_hosted_tools(stall.body)
            self._body = {name: value for name, value in body.items() if value != REDACTED}
            self._request = self._api.request(dumps(self._body))
            self._path = self._own_path(settings.upstream) or asking.path
        except StopIteration, KeyError, ValueError, RecursionError:
            raise UsageError("the capture's request is not one that unstall can retry") from None
        self._model = str(self._body.get("model") or "")
        self._trials = self._plan(asking, settings.policy(self._model))
        fetches = len(self._trials) if self._request.previous_id else 0
        self._link = Link(settings, key, sum(trial.limit for trial in self._trials) + fetches)
        self._headers = dict(_kept([(name, stall.headers[name]) for name in _HEADERS if name in stall.headers]))
        self._headers |= self._link.key_headers(*(name for name in _KEY_HEADERS if name in stall.headers))
        self._first = httpx.Response(stall.status, headers=_kept(stall.reply_headers), content=stall.reply)
        self._called: list[Trial] = []  # Those that recovered the turn with a tool call.
        self._whole: list[Trial] = []  # Those that recovered the turn, with a reply that no cap cut.

    async def run(self) -> None:
        cap = self._request.cap
        each = f"a cap of {cap} tokens (raise_cap: {2 * cap})" if cap else "no cap"
        print(f"The stall: {self._cause}, by {self._model!a} on {self._api.name}.")
        print(f"At most {self._link.most} requests to {self._origin}, each with the captured prompt and {each}.")
        if self._removed:
            print(f"Left out, since the upstream would run them: {one_line(', '.join(self._removed), _SHOWN_CHARS)}.")
        print(flush=True)
        async with self._link.opened():
            await self._try(first := self._trials[0])
            for retry in first.retries[:1]:  # With a wrong key or address, the rest would fail in the same way.
                self._link.check_key(retry.response)
                if retry.response.status_code == 404 or "cannot reach" in self._link.said(retry.response):
                    raise UsageError(f"{self._link.said(retry.response)}; check --upstream")
            await asyncio.gather(*map(self._try, self._trials[1:]))
        print(report.table([trial.row[2:] for trial in self._trials], report.HEADS[2:]))
        print(f"\nEach row is one try, and no call was run. {report.FOR_A_FILE}\n")
        print("\n".join([report.table_name(self._model), *self._advice()]))

    def _plan(self, api: client.Api, policy: Policy) -> list[Trial]:
        """The user's own settings as they are, and then each step under them."""
        own = {name: getattr(policy, name) for name in Policy.model_fields}
        own |= {"mode": "recover", "on_exhausted": "pass", "retry_budget": 0}
        steps = trials.each_step(api, policy.fallback_model, has_format=self._request.schema is not None)
        for trial in steps:
            trial.settings = own | {"recover_empty": True} | trial.settings
            trial.limit = max(trial.limit, _REQUESTS_A_STEP * len(trial.only))
        most = policy.max_retries + MAX_STEP_DOWNS + MAX_WAITS
        return [Trial(api, "replay", _AS_SET, settings=own, limit=most), *steps]

    def _own_path(self, upstream: str) -> str | None:
        """The captured path below this upstream's, which matters where it names a deployment, as on Azure."""
        captured, base = urlsplit(self._stall.url), urlsplit(upstream).path
        path = captured.path.removeprefix(base) + (f"?{captured.query}" if captured.query else "")
        fits = captured.path.startswith(f"{base}/") and self._api.watches(captured.path.rstrip("/"))
        return path if fits and path.isascii() and path.isprintable() else None

    async def _try(self, trial: Trial) -> None:
        response, outcome = await self._link.run(trial, self._path, self._body, self._headers, self._first)
        readers = [self._read(retry.response) for retry in trial.retries]
        trial.count([(each.thought, each.tokens()[1]) for each in readers if each.ending])
        trial.result = self._result(trial, outcome, self._read(response))
        self._link.progress(f"{trial.step} {trial.switch}".rstrip() + f": {trial.result}")

    def _result(self, trial: Trial, outcome: Outcome | None, reply: Reader) -> str:
        if not (outcome and outcome.cause):
            return "not taken for a stall"
        if outcome.result == "recovered":
            if reply.calls():
                self._called.append(trial)
            if not outcome.cut_short:
                self._whole.append(trial)
            calls = ", ".join(f"{call.name}({call.arguments})" for call in reply.calls())
            said = f"calls {calls}" if calls else f"{'cut by the cap' if outcome.cut_short else 'says'}: {reply.text}"
            return one_line(said, _SHOWN_CHARS)
        if not trial.retries and trial.only:
            return trials.IMPOSSIBLE
        if trial.retries and (last := trial.retries[-1].response).is_error:
            return f"{'refused' if last.is_client_error else 'failed'}: {self._link.said(last)}"
        return "stalled again" if outcome.result == "exhausted" and not outcome.reason else _in_words(outcome)

    def _read(self, response: httpx.Response) -> Reader:
        attempt = Attempt(self._api.reader())
        attempt.open(ReplyHead(response.status_code, [(name.lower(), value) for name, value in response.headers.raw]))
        attempt.feed(response.content)
        while attempt.unread:
            attempt.read_next()
        try:
            attempt.finish()
        except UNREADABLE:
            attempt.reader.problem = "unreadable"
        return attempt.reader

    def _advice(self) -> list[str]:
        # Where a try went on with the job, one that only spoke has ended it too soon.
        good = [trial for trial in self._trials if trial in (self._called or self._whole)]
        lines = ["# Your settings recovered it this time."] if self._trials[0] in good else []
        # A switch that left the model thinking did nothing that the default one would not.
        others = [
            trial for trial in good if trial.only and not (trial.switch in trials.switches(trial.api) and trial.thought)
        ]
        if not others:
            cut = ["# Only replies that the cap cut short came back. Raise the client's cap."]
            nothing = ["# No step recovered it. Raise the client's cap, or name another model with --fallback-model."]
            return lines or (cut if any(trial.result.startswith("cut by") for trial in self._trials) else nothing)
        best = others[0]
        settings = [f"steps_after_{self._stall.cause} = {json.dumps(best.only)}"]
        if best.switch in trials.switches(best.api):
            settings.append(f"thinking_off = '{json.dumps(best.settings['thinking_off'])}'")
        if best.step == "fallback":
            settings.append(f"fallback_model = {report.quoted(best.settings['fallback_model'])}")
        if self._request.tool_names and not self._called:
            condition = "No try called a tool. If the reply above rightly ends the job, and only then, use:"
        elif lines:
            condition = "If they often fail, and its reply above is right, try:"
        else:
            return ["# This recovered it; check its reply above.", *settings]
        return [*lines, *(f"# {line}" for line in (condition, *settings))]


def _in_words(outcome: Outcome) -> str:
    said = words.of_unrecovered(outcome).what
    return said[0].lower() + said[1:].removesuffix(".")


def _kept(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those whose value the capture has, and which HTTP can carry."""
    return [
        pair for pair in headers if pair[1] != REDACTED and (both := "".join(pair)).isascii() and both.isprintable()
    ]
