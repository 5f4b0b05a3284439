"""Which step comes next, and the request that takes it."""

from collections import Counter
from typing import Literal

from unstall.apis.chat.retry import CONTINUE_FINAL_MESSAGE, ChatRequest
from unstall.apis.responses.retry import ResponsesRequest
from unstall.core import nudge, refusals, switches
from unstall.core.carry import Carry, breaks_off, defused, trimmed, without_last_fragment
from unstall.core.policy import Policy, Step
from unstall.core.reading import Cause, Reading
from unstall.core.request import Request
from unstall.core.servers import Server
from unstall.wire.json import Json, merge

Rung = Step | Literal["think_low"]  # `think_less` at effort `low`.

AFTER_STOP: tuple[Rung, ...] = ("nudge", "think_less")
AFTER_CAP: tuple[Rung, ...] = ("think_less", "nudge")
# A format leaves no room to work in the reply, so with thinking off, work that the cap cut short ends in a guess.
AFTER_CAP_WITH_FORMAT: tuple[Rung, ...] = ("draft", "think_less")
# With nothing to carry, thinking off would be a guess, and a bare nudge only thinks again.
AFTER_CAP_EMPTY_HANDED: tuple[Rung, ...] = ("think_low", "think_less")
# With tools, on a server that goes on with a thought. No words are added at first, so the move is the model's own.
OWN_MOVE_AFTER_STOP: tuple[Rung, ...] = ("prefill", "think_less")
OWN_MOVE_AFTER_CAP: tuple[Rung, ...] = ("resume", "think_less")

_REJECTED_CHARS = 4000
_WORDLESS = ("resend", "prefill", "resume")
_CALL_FAULTS = ("call_as_text", "bad_arguments")


