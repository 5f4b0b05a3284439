"""Which step comes next, and the request that takes it."""

import re
from collections import Counter
from typing import Literal

from unstall.apis.chat.retry import CONTINUE_FINAL_MESSAGE, ChatRequest
from unstall.apis.responses.retry import ResponsesRequest
from unstall.core import nudge, switches
from unstall.core.carry import Carry, breaks_off, defused, trimmed, without_last_fragment
from unstall.core.policy import Policy, Step
from unstall.core.reading import Cause, Reading
from unstall.core.request import Request
from unstall.wire.json import Json, dig, merge

Rung = Step | Literal["think_low"]  # `think_less` at effort `low`.

AFTER_STOP: tuple[Rung, ...] = ("nudge", "think_less")
AFTER_CAP: tuple[Rung, ...] = ("think_less", "nudge")
# A format leaves no room to work in the reply, so with thinking off, work that the cap cut short ends in a guess.
AFTER_CAP_WITH_FORMAT: tuple[Rung, ...] = ("draft", "think_less")
# With nothing to carry, thinking off would be a guess, and a bare nudge only thinks again.
AFTER_CAP_EMPTY_HANDED: tuple[Rung, ...] = ("think_low", "think_less")

_REJECTED_CHARS = 4000
_FINAL_ERROR = re.compile(
    r"filter|policy|safety|moderation|guardrail|inspection|invalid_prompt|budget|quota|billing", re.IGNORECASE
)
_CONTEXT_FULL = re.compile(r"context.(length|window|size)|too (long|large|many tokens)", re.IGNORECASE)


