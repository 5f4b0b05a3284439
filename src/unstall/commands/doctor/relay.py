"""Stands in for the upstream behind one trial's proxy, so that all trials start from the same real stall."""

from collections.abc import Awaitable, Callable

import httpx
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unstall.commands.doctor.trials import Retry, Trial

# These describe one connection or one encoding of a body.
_NOT_PASSED = ("host", "connection", "content-length", "content-encoding", "transfer-encoding")

type Ask = Callable[[str, bytes | None, dict[str, str]], Awaitable[httpx.Response]]


class Relay:
    """Answers attempt 1 with the stall, and sends the retries upstream, up to the trial's limit."""

    def __init__(self, trial: Trial, stall: httpx.Response, ask: Ask) -> None:
        self._trial, self._ask, self._unplayed = trial, ask, [stall]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, trial = Request(scope, receive), self._trial
        body = await request.body()
        path = (scope["raw_path"] + b"?" + scope["query_string"]).decode().removesuffix("?")
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_PASSED}
        if self._unplayed:
            answer = self._unplayed.pop()
        elif request.method == "GET":  # For a stored turn's earlier calls.
            answer = await self._ask(path, None, headers)
        elif not trial.may_send(headers["x-unstall-step"]):
            answer = httpx.Response(429)
        else:
            answer = await self._ask(path, body, headers)
            trial.retries.append(Retry(body, answer))
        response = Response(answer.content, answer.status_code)
        response.raw_headers += [(n.lower(), v) for n, v in answer.headers.raw if n.decode().lower() not in _NOT_PASSED]
        await response(scope, receive, send)