class Ladder:
    def __init__(self, request: Request, policy: Policy, stored: bool, server: Server | None) -> None:
        self._request, self._policy, self._server = request, policy, server
        # Input items would stay in a stored chain for good.
        self._as_instruction = stored and policy.stored_nudge == "instructions"
        self._carry = Carry(0 if self._as_instruction else policy.carry_chars)
        self._rung: Rung = "resend"
        self._rungs: tuple[Rung, ...] = ()
        self._chosen = False  # The rungs are the user's own.
        self._tried: Counter[Rung] = Counter()
        self._rejected: tuple[str, str] | None = None  # The last retry's output, and what was wrong with it.
        self._refused: list[Json] = []  # Patches that the upstream would not take.
        self._can_prefill = isinstance(request, ChatRequest) or server is not None
        self._unfinished = False  # A cap cut the model's work, and no attempt has finished it since.
        self._wants_call = False  # A retry tried to make a new call.
        self._may_be_silent = False  # Attempt 1 stopped cleanly, where silence can be the right reply.
        self.offered_silence = False

    @property
    def step(self) -> Step:
        """What the next retry does, which is a plain nudge when its rung cannot be taken."""
        if self._rung in ("prefill", "resume"):
            possible = self._can_prefill and self._carry.text and (self._server or self._rung == "prefill")
            return self._rung if possible else "nudge"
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
        capped = cause == "cap" or (self._policy.steps_after_cap is None and _has_hidden_cap(reading))
        self._unfinished = capped or (self._unfinished and not reading.thought)
        if not self._tried:
            self._may_be_silent = not capped and self._policy.nudge is None and _can_be_silent(self._request)
        self._rungs = self._default_rungs(capped) if chosen is None else chosen
        if self._rungs:
            self._climb(can_draft=retries_left > 1 and self._can_draft())
        return bool(self._rungs)

    def after_draft(self, reading: Reading, retries_left: int) -> None:
        """Carry what the draft worked out into the next step of the same ladder."""
        self._gather(reading)
        self._carry.add(self._whole(str(reading.text), reading), always=True)
        self._unfinished = reading.cut_short(self._request.cap)
        if not self._unfinished:
            self._climb(can_draft=False)
        elif retries_left < 2:  # With thinking off, the format would be filled with guesses.
            self._rung = "nudge"

    def doubt(self, reading: Reading, retries_left: int) -> str | None:
        """Why a retry that passed the checks is still withheld: with no call it ends the job, perhaps too soon."""
        request = self._request
        if self._chosen or not request.tool_names or reading.output != "text" or reading.calls():
            return None
        if self._wants_call:
            return "early_end"
        if self._unfinished and self._is_hasty():
            return "early_end" if retries_left or set(request.tool_names) - request.used_tools else None
        # A prefill cannot offer silence, and a model seldom keeps it unasked.
        return "early_end" if self._may_be_silent and not self.offered_silence and retries_left else None

    def after_doubt(self) -> None:
        """Ask in another way. The model is not shown what it wrote, or it would stand by it."""
        self._climb(can_draft=False)

    def after_fault(self, fault: str, reading: Reading) -> None:
        """Repeat the step, and show the model what it wrote."""
        self._gather(reading)
        self._unfinished = self._unfinished and self._is_hasty()
        self._wants_call = self._wants_call or fault in _CALL_FAULTS
        if self._rung == "resume":  # The thought is whole now.
            self._rung = "prefill"
        wrote = [str(reading.text), *(f"I called {call.name} with {call.arguments}" for call in reading.calls())]
        shown = defused(trimmed("\n".join(wrote), _REJECTED_CHARS)).strip()
        self._rejected = (shown or nudge.PLACEHOLDER, nudge.CORRECTIONS[fault])

    def step_down(self, error: Json) -> bool:
        """The upstream refused the retry as a bad request: ask for less. False when that is pointless."""
        request, patch = self._request, self._patch()
        about = refusals.subjects(error, patch or {}, str(request.body.get("model") or "")) if self.nudges else set()
        prefills = self.step in ("prefill", "resume")
        if (
            "reasoning_content" in about
            and isinstance(request, ChatRequest)
            and not (prefills and self._server)
            and not request.wants_reasoning_content
        ):
            request.wants_reasoning_content = True
        elif self._carry.text and "context" in about:
            self._drop_carry()
        elif prefills and self._server and about:
            self._can_prefill = False
        elif patch and self._rung != "fallback" and ("patch" in about or (prefills and "prefill" in about)):
            self._refused.append(patch)
        elif prefills and "prefill" in about:
            self._can_prefill = False
        else:
            return False
        return True

    def body(self) -> Json:
        request, step = self._request, self.step
        exchanges = [] if step in _WORDLESS else [self._nudge()]
        if self._rejected:
            exchanges.append(self._rejected)
        if step in ("prefill", "resume") and self._server:
            body = request.thinking(exchanges, self._carry.text)
        elif step == "prefill" and isinstance(request, ChatRequest):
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

    def _default_rungs(self, capped: bool) -> tuple[Rung, ...]:
        if self._server and self._can_prefill and self._carry.text and self._request.tool_names:
            return OWN_MOVE_AFTER_CAP if capped else OWN_MOVE_AFTER_STOP
        if not capped:
            return AFTER_STOP
        if self._carry.text:
            return AFTER_CAP if self._request.schema is None else AFTER_CAP_WITH_FORMAT
        return AFTER_CAP_EMPTY_HANDED if switches.thinking_low(self._request) else AFTER_CAP_EMPTY_HANDED[1:]

    def _is_hasty(self) -> bool:
        """Whether the retry has to reply without thinking on."""
        return self.step in ("think_less", "prefill") and self._rung != "think_low"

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
            patches = [self._server.prefill if self._server else CONTINUE_FINAL_MESSAGE]
        elif self._rung == "resume" and self._server and self.step == "resume":
            patches = [self._server.resume]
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
        if request.tool_names:
            self.offered_silence = self._may_be_silent
            text = nudge.AFTER_TOOL * request.after_tool + nudge.NEXT_STEP + nudge.WITH_TOOLS
            return text + nudge.MAY_BE_SILENT * self._may_be_silent
        if self._as_instruction:
            return nudge.NUDGE_AS_INSTRUCTION
        return nudge.NUDGE if self._carry.text or request.schema is not None else nudge.FROM_SCRATCH

    def _gather(self, reading: Reading) -> None:
        # A `length` that fell short of the request's cap may have been the end of the context window.
        short = reading.ending == "cap" and 0 < reading.tokens()[1] < (self._request.cap or 0)
        thought = reading.reasoning()
        self._carry.add(thought if reading.output else self._whole(thought, reading), halve=short)

    def _whole(self, text: str, reading: Reading) -> str:
        """The last that an attempt wrote, without the half sentence that a cap left."""
        return without_last_fragment(text) if reading.cut_short(self._request.cap) else text

    def _drop_carry(self) -> None:
        self._carry = Carry(0)
        if self._rung == "draft":
            self._rung = "nudge"


def _has_hidden_cap(reading: Reading) -> bool:
    """A server's own cap ends in a clean stop too, and a nudge would think its way into that cap again."""
    return reading.has_cap_length() or breaks_off(reading.reasoning())


def _can_be_silent(request: Request) -> bool:
    return bool(request.tool_names) and request.schema is None and request.forced_tool is None