class Ladder:
    def __init__(self, request: Request, policy: Policy, stored: bool) -> None:
        self._request, self._policy = request, policy
        # Input items would stay in a stored chain for good.
        self._as_instruction = stored and policy.stored_nudge == "instructions"
        self._carry = Carry(0 if self._as_instruction else policy.carry_chars)
        self._rung: Rung = "resend"
        self._rungs: tuple[Rung, ...] = ()
        self._chosen = False  # The rungs are the user's own.
        self._tried: Counter[Rung] = Counter()
        self._rejected: tuple[str, str] | None = None  # The last retry's output, and what was wrong with it.
        self._refused: list[Json] = []  # Patches that the upstream would not take.
        self._can_prefill = isinstance(request, ChatRequest)

    @property
    def step(self) -> Step:
        """What the next retry does, which is a plain nudge when its rung cannot be taken."""
        if self._rung == "prefill":
            return "prefill" if self._can_prefill and self._carry.text else "nudge"
        if self._rung != "resend" and self._patch() is None:
            return "nudge"
        return "think_less" if self._rung == "think_low" else self._rung

    @property
    def nudges(self) -> bool:
        """Whether the next retry has words in it that the client never sent."""
        return self._rung != "resend" or self._rejected is not None

    def after_stall(self, cause: Cause, reading: Reading, retries_left: int) -> bool:
        """Choose the next step; False when this cause has none."""
        self._gather(reading)
        chosen = self._policy.steps_after_cap if cause == "cap" else self._policy.steps_after_stop
        self._chosen = chosen is not None
        self._rungs = self._default_rungs(cause, reading) if chosen is None else chosen
        if self._rungs:
            self._climb(can_draft=retries_left > 1 and self._can_draft())
        return bool(self._rungs)

    def after_draft(self, reading: Reading) -> None:
        """Carry what the draft worked out into the next step of the same ladder."""
        self._gather(reading)
        self._carry.add(self._whole(str(reading.text), reading), always=True)
        self._climb(can_draft=False)

    def after_fault(self, fault: str, reading: Reading) -> None:
        """Repeat the step, and show the model what it wrote."""
        self._gather(reading)
        wrote = [str(reading.text), *(f"I called {call.name} with {call.arguments}" for call in reading.calls())]
        shown = defused(trimmed("\n".join(wrote), _REJECTED_CHARS)).strip()
        self._rejected = (shown or nudge.PLACEHOLDER, nudge.CORRECTIONS[fault])

    def step_down(self, error: Json) -> bool:
        """The upstream refused the retry as a bad request: ask for less. False when that is pointless."""
        error = error["error"] if isinstance(error.get("error"), dict) else error
        said, request = str(error), self._request
        if _is_final(error) or not self.nudges:
            return False
        if "reasoning_content" in said and isinstance(request, ChatRequest) and not request.wants_reasoning_content:
            request.wants_reasoning_content = True
        elif self._carry.text and _CONTEXT_FULL.search(said):
            self._drop_carry()
        elif self._rung != "fallback" and (patch := self._patch()):
            self._refused.append(patch)
        elif self.step == "prefill":
            self._can_prefill = False
        elif self._carry.text:
            self._drop_carry()
        else:
            return False
        return True

    def body(self) -> Json:
        request, step = self._request, self.step
        exchanges = [] if step in ("resend", "prefill") else [self._nudge()]
        if self._rejected:
            exchanges.append(self._rejected)
        if step == "prefill" and isinstance(request, ChatRequest):
            # An upstream that has refused vLLM's flags would refuse Moonshot's too.
            body = request.prefilled(exchanges, self._carry.text, partial=CONTINUE_FINAL_MESSAGE not in self._refused)
        elif self._as_instruction and exchanges and isinstance(request, ResponsesRequest):
            body = request.instructed([ours for _, ours in exchanges])
        else:
            body = request.continued(exchanges)
        return merge(merge(body, request.NO_FORMAT) if step == "draft" else body, self._patch() or {})

    def _climb(self, *, can_draft: bool) -> None:
        rungs = self._rungs
        if self._tried["draft"]:
            rungs = tuple(rung for rung in rungs if rung != "draft") or ("think_less",)
        elif not can_draft:
            rungs = tuple("nudge" if rung == "draft" else rung for rung in rungs)
        wanted: Counter[Rung] = Counter()
        for rung in rungs:  # The first that has not had its turn, or else the last.
            wanted[rung] += 1
            if wanted[rung] > self._tried[rung]:
                break
        self._rung, self._rejected = rung, None
        self._tried[rung] += 1

    def _default_rungs(self, cause: Cause, reading: Reading) -> tuple[Rung, ...]:
        # A server's own cap ends in a clean stop too, and a nudge would think its way into that cap again.
        hidden_cap = reading.has_cap_length() or breaks_off(reading.reasoning())
        if cause == "stop" and not (hidden_cap and self._policy.steps_after_cap is None):
            return AFTER_STOP
        if self._carry.text:
            return AFTER_CAP if self._request.schema is None else AFTER_CAP_WITH_FORMAT
        return AFTER_CAP_EMPTY_HANDED if switches.thinking_low(self._request) else AFTER_CAP_EMPTY_HANDED[1:]

    def _can_draft(self) -> bool:
        """A draft is only ever carried, so it must not be able to run a tool."""
        return self._request.schema is not None and not self._request.has_tools and bool(self._carry.text)

    def _patch(self) -> Json | None:
        request, patches = self._request, []
        if self._rung in ("think_less", "think_low", "draft"):
            chosen = self._policy.thinking_off
            patches = switches.thinking_off(request) if chosen is None else [chosen]
            if request.schema is not None and not self._carry.text and not self._chosen:
                patches = switches.thinking_low(request)  # Off would give a guess, in a form that passes for an answer.
            elif self._rung == "think_low":
                patches = switches.thinking_low(request) + patches
        elif self._rung == "raise_cap" and request.caps:
            patches = [{field: 2 * cap for field, cap in request.caps.items()}]
        elif self._rung == "fallback":
            patches = [{"model": self._policy.fallback_model}]
        elif self._rung == "prefill" and self.step == "prefill":
            patches = [CONTINUE_FINAL_MESSAGE]
        return next((patch for patch in patches if patch not in self._refused), None)

    def _nudge(self) -> tuple[str, str]:
        text = self._own_words() if self._policy.nudge is None else self._policy.nudge
        if self._carry.text and self._policy.carry_in == "user":
            return nudge.PLACEHOLDER, text + nudge.CARRIED_IN_USER + self._carry.text
        return self._carry.text or nudge.PLACEHOLDER, text

    def _own_words(self) -> str:
        request = self._request
        if self.step == "draft":
            return nudge.DRAFT
        if self._carry.text and request.schema is None and not (request.has_tools or request.after_tool):
            return f"{nudge.QUOTE}{request.question}\n\n{nudge.WORK_OUT}" if request.question else nudge.WORK_OUT
        if self._as_instruction:
            text = nudge.NUDGE_AS_INSTRUCTION
        else:
            text = nudge.NUDGE if self._carry.text or request.schema is not None else nudge.FROM_SCRATCH
        if request.after_tool and request.schema is None and request.forced_tool is None:
            return text + nudge.AFTER_TOOL
        return text + nudge.WITH_TOOLS if request.tool_names else text

    def _gather(self, reading: Reading) -> None:
        # A `length` that fell short of the request's cap may have been the end of the context window.
        short = reading.ending == "cap" and 0 < reading.tokens()[1] < (self._request.cap or 0)
        thought = reading.reasoning()
        self._carry.add(thought if reading.output else self._whole(thought, reading), halve=short)

    def _whole(self, text: str, reading: Reading) -> str:
        """The last that an attempt wrote, without the half sentence that a cap left."""
        return without_last_fragment(text) if reading.spent(self._request.cap) or reading.has_cap_length() else text

    def _drop_carry(self) -> None:
        self._carry = Carry(0)
        if self._rung == "draft":
            self._rung = "nudge"


def _is_final(error: Json) -> bool:
    """Whether a filter, a policy or a budget refused the retry, so that asking in another way would evade it."""
    # LiteLLM's own code is the status. It moves the upstream's, or a guardrail's name, or has only the message say it.
    moved = error.get("provider_specific_fields")
    labels = (error.get("type"), *(dig(each, "code") for each in (error, error.get("innererror"), moved)))
    return bool(
        _FINAL_ERROR.search(str(labels)) or dig(moved, "guardrail_name") or "ContentPolicyViolation" in str(error)
    )
