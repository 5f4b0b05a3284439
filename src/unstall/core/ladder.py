"""Which retry comes next. Each function takes the plan of the attempt that has just ended, and returns the next."""
# ruff: noqa: E501

from collections import Counter
from copy import replace
from typing import Any

from unstall.core import nudge, refusals
from unstall.core.carry import Carry, breaks_off, defused, trimmed, without_last_fragment
from unstall.core.markup import without_made_up_reply
from unstall.core.plan import Plan
from unstall.core.policy import Cause, Step
from unstall.core.reader import Reader

MAX_STEP_DOWNS = 4
_SHOWN_CHARS = 4000  # Of a rejected retry's output.

# The default ladders, by the situation and by what ended the last attempt. `_situation` takes the first row that fits.
#   nothing to carry: after a cap or a loop, `think_less` first asks for effort `low`: with no thinking, a model guesses.
#   tools, can resume: the request offers tools, and the server is one of `servers.SERVERS`, which go on with a thought.
#   structured output: the format leaves the model no room to finish its work in the reply.
# fmt: off
_CAUSES =                ("stop",               "cap",               "loop",             "cut",              "empty")
_TABLE = {
    "nothing to carry":  ("nudge think_less",   "think_less",        "think_less",       "resend nudge",     "resend nudge"),
    "tools, can resume": ("prefill think_less", "resume think_less", "think_less nudge", "resume nudge",     "nudge"),
    "structured output": ("nudge think_less",   "draft think_less",  "draft think_less", "nudge nudge",      "nudge"),
    "otherwise":         ("nudge think_less",   "think_less nudge",  "think_less nudge", "nudge think_less", "nudge"),
}
# fmt: on
DEFAULTS: dict[tuple[str, str], Any] = {
    (situation, cause): tuple(steps.split())
    for situation, row in _TABLE.items()
    for cause, steps in zip(_CAUSES, row, strict=True)
}


def after_stall(plan: Plan, cause: Cause, reader: Reader) -> Plan | None:
    """None when this cause has no ladder."""
    policy, request, custom = plan.policy, plan.request, plan.policy.custom_ladder(cause)
    treated_as = cause
    if cause == "empty" and custom is None and policy.recover_empty is True:  # Then it counts as any clean stop.
        treated_as, custom = "stop", policy.steps_after_stop
    if treated_as == "stop" and policy.steps_after_cap is None and _has_hidden_cap(reader):
        treated_as = "cap"
    interrupted = treated_as in ("cap", "loop", "cut")  # The thought did not come to its own end.
    can_be_silent = bool(request.tool_names) and request.schema is None and request.forced_tool is None
    plan = _following(
        plan,
        reader,
        cause=cause,
        custom_ladder=custom is not None,
        unfinished=interrupted or (plan.unfinished and not reader.thought),
        may_be_silent=plan.may_be_silent if plan.ladder else can_be_silent and not interrupted and policy.nudge is None,
    )
    situation = "otherwise" if treated_as == "empty" and not request.RESENDS_EMPTY else _situation(plan)
    plan = replace(plan, ladder=DEFAULTS[situation, treated_as] if custom is None else custom)
    if not plan.ladder:
        return None
    would_guess = treated_as in ("cap", "loop") and not plan.carry.text  # If thinking were turned off now.
    if would_guess and custom is None and not (plan.tried_low_effort or _falls_back(plan)) and request.thinking_low():
        return replace(plan, wanted="think_less", low_effort=True, tried_low_effort=True, correction=None)
    # A draft is only ever carried, so it must not be able to run a tool, and a retry must follow it.
    has_format = request.schema is not None and not request.has_tools
    return _next_step(plan, can_draft=has_format and bool(plan.carry.text) and plan.retries_left > 0)


def after_draft(plan: Plan, reader: Reader) -> Plan:
    """Carry what the draft worked out into the next step of the same ladder."""
    cut, text = reader.cut_short(plan.cap), str(reader.text)
    plan = _following(plan, reader, unfinished=cut)
    plan = replace(plan, carry=plan.carry.adding(without_last_fragment(text) if cut else text, always=True))
    if not cut:
        return _next_step(plan)
    # With thinking off, the format would be filled with guesses.
    return plan if plan.retries_left > 0 else replace(plan, wanted="nudge")


def after_failed_guard(plan: Plan, guard: str, reader: Reader) -> Plan:
    """Repeat the step, and show the model what it wrote."""
    if plan.continues_thought and not plan.custom_ladder and guard in ("repeated_call", "repeat_as_text", "other_role"):
        # The model has lost its place in the job, which only a nudge can tell it.
        return _next_step(_following(plan, None))
    text = str(reader.text)
    if guard != "other_role":  # Only that correction tells the model not to believe it.
        text = without_made_up_reply(text)
    wrote = [text, *(f"I called {call.name} with {call.arguments}" for call in reader.calls())]
    shown = defused(trimmed("\n".join(wrote), _SHOWN_CHARS)).strip()
    return _following(
        plan,
        reader,
        unfinished=plan.unfinished and _skips_thinking(plan),
        wants_call=plan.wants_call or guard in ("call_as_text", "bad_arguments"),
        wanted="prefill" if plan.wanted == "resume" else plan.wanted,  # The thought is whole now.
        correction=(shown or nudge.PLACEHOLDER, nudge.CORRECTIONS[guard]),
    )


