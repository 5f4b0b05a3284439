"""Stands in for the upstream behind one trial's proxy, so that all trials start from the same real stall."""

from collections.abc import Awaitable, Callable

import httpx
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from unstall.commands.client import Reply
from unstall.commands.doctor.trials import Trial

# These describe one connection or one encoding of a body.
_NOT_PASSED = ("host", "connection", "content-length", "content-encoding", "transfer-encoding")


class Relay:
    """Answers attempt 1 with the stall, and sends the retries upstream, up to the trial's limit."""

    def __init__(self, trial: Trial, stall: Reply, post: Callable[[bytes, dict[str, str]], Awaitable[Reply]]) -> None:
        self._trial, self._post, self._unplayed = trial, post, [stall]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, trial = Request(scope, receive), self._trial
        body = await request.body()
        # After a refusal the proxy would ask in another way, but the question's trials are each about one way.
        refused = trial.task == "question" and any(retry.response.is_error for retry in trial.retries)
        if self._unplayed:
            answer = self._unplayed.pop().response
        elif refused or len(trial.retries) >= trial.limit:
            answer = httpx.Response(429)
        else:
            headers = {name: value for name, value in request.headers.items() if name not in _NOT_PASSED}
            trial.retries.append(await self._post(body, headers))
            answer = trial.retries[-1].response
        response = Response(answer.content, answer.status_code)
        response.raw_headers += [(n.lower(), v) for n, v in answer.headers.raw if n.decode().lower() not in _NOT_PASSED]
        await response(scope, receive, send)
