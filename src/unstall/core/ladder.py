"""Which step comes next, and the request that takes it."""

import re
from collections import Counter
from typing import Literal

from unstall.core import nudge, switches
from unstall.core.carry import Carry, defused, trimmed
from unstall.core.chat.retry import CONTINUE_FINAL_MESSAGE, ChatRequest
from unstall.core.codec import Json, dig, merge
from unstall.core.policy import Policy, Step
from unstall.core.reading import Cause, Reading
from unstall.core.request import Request
from unstall.core.responses.retry import ResponsesRequest

Rung = Step | Literal["think_low"]  # `think_less` at effort `low`.

AFTER_STOP: tuple[Rung, ...] = ("nudge", "think_less")
AFTER_CAP: tuple[Rung, ...] = ("think_less", "nudge")
# A format leaves no room to work in the reply, so with thinking off, work that the cap cut short ends in a guess.
AFTER_CAP_WITH_FORMAT: tuple[Rung, ...] = ("nudge", "think_less")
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
        self._carried = ""
        self._rung: Rung = "resend"
        self._tried: Counter[Rung] = Counter()
        self._rejected: tuple[str, str] | None = None  # The last retry's output, and what was wrong with it.
        self._refused: list[Json] = []  # Patches that the upstream would not take.
        self._can_prefill = isinstance(request, ChatRequest)

    @property
    def step(self) -> Step:
        """What the next retry does, which is a plain nudge when its rung cannot be taken."""
        if self._rung == "prefill":
            return "prefill" if self._can_prefill and self._carried else "nudge"
        if self._rung != "resend" and self._patch() is None:
            return "nudge"
        return "think_less" if self._rung == "think_low" else self._rung

    @property
    def nudges(self) -> bool:
        """Whether the next retry has words in it that the client never sent."""
        return self._rung != "resend" or self._rejected is not None

    def after_stall(self, cause: Cause, reading: Reading) -> bool:
        """Choose the next step; False when this cause has none."""
        self._gather(reading)
        rungs = self._rungs(cause)
        if not rungs:
            return False
        wanted: Counter[Rung] = Counter()
        for rung in rungs:  # The first that has not had its turn, or else the last.
            wanted[rung] += 1
            if wanted[rung] > self._tried[rung]:
                break
        self._rung = rung
        self._tried[rung] += 1
        self._rejected = None
        return True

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
        elif self._carried and _CONTEXT_FULL.search(said):
            self._drop_carry()
        elif self._rung != "fallback" and (patch := self._patch()):
            self._refused.append(patch)
        elif self.step == "prefill":
            self._can_prefill = False
        elif self._carried:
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
            body = request.prefilled(exchanges, self._carried, partial=CONTINUE_FINAL_MESSAGE not in self._refused)
        elif self._as_instruction and exchanges and isinstance(request, ResponsesRequest):
            body = request.instructed([ours for _, ours in exchanges])
        else:
            body = request.continued(exchanges)
        return merge(body, self._patch() or {})

    def _rungs(self, cause: Cause) -> tuple[Rung, ...]:
        chosen = self._policy.steps_after_cap if cause == "cap" else self._policy.steps_after_stop
        if chosen is not None:
            return chosen
        if cause == "stop":
            return AFTER_STOP
        if self._carried:
            return AFTER_CAP if self._request.schema is None else AFTER_CAP_WITH_FORMAT
        can_go_lower = bool(switches.thinking_low(self._request))
        if self._request.schema is not None:  # Thinking off would give a guess, in a form that passes for an answer.
            return ("think_low",) if can_go_lower else ("nudge",)
        return AFTER_CAP_EMPTY_HANDED if can_go_lower else AFTER_CAP_EMPTY_HANDED[1:]

    def _patch(self) -> Json | None:
        request, patches = self._request, []
        if self._rung in ("think_less", "think_low"):
            chosen = self._policy.thinking_off
            patches = switches.thinking_off(request) if chosen is None else [chosen]
            if self._rung == "think_low":
                patches = switches.thinking_low(request) + patches
        elif self._rung == "raise_cap" and request.caps:
            patches = [{field: 2 * cap for field, cap in request.caps.items()}]
        elif self._rung == "fallback":
            patches = [{"model": self._policy.fallback_model}]
        elif self._rung == "prefill" and self.step == "prefill":
            patches = [CONTINUE_FINAL_MESSAGE]
        return next((patch for patch in patches if patch not in self._refused), None)

    def _nudge(self) -> tuple[str, str]:
        request, text = self._request, self._policy.nudge
        if text is None:
            text = nudge.NUDGE_AS_INSTRUCTION if self._as_instruction else nudge.NUDGE
            if request.after_tool and request.schema is None and request.forced_tool is None:
                text += nudge.AFTER_TOOL
            elif request.tool_names:
                text += nudge.WITH_TOOLS
        if self._carried and self._policy.carry_in == "user":
            return nudge.PLACEHOLDER, text + nudge.CARRIED_IN_USER + self._carried
        return self._carried or nudge.PLACEHOLDER, text

    def _gather(self, reading: Reading) -> None:
        # A `length` that fell short of the request's cap may have been the end of the context window.
        short = reading.ending == "cap" and 0 < reading.tokens()[1] < (self._request.cap or 0)
        self._carry.add(reading.reasoning(), halve=short)
        self._carried = str(self._carry)

    def _drop_carry(self) -> None:
        self._carry, self._carried = Carry(0), ""


def _is_final(error: Json) -> bool:
    """Whether a filter, a policy or a budget refused the retry, so that asking in another way would evade it."""
    # LiteLLM's own code is the status. It moves the upstream's, or a guardrail's name, or has only the message say it.
    moved = error.get("provider_specific_fields")
    labels = (error.get("type"), *(dig(each, "code") for each in (error, error.get("innererror"), moved)))
    return bool(
        _FINAL_ERROR.search(str(labels)) or dig(moved, "guardrail_name") or "ContentPolicyViolation" in str(error)
    )
