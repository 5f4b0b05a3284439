"""A retry as a frozen plan: the step that it takes, and what the turn's attempts have shown so far."""

from dataclasses import dataclass
from functools import cached_property

from unstall.core import servers
from unstall.core.attempt import Attempt
from unstall.core.carry import Carry
from unstall.core.policy import Cause, Policy, Step
from unstall.core.request import Request
from unstall.core.servers import Server
from unstall.wire.json import Json


@dataclass(frozen=True)
class Plan:
    request: Request
    policy: Policy
    server: Server | None
    behind_litellm: bool
    as_instruction: bool  # The turn is stored, so added messages would stay in its chain for good.
    can_prefill: bool
    carry: Carry
    retries_left: int  # After this one. Below 0, the plan is one too many.

    cause: Cause = "stop"  # Of the latest stall.
    ladder: tuple[Step, ...] = ()
    custom_ladder: bool = False  # It comes from the settings.
    tried: tuple[Step, ...] = ()
    wanted: Step = "resend"  # The ladder's step. `step` is what can be done.
    low_effort: bool = False  # `think_less` asks for effort `low` rather than for no thinking.
    tried_low_effort: bool = False
    correction: tuple[str, str] | None = None  # The last retry's output, and what was wrong with it.
    refused: tuple[Json, ...] = ()  # Patches that the upstream would not take.
    dropped: tuple[str, ...] = ()  # Fields of the request that it would not take beside a patch.
    nudge_refused: bool = False  # It would not take a stored turn's nudge as an instruction, so none is sent.
    asks_usage: bool = False  # The retry asks for usage, as the client did not and attempt 1 reported none.
    step_downs: int = 0

    unfinished: bool = False  # A cap cut the model's work, and no attempt has finished it since.
    wants_call: bool = False  # A retry tried to make a new call.
    may_be_silent: bool = False  # Attempt 1 stopped cleanly, where silence can be the right reply.
    offered_silence_before: bool = False  # By an earlier retry.

    @classmethod
    def of_first_attempt(cls, first: Attempt, request: Request, policy: Policy, stored: bool) -> Plan:
        """A plan that is never sent. It stands for attempt 1, so that the first retry is planned like any other."""
        fields = first.head.fields
        server = servers.recognised(fields.get(b"server", b"").decode("latin-1"), first.reader.fingerprint)
        as_instruction = stored and policy.stored_nudge == "instructions"
        return cls(
            request.after(first.reader, carries=policy.carry_chars > 0),
            policy,
            server,
            behind_litellm=b"x-litellm-call-id" in fields,
            as_instruction=as_instruction,
            can_prefill=server is not None or request.INLINE_PREFILL is not None,
            carry=Carry(0 if as_instruction else policy.carry_chars),
            retries_left=policy.max_retries,
            asks_usage=bool(request.usage_patch) and first.reader.usage is None,
        )

    @cached_property
    def step(self) -> Step:
        """What the retry does, which is a plain nudge when the wanted step cannot be taken."""
        if self.wanted in ("prefill", "resume"):
            possible = self.can_prefill and self.carry.text and (self.server or self.wanted == "prefill")
            return self.wanted if possible else "nudge"
        return self.wanted if self.wanted == "resend" or self.patch is not None else "nudge"

    @cached_property
    def patch(self) -> Json | None:
        """What the step changes in the request, beside its history."""
        return next((patch for patch in self._patches() if patch not in self.refused), None)

    @property
    def cap(self) -> int | None:
        """The cap that this retry runs under."""
        cap = self.request.cap
        return 2 * cap if cap and self.step == "raise_cap" else cap

    @property
    def nudged(self) -> bool:
        """Whether the retry has anything in it that the client never sent."""
        return self.wanted != "resend" or self.correction is not None

    @property
    def continues_thought(self) -> bool:
        """Whether the retry ends in the model's own thought, in place of a nudge. The reply repeats that thought."""
        return self.step in ("prefill", "resume")

    @property
    def needs_guards(self) -> bool:
        return self.request.has_tools or self.request.schema is not None or self.step == "prefill"

    @property
    def offers_silence(self) -> bool:
        """Whether this retry's nudge lets the model answer with `nudge.SILENCE`."""
        return self.may_be_silent and not self.nudge_refused and self.step not in ("resend", "prefill", "resume")

    @property
    def offered_silence(self) -> bool:
        """Whether this retry or an earlier one does."""
        return self.offered_silence_before or self.offers_silence

    def _patches(self) -> list[Json]:
        """The ways to take the wanted step, the best first."""
        request, server = self.request, self.server
        match self.wanted:
            case "think_less" | "draft":
                low = request.thinking_low()
                if request.schema is not None and not self.carry.text and not self.custom_ladder:
                    return low  # With thinking off, it would be a guess in a form that passes for an answer.
                chosen = self.policy.thinking_off
                off = request.thinking_off() if chosen is None else [chosen]
                if self.low_effort:
                    return low + off
                return sorted(off, key=low.__contains__) if self.tried_low_effort else off  # Not the same twice.
            case "raise_cap" if request.caps:
                return [{field: 2 * cap for field, cap in request.caps.items()}]
            case "fallback":
                return [{"model": self.policy.fallback_model}]
            case "prefill" if self.step == "prefill":
                return [server.prefill] if server else [request.INLINE_PREFILL or {}]
            case "resume" if server and self.step == "resume":
                return [server.resume]
        return []
