"""A watched request, with all that is known of it before any reply."""

from contextlib import suppress
from typing import Literal

from msgspec import Struct

from unstall.core.api import Api
from unstall.core.glance import Output
from unstall.core.outcome import Outcome, Result
from unstall.core.policy import Mode, Policy
from unstall.core.request import Summary

_STATED_TIMEOUTS = (b"x-stainless-read-timeout", b"x-stainless-timeout")  # Sent by OpenAI's and Anthropic's SDKs.
_USUAL_PATIENCE = 300.0  # Of Node's fetch and of Claude Code, whatever time-out they state.
_MARGIN_SECONDS = 10  # For the request's way to us and the reply's way back.


class ClientRequest(Struct, frozen=True):
    api: Api
    body: bytes
    summary: Summary
    policy: Policy
    mode: Mode
    began: float = 0
    patience: float = _USUAL_PATIENCE  # Seconds without headers or bytes after which the client sends it again.
    id: str = ""  # The turn's.

    def outcome(self, status: int = 0, output: Output | None = None) -> Outcome:
        """That of a turn with no stall so far."""
        result: Result | Literal["undecided"] = "healthy" if output else "undecided"
        return Outcome(
            self.api.name, self.summary.model_name, self.mode, self.id, status=status, result=result, reason=output
        )

    def deadline(self, streamed: bool) -> float:
        """When the reply must leave at the latest. A stream holds its client with keep-alives."""
        return float("inf") if streamed else self.began + self.patience - min(self.patience / 5, _MARGIN_SECONDS)


def stated_patience(headers: dict[bytes, bytes]) -> float:
    seconds = _USUAL_PATIENCE
    for name in _STATED_TIMEOUTS:
        if name in headers:
            with suppress(ValueError):  # An SDK without a time-out says `NOT_GIVEN` or `None`.
                if 0 < (stated := float(headers[name])) < seconds:
                    seconds = stated
    return seconds
