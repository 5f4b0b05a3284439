"""The fields of a turn's log line. None holds a prompt or a reply."""

import re

from unstall.core.outcome import Outcome
from unstall.core.sent import Sent
from unstall.wire.json import Json

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")
_SESSION_HEADERS = (
    b"x-claude-code-session-id",
    b"session-id",  # Codex, pi
    b"session_id",
    b"x-session-id",  # opencode
    b"x-litellm-session-id",
)
_ID_BYTES = 128


def fields(outcome: Outcome, headers: dict[bytes, bytes]) -> Json:
    """`headers` are the client's."""
    line: Json = {
        "turn": outcome.id,
        "outcome": outcome.result,
        "upstream": outcome.upstream,
        "api": outcome.api,
        "model": outcome.model,
        "mode": outcome.mode,
        "streamed": outcome.streamed,
        "status": outcome.status,
        "attempts": outcome.attempts,
        "seconds": round(outcome.seconds, 3),
    }
    if outcome.reason:
        line["reason"] = outcome.reason
    if outcome.message:
        line["error"] = outcome.message.removeprefix("unstall: ")
    if outcome.repaired:
        line["repaired"] = True
    if request_id := headers.get(b"x-request-id"):
        line["request_id"] = _id(request_id)
    if (parent := headers.get(b"traceparent")) and (trace := _TRACEPARENT.match(parent)):
        line["trace_id"] = trace[1].decode()
    return line | _of_stall(outcome, headers) if outcome.cause else line


def _of_stall(outcome: Outcome, headers: dict[bytes, bytes]) -> Json:
    billed = outcome.billed
    return _given(
        cause=outcome.cause,
        cut_short=outcome.cut_short or None,
        session=next((_id(headers[name]) for name in _SESSION_HEADERS if name in headers), None),
        after_tools=list(outcome.after_tools) or None,
        steps=outcome.steps,
        step_downs=outcome.step_downs,
        billed_input_tokens=billed.input,
        billed_output_tokens=billed.output,
        billed_cost=round(billed.header_cost or billed.cost, 12) or None,
        unmetered=billed.unmetered,
        recovery_seconds=round(outcome.recovery_seconds or 0, 3),
        requests=[_of_request(sent) for sent in outcome.sent],
    )


def _of_request(sent: Sent) -> Json:
    request = _given(
        step=sent.step or "first",
        model=sent.model,
        status=sent.status or None,
        ending=sent.ending,
        reason=sent.reason,
        upstream_request_id=sent.request_id,
        error_code=sent.error_code,
    )
    if (bill := sent.bill) and (bill.input or bill.output):
        request |= {"input_tokens": bill.input, "cached_tokens": bill.cached, "output_tokens": bill.output}
    return request


def _given(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _id(value: bytes) -> str:
    return value[:_ID_BYTES].decode("latin-1")