def may_end_early(plan: Plan, reader: Reader) -> bool:
    """Whether a retry that passed the guards is still withheld: with no call it ends the job, perhaps too soon."""
    request = plan.request
    if plan.custom_ladder or not request.tool_names or reader.output != "text" or reader.calls():
        return False
    if plan.wants_call:
        return True
    if plan.unfinished and _skips_thinking(plan):
        return bool(plan.retries_left or set(request.tool_names) - {call.name for call in request.job_calls})
    # Silence may be right, but only a nudge offers it, and a prefill makes the model speak. A resend forces nothing.
    return plan.nudged and plan.may_be_silent and not plan.offered_silence and plan.retries_left > 0


def after_early_end(plan: Plan) -> Plan:
    """Ask in another way. The model is not shown what it wrote, or it would stand by it."""
    return _next_step(_following(plan, None))


def after_refusal(plan: Plan, error: bytes) -> Plan | None:
    """The upstream refused the retry as a bad request: ask for less. None when that is pointless."""
    if plan.step_downs >= MAX_STEP_DOWNS:
        return None
    if plan.asks_usage and _may_refuse_usage(plan, error):
        return replace(plan, asks_usage=False, step_downs=plan.step_downs + 1)
    if not plan.nudged:
        return None
    request, patch, on_known_server = plan.request, plan.patch, plan.continues_thought and plan.server
    about = refusals.subjects(error, patch or {}, str(request.body.get("model") or ""))
    plan = replace(plan, step_downs=plan.step_downs + 1)
    if not on_known_server and (adapted := request.adapted(about)):
        return replace(plan, request=adapted)
    if "temperature" in about and "temperature" in request.body and not plan.dropped:
        return replace(plan, dropped=("temperature",))
    if "instructions" in about and plan.as_instruction and not plan.nudge_refused:
        return replace(plan, nudge_refused=True)
    if "context" in about and plan.carry.text and not (plan.step == "raise_cap" and "patch" in about):
        return replace(plan, carry=Carry(0), wanted="nudge" if plan.wanted == "draft" else plan.wanted)
    if on_known_server and about:
        return replace(plan, can_prefill=False)
    if patch and plan.wanted != "fallback" and ("patch" in about or (plan.continues_thought and "prefill" in about)):
        return replace(plan, refused=(*plan.refused, patch))
    return replace(plan, can_prefill=False) if plan.continues_thought and "prefill" in about else None


def _may_refuse_usage(plan: Plan, error: bytes) -> bool:
    """Whether the error names our request for usage, or objects to a field without naming one of the step's."""
    usage = plan.request.usage_patch
    names_usage, names_step = (any(key.encode() in error for key in patch) for patch in (usage, plan.patch or {}))
    return "patch" in refusals.subjects(error, usage, "") and (names_usage or not names_step)


def _following(plan: Plan, reader: Reader | None, **changes: Any) -> Plan:
    """The plan for one more generation, with the last one's reasoning added to the carry."""
    carry = plan.carry
    if reader:
        thought, cut = reader.reasoning(), not reader.output and (reader.cut_short(plan.cap) or not reader.ending)
        # A `length` that fell short of the cap may have been the end of the context window.
        short = reader.ending == "cap" and 0 < reader.tokens()[1] < (plan.cap or 0)
        carry = carry.adding(without_last_fragment(thought) if cut else thought, halve=short)
    offered = plan.offered_silence
    return replace(plan, carry=carry, retries_left=plan.retries_left - 1, offered_silence_before=offered, **changes)


def _next_step(plan: Plan, *, can_draft: bool = False) -> Plan:
    """The first step of the ladder that has not had its turn, or else the last."""
    steps = ("fallback",) if _falls_back(plan) else plan.ladder
    if "draft" in plan.tried:
        steps = tuple(step for step in steps if step != "draft") or ("think_less",)
    elif not can_draft:
        steps = tuple("nudge" if step == "draft" else step for step in steps)
    listed: Counter[Step] = Counter()
    for step in steps:
        listed[step] += 1
        if listed[step] > plan.tried.count(step):
            break
    return replace(plan, wanted=step, tried=(*plan.tried, step), low_effort=False, correction=None)


def _falls_back(plan: Plan) -> bool:
    """A default ladder leaves its last retry to `fallback_model`."""
    return bool(plan.policy.fallback_model) and not plan.custom_ladder and plan.retries_left <= 0


def _situation(plan: Plan) -> str:
    if not plan.carry.text:
        return "nothing to carry"
    if plan.request.tool_names and plan.server and plan.can_prefill:
        return "tools, can resume"
    return "otherwise" if plan.request.schema is None else "structured output"


def _skips_thinking(plan: Plan) -> bool:
    """Whether the retry has to reply at once, with no further thinking."""
    return plan.step in ("think_less", "prefill") and not plan.low_effort


def _has_hidden_cap(reader: Reader) -> bool:
    """A server's own cap ends in a clean stop too, and a nudge would think its way into that cap again."""
    return reader.has_cap_length() or breaks_off(reader.reasoning())
