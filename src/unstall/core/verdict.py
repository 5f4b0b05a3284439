"""What an attempt came to. These functions decide, and `Turn` and `Recovery` act."""

import math
from typing import NamedTuple

from unstall.core import guards, ladder, scrub
from unstall.core.api import Api
from unstall.core.attempt import Attempt
from unstall.core.budget import Budget
from unstall.core.commands import Failure
from unstall.core.headers import Headers, ReplyHead
from unstall.core.outcome import Result
from unstall.core.plan import Plan
from unstall.core.policy import Cause, Policy, matches
from unstall.core.reader import Call, Reader
from unstall.core.request import Request
from unstall.core.watch import FirstAttempt

_BAD_REQUEST = (400, 422)
# No word here may suggest a time-out, an overload or a 5xx: pi and opencode would retry.
EXHAUSTED = "The model thought but gave no answer, and unstall could not get one by asking again."
_RATE_LIMITED = "The model thought but gave no answer, and a rate limit kept unstall from asking again."


class Win(NamedTuple):
    """The client gets this retry."""


class Again(NamedTuple):
    plan: Plan
    reason: str | None = None  # The guard that this retry failed.


class Stop(NamedTuple):
    result: Result
    reason: str | None


def on_first_head(head: ReplyHead) -> Stop | None:
    if head.status != 200:
        return Stop("error" if head.status >= 400 else "left_alone", "status")
    return None if head.readable else Stop("left_alone", "unreadable")


def without_stall(first: Reader) -> Stop:
    if first.output in ("text", "tool_call"):
        return Stop("healthy", first.output)
    if first.problem == "error":
        return Stop("error", "error_event")
    return Stop("left_alone", first.output or first.problem or ("empty" if first.ending else "no_finish"))


def may_have_stalled(first: Attempt) -> bool:
    """What can be told without parsing the request."""
    return first.reader.is_blank or _is_cut(first)


def cause(attempt: Attempt, plan: Plan) -> Cause | None:
    """Why an attempt with nothing visible stalled, or None if it shows no sign of a stall."""
    reader, policy = attempt.reader, plan.policy
    if _is_cut(attempt):
        return "cut" if policy.steps_after_cut != () else None
    return "loop" if policy.steps_after_loop != () and reader.loops() else reader.cause(plan.cap)


def first_cause(first: FirstAttempt, plan: Plan) -> Cause | None:
    if _is_cut(first) and not (first.buffers or plan.request.may_cut_short(first.reader)):
        return None
    if (found := cause(first, plan)) or _is_cut(first):
        return found
    # In plain chat, and with a stop string, an empty reply can be right.
    request, recovers = plan.request, plan.policy.recover_empty
    expects_output = bool(request.tool_names or request.schema is not None) and not request.has_stop_strings
    return "empty" if recovers is True or (recovers == "auto" and expects_output) else None


def _is_cut(attempt: Attempt) -> bool:
    reader = attempt.reader
    unfinished = attempt.streamed and not (reader.ending or reader.problem)
    return reader.thought and not reader.output and (unfinished or reader.broke_off)


def exemption(request: Request, last_round: list[Call] | None, silent: tuple[str, ...]) -> str | None:
    """Why a blank reply to this request is left alone all the same."""
    if request.exemption or not (silent and request.after_tool):
        return request.exemption
    # Calls that we cannot see may be to such a tool.
    return "silent_after_tool" if last_round is None or any(matches(c.name, silent) for c in last_round) else None


def on_retry_head(head: ReplyHead, streamed: bool) -> str | None:
    """Why the headers of a retry end the recovery. `streamed` is the form that the client is getting."""
    if head.status == 200:
        return "unreadable" if not head.readable or (head.streamed and not streamed) else None
    return None if head.status in _BAD_REQUEST else f"status_{head.status}"


def error_for(reason: str | None, api: Api, budget: Budget, now: float) -> tuple[Failure, Headers]:
    """What `on_exhausted = "error"` tells the client. A rate limit is one that it should wait out, not give up on."""
    wait = math.ceil(budget.paused_until - now)
    if reason == "status_429" or (reason == "retry_after" and budget.paused_by == 429):
        headers = [(b"retry-after", b"%d" % wait)] if wait > 0 else []
        return Failure(429, "rate_limit_exceeded", _RATE_LIMITED), headers
    return Failure(api.exhausted_status, "stall_not_recovered", EXHAUSTED), [(b"x-should-retry", b"false")]


def has_side_effects(retry: Reader, policy: Policy) -> bool:
    return bool(guards.side_effects(retry.calls(), policy.repeatable_tools))


def calls_in(stored: Attempt) -> list[Call]:
    """The calls of a stored reply that was fetched; none if it did not come whole."""
    if stored.upstream_done:
        stored.finish()
    return [] if stored.reader.problem == "unreadable" else stored.reader.calls()


def on_retry(attempt: Attempt, plan: Plan, last_round: list[Call] | None, streamed: bool) -> Win | Again | Stop:
    """Judge a retry that was held to its end. It is scrubbed first."""
    if attempt.head.status != 200 and not attempt.reader.ending:
        lower = ladder.after_refusal(plan, attempt.take_all())
        return Again(lower) if lower else Stop("failed", f"status_{attempt.head.status}")
    reader = attempt.reader
    other_form = attempt.streamed != streamed and attempt.head.status == 200
    if reader.problem or other_form or not reader.ending:
        return Stop("failed", reader.problem or ("unreadable" if other_form else "no_finish"))
    if scrub.has_stray_thought(str(reader.text)):
        attempt.rewrite(lambda objects: scrub.rewrite(objects, scrub.after_thought))
    if plan.offered_silence and attempt.head.status == 200:
        if scrub.means_silence(attempt.reader):
            return Stop("left_alone", "meant_silence")
        attempt.rewrite(lambda objects: scrub.rewrite(objects, scrub.without_word))
    reader = attempt.reader
    if not reader.output:
        following = ladder.after_stall(plan, cause(attempt, plan) or plan.cause, reader)
        return Again(following) if following else Stop("exhausted", None)
    failed = guards.failed_guard(plan.request, last_round, reader, plan.policy.repeatable_tools)
    if plan.step == "draft" and (failed or not guards.is_whole_answer(plan.request, reader)):
        failed = "bad_format"
    if failed and reader.output == "other_output":  # A hosted tool has run, and must not run again.
        return Stop("failed", failed)
    if failed and plan.step == "draft":
        return Again(ladder.after_draft(plan, reader), failed)
    if failed:
        return Again(ladder.after_failed_guard(plan, failed, reader), failed)
    return Again(ladder.after_early_end(plan), "early_end") if ladder.may_end_early(plan, reader) else Win()
