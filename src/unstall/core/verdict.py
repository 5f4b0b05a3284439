"""What an attempt came to. These functions decide, and `Turn` acts."""

from typing import NamedTuple

from unstall.core import checks, ladder, scrub
from unstall.core.attempt import Attempt
from unstall.core.headers import ReplyHead
from unstall.core.outcome import Result
from unstall.core.plan import Plan
from unstall.core.policy import Policy, matches
from unstall.core.reader import Call, Cause, Reader
from unstall.core.request import Request

_BAD_REQUEST = (400, 422)


class Win(NamedTuple):
    """The client gets this retry."""


class Again(NamedTuple):
    plan: Plan
    reason: str | None = None  # The check that this retry failed.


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


def cause(first: Reader, request: Request, policy: Policy) -> Cause | None:
    """Why a blank attempt 1 stalled, or None if it is no stall."""
    return first.cause(request.cap) or ("stop" if policy.recover_empty else None)


def exemption(request: Request, last_round: list[Call] | None, policy: Policy) -> str | None:
    """Why a blank reply to this request is left alone all the same."""
    silent = policy.silent_after_tools
    if request.exemption or not (silent and request.after_tool):
        return request.exemption
    # Calls that we cannot see may be to such a tool.
    return "silent_after_tool" if last_round is None or any(matches(c.name, silent) for c in last_round) else None


def on_retry_head(head: ReplyHead, streamed: bool) -> str | None:
    """Why the headers of a retry end the recovery. `streamed` is the form that the client is getting."""
    if head.status == 200:
        return "unreadable" if not head.readable or (head.streamed and not streamed) else None
    return None if head.status in _BAD_REQUEST else f"status_{head.status}"


def has_side_effects(retry: Reader, policy: Policy) -> bool:
    return bool(checks.side_effects(retry.calls(), policy.repeatable_tools))


def calls_in(stored: Attempt) -> list[Call]:
    """The calls of a stored reply that was fetched; none if it did not come whole."""
    if stored.ended:
        stored.finish()
    return [] if stored.reader.problem == "unreadable" else stored.reader.calls()


def on_retry(attempt: Attempt, plan: Plan, last_round: list[Call] | None, streamed: bool) -> Win | Again | Stop:
    """Judge a retry that was held to its end. It is scrubbed first."""
    if attempt.head.status != 200:
        lower = ladder.after_refusal(plan, attempt.take_all())
        return Again(lower) if lower else Stop("failed", f"status_{attempt.head.status}")
    reader = attempt.reader
    if reader.problem or attempt.streamed != streamed or not reader.ending:
        return Stop("failed", reader.problem or ("unreadable" if attempt.streamed != streamed else "no_finish"))
    if scrub.has_stray_thought(str(reader.text)):
        attempt.rewrite(lambda objects: scrub.rewrite(objects, scrub.after_thought))
    if plan.offered_silence:
        if scrub.means_silence(attempt.reader):
            return Stop("left_alone", "meant_silence")
        attempt.rewrite(lambda objects: scrub.rewrite(objects, scrub.without_word))
    reader = attempt.reader
    if not reader.output:
        following = ladder.after_stall(plan, reader.cause(plan.cap) or plan.cause, reader)
        return Again(following) if following else Stop("exhausted", None)
    fault = checks.fault(plan.request, last_round, reader, plan.policy.repeatable_tools)
    if plan.step == "draft" and (fault or not checks.is_whole_answer(plan.request, reader)):
        fault = "bad_format"
    if fault and reader.output == "other_output":  # A hosted tool has run, and must not run again.
        return Stop("failed", fault)
    if fault:
        drafted = plan.step == "draft"
        return Again(ladder.after_draft(plan, reader) if drafted else ladder.after_fault(plan, fault, reader), fault)
    return Again(ladder.after_early_end(plan), "early_end") if ladder.may_end_early(plan, reader) else Win()
