"""The request that carries out a plan."""

from unstall.core import nudge
from unstall.core.headers import RETRY_HEADER, STEP_HEADER, TURN_HEADER
from unstall.core.outcome import Outcome
from unstall.core.plan import Plan
from unstall.wire.json import Json, merge


def render(plan: Plan) -> Json:
    request, step = plan.request, plan.step
    exchanges = [] if step in ("resend", "prefill", "resume") else [_nudge(plan)]
    if plan.correction:
        exchanges.append(plan.correction)
    if plan.nudge_refused:
        body = request.continued([])
    elif plan.continues_thought and plan.server:
        body = request.thinking(exchanges, plan.carry.text)
    elif plan.continues_thought:
        body = request.prefilled(exchanges, plan.carry.text, plain=plan.patch is None)
    elif plan.as_instruction and exchanges:
        body = request.instructed([ours for _, ours in exchanges])
    else:
        body = request.continued(exchanges)
    if step == "draft":
        body = request.patched(body, request.NO_FORMAT)
    if plan.asks_usage:
        body = merge(body, request.usage_patch)
    if plan.behind_litellm:  # Its cache takes no notice of headers, and other upstreams refuse this field.
        body = merge(body, {"cache": {"no-cache": True}})
    return request.patched(merge(body, dict.fromkeys(plan.dropped)), plan.patch or {})


def headers(plan: Plan, so_far: Outcome) -> dict[bytes, bytes]:
    """What lets the upstream's own log tell a retry from the client's request."""
    return {TURN_HEADER: so_far.id.encode(), RETRY_HEADER: b"%d" % so_far.attempts, STEP_HEADER: plan.step.encode()}


def _nudge(plan: Plan) -> tuple[str, str]:
    """What the assistant is to have said, and what the user answers."""
    text, carried = _wording(plan) if plan.policy.nudge is None else plan.policy.nudge, plan.carry.text
    if carried and plan.policy.carry_in == "user":
        return nudge.PLACEHOLDER, text + nudge.CARRIED_IN_USER + carried
    return carried or nudge.PLACEHOLDER, text


def _wording(plan: Plan) -> str:
    request = plan.request
    if plan.step == "draft":
        return nudge.DRAFT
    if request.tool_names:
        before = nudge.AFTER_TOOL if request.after_tool else ""
        after = nudge.MAY_BE_SILENT if plan.offers_silence else ""
        return before + nudge.NEXT_STEP + nudge.WITH_TOOLS + after
    if plan.as_instruction:
        return nudge.NUDGE_AS_INSTRUCTION
    return nudge.NUDGE if plan.carry.text or request.schema is not None else nudge.FROM_SCRATCH
