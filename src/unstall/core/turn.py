"""A turn as one state machine: events go in, and commands come out.

    WATCHING --stall--> RETRYING --commit--> SPLICING
        |                |     ^                 |
        |                +-----+ stall or fault  |
        +-------------> OVER <-+-----------------+

`Turn` alone changes a turn's state. `verdict` says what an attempt came to, and `ladder` what to ask next.
"""

from collections.abc import Callable
from copy import replace
from enum import Enum, auto
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from unstall.core import ladder, retry, scrub, verdict
from unstall.core.attempt import Attempt
from unstall.core.budget import Budget
from unstall.core.client import ClientRequest
from unstall.core.commands import Abort, Ask, Command, Crash, Event, Failure, Fetch, Pause, Relay, SetTimer, Signal
from unstall.core.headers import ReplyHead
from unstall.core.outbox import Outbox
from unstall.core.outcome import Bill, Outcome, Result
from unstall.core.plan import Plan
from unstall.core.policy import Cause
from unstall.core.reader import COMMIT, Call
from unstall.core.request import Request
from unstall.core.splice import Splice
from unstall.core.watch import FirstAttempt
from unstall.wire.json import UNREADABLE, dumps, overhead

# How long to wait for the end of a body after its last event. Only then can the connection be used again.
LINGER_SECONDS = 1
_WEIGH_EVERY = 4096  # Bytes read. Checking the holding limits for each token would cost as much as reading it.
MAX_WAIT_SECONDS = 10  # For a `Retry-After`. A longer one ends the recovery.
MAX_WAITS = 2


class Limits(NamedTuple):
    held_bytes: int
    event_bytes: int
    keep_alive_seconds: float
    fetch_seconds: float


class State(Enum):
    WATCHING = auto()  # Attempt 1 has shown no output yet.
    RETRYING = auto()  # A retry is under way, and the client gets none of it.
    SPLICING = auto()  # A retry has committed.
    OVER = auto()


class Turn:
    """It begins with attempt 1 sent.

    `reserve` notes so many bytes as held, and says whether all turns have room. `budget` is called only at a stall.
    """

    _plan: Plan  # These two exist from the stall on.
    _splice: Splice[Any]

    def __init__(
        self,
        client: ClientRequest,
        limits: Limits,
        clock: Callable[[], float],
        reserve: Callable[[int], bool],
        budget: Callable[[], Budget],
    ) -> None:
        self._client, self._limits, self._clock, self._reserve = client, limits, clock, reserve
        self._quiet_seconds = min(limits.keep_alive_seconds, client.patience / 3)  # Until a keep-alive is due.
        self._find_budget = budget
        self._state = State.WATCHING
        self._outcome = Outcome(client.api.name, client.summary.model_name, client.mode)
        self._outbox = Outbox()
        self._first = FirstAttempt(client)
        self._attempt: Attempt = self._first
        self._unbilled = False  # The current attempt is a retry that the upstream may be working on.
        self._may_commit_early = False  # It needs no checks, so it is shown from its first text on.
        self._fetch: Attempt | None = None  # While there is one, the upstream's events are its own.
        self._fetched: list[Call] | None = None  # Empty when the fetch gave nothing.
        self._kept_bytes = self._unweighed_bytes = 0
        self._timer_at = self._keep_alive_at = self._stop_reading_at = self._deadline = self._stalled_at = inf
        self._idle_at = inf
        self._waits = 0  # For a `Retry-After`.

    def handle(self, event: Event) -> list[Command]:
        try:
            if isinstance(event, bytes):
                self._on_data(event)
            elif isinstance(event, ReplyHead):
                self._on_head(event)
            elif isinstance(event, Failure):
                self._on_failure(event)
            elif event is Signal.END:
                (self._fetch or self._attempt).ended = True
                self._stop_reading()
            elif event is Signal.TIMER:
                self._on_timer()
            else:
                self._pass_on()
        except Exception as error:
            self._on_error(error)
        commands = self._outbox.drain(self._head, self.outcome)
        if self._outbox.wrote and self._keep_alive_at != inf:
            self._keep_alive_at = self._clock() + self._quiet_seconds
        # A timer that turns out to be early is set again when it rings. That is cheaper than moving it for each event.
        due = min(self._keep_alive_at, self._stop_reading_at, self._deadline, self._idle_at)
        if due < self._timer_at and self._state is not State.OVER:
            self._timer_at = due
            commands.insert(0, SetTimer(due))
        return commands

    def outcome(self) -> Outcome:
        """The turn as it stands, which is `cancelled` until something else is settled."""
        outcome, first = self._outcome, self._first
        bills = (*outcome.bills, Bill.of(self._plan.step, self._attempt.reader)) if self._unbilled else outcome.bills
        return replace(outcome, bills=bills, status=first.head.status, streamed=first.streamed)

    # Events

    def _on_head(self, head: ReplyHead) -> None:
        (self._fetch or self._attempt).open(head)
        if self._fetch:
            return
        if self._state is State.RETRYING:
            if reason := verdict.on_retry_head(head, self._first.streamed):
                self._on_unusable_retry(head, reason)
            return
        self._keep_alive_at = self._clock() + self._quiet_seconds
        if settled := verdict.on_first_head(head):
            self._settle(*settled)
            if not self._first.may_be_repaired:
                self._release()
        elif self._first.is_live:
            self._outbox.start()

    def _on_data(self, piece: bytes) -> None:
        attempt = self._fetch or self._attempt
        if attempt is self._first:
            self._outbox.write(self._first.watch(piece))
            if attempt.reader.commits:
                return self._release(verdict.without_stall(attempt.reader))
            self._idle_at = self._clock() + self._client.policy.idle_timeout
        elif attempt.feed(piece) and not self._fetch:
            self._read_retry()
        if attempt.reader.done and self._stop_reading_at == inf:
            self._stop_reading_at = self._clock() + LINGER_SECONDS
        self._unweighed_bytes += len(piece)
        if self._unweighed_bytes >= _WEIGH_EVERY and self._state is not State.OVER:
            self._unweighed_bytes = 0
            if not self._has_room(attempt):
                self._stop_reading() if self._fetch else self._step_aside("holding_limit")
            elif attempt.has_begun_to_loop() and self._may_interrupt("loop"):
                attempt.end_at_cap()
                self._stop_reading()

    def _on_failure(self, failure: Failure) -> None:
        watching, first = self._state is State.WATCHING, self._first
        if self._fetch or (self._attempt.reader.done and not watching):  # We can do without the rest.
            self._stop_reading()
        elif not watching:
            self._step_aside(failure.code)
        elif first.streamed and failure.code == "upstream_cut":
            first.break_off()
            self._judge_first()
        elif self._outbox.started:
            first.break_off()
            self._release(("error", failure.code))
        else:  # Nothing has reached the client, so an error of ours can still name the cause.
            self._settle("error", failure.code)
            self._outbox.refuse(failure.status)
            self._end(dumps(self._client.api.error(failure)))

    def _on_timer(self) -> None:
        now, self._timer_at = self._clock(), inf
        if now >= self._deadline:
            self._on_failure(Failure(504, "recovery_timeout", "no retry committed in time"))
        elif now >= self._stop_reading_at:
            self._stop_reading()
        elif now >= self._idle_at:
            self._idle_at = inf
            if self._first.reader.thinks_aloud and not self._first.reader.ending and self._may_interrupt("cut"):
                self._first.break_off()
                self._judge_first()
        elif now >= self._keep_alive_at:
            self._keep_alive_at = now + self._quiet_seconds / 4
            if self._state is State.WATCHING:
                self._outbox.write(self._first.keep_alive())
            else:
                self._outbox.write(self._splice.keep_alive() if self._first.streamed else b"\n" * self._first.padded)

    def _on_error(self, error: Exception) -> None:
        """Neither an unreadable reply nor a bug of ours may cost the client what the upstream sent."""
        unreadable = isinstance(error, UNREADABLE)
        if not unreadable:
            self._outbox.crashes.append(Crash(error))
        if self._state is State.OVER:  # It is attempt 1's own ending that could not be written.
            self._end(b"".join(self._splice.held), Abort() if self._first.broken else None)
            return
        try:
            self._step_aside("unreadable" if unreadable else "internal_error")
        except Exception as again:
            self._on_error(again)

    def _stop_reading(self) -> None:
        self._stop_reading_at = self._idle_at = inf
        if self._fetch:
            self._fetched, self._fetch = verdict.calls_in(self._fetch), None
        else:
            self._attempt.finish()
        if self._state is State.SPLICING:
            self._pass_on()
        elif self._state is State.RETRYING:
            self._judge_retry()
        elif self._first.head.status == 200 or self._first.reader.ending == "cap":
            self._judge_first()
        else:
            self._repair()

    # From attempt 1

    def _may_interrupt(self, cause: Cause) -> bool:
        """Whether to cancel an attempt that is still running. That is worth it only if a retry can follow."""
        client = self._client
        if client.mode != "recover" or client.policy.custom_ladder(cause) == () or self._fetch:
            return False
        if self._state is State.WATCHING:
            return (
                self._first.streamed
                and client.policy.max_retries > 0
                and not (self._request.exemption or self._held_back(MAX_WAIT_SECONDS))
            )
        return self._state is State.RETRYING and self._attempt.streamed

    def _judge_first(self) -> None:
        first, policy = self._first, self._client.policy
        self._stop_reading_at = self._idle_at = inf
        no_stall = verdict.Stop("error", "upstream_cut") if first.broken else verdict.without_stall(first.reader)
        if not verdict.may_have_stalled(first):
            return self._release(no_stall)
        plan = Plan.before(first, self._request, policy, self._client.summary.is_stored(first.reader))
        if not (cause := verdict.first_cause(first, plan)):
            return self._release(no_stall)
        silent = () if cause in ("loop", "cut") else policy.silent_after_tools  # Neither is a choice to be silent.
        if silent and self._fetch_last_round():
            return
        if reason := verdict.exemption(self._request, self._last_round, silent):
            return self._release(no_stall if cause == "cut" else ("left_alone", reason))
        self._outcome = replace(self._outcome, cause=cause, bills=(Bill.of(None, first.reader),))
        if self._client.mode != "recover" or not (following := ladder.after_stall(plan, cause, first.reader)):
            return self._release(("observed", None))
        self._splice = self._client.api.splice(first.reader, list(first.held), first.streamed and not first.buffers)
        self._state, self._stalled_at = State.RETRYING, self._clock()
        self._deadline = min(self._stalled_at + policy.recovery_timeout, self._client.deadline(first.streamed))
        self._ask(following, None)

    def _repair(self) -> None:
        if body := self._client.api.repair(self._client.body, b"".join(self._first.held)):
            self._client = replace(self._client, body=body)
            self._outcome = replace(self._outcome, result="cancelled", reason=None, repaired=True)
            self._attempt = self._first = FirstAttempt(self._client)
            self._outbox.then(Ask(body))
        else:
            self._release()

    def _release(self, settled: tuple[Result, str | None] | None = None) -> None:
        """Give the client attempt 1 as it is."""
        if settled:
            self._settle(*settled)
        self._end(self._first.take_unsent(), Abort() if self._first.broken else None if self._first.ended else Relay())

    # From a retry

    def _ask(self, plan: Plan, reason: str | None) -> None:
        """Send the next retry. `reason` is what was wrong with the last one."""
        self._close_retry(failed=True)
        if plan.retries_left < 0:
            return self._give_up("exhausted", reason)
        delay = max(self._budget.paused_until - self._clock(), 0)
        if skipped := self._held_back(delay):
            return self._give_up("failed", skipped)
        body = dumps(retry.render(plan))
        self._outcome = replace(self._outcome, step_downs=plan.step_downs)
        self._plan, self._attempt = plan, Attempt(self._client.api.reader())
        self._kept_bytes = self._first.size + len(body) + overhead(dumps(plan.request.body))
        if self._clock() >= self._deadline:
            self._give_up("failed", "recovery_timeout")
        elif not self._has_room(self._attempt):
            self._give_up("failed", "holding_limit")
        else:
            self._unbilled, self._may_commit_early = True, not plan.needs_checks
            self._outbox.then(Ask(body, delay))

    def _held_back(self, delay: float) -> str | None:
        """Why the budget allows no retry in `delay` seconds."""
        budget, now = self._budget, self._clock()
        if budget.paused_until > now + min(delay, MAX_WAIT_SECONDS) + 0.001 or (
            delay and now + delay >= self._deadline
        ):
            return "retry_after"
        return None if budget.allows(self._client.policy.retry_budget, now) else "retry_budget"

    def _close_retry(self, *, failed: bool) -> None:
        """Add the retry that has ended to the bills, and to the budget."""
        if self._unbilled:
            self._outcome, self._unbilled = self.outcome(), False
            if failed:
                self._budget.note_failure(self._clock())

    def _on_unusable_retry(self, head: ReplyHead, reason: str) -> None:
        if (wait := head.retry_after()) is not None:
            self._budget.paused_until, self._budget.paused_by = self._clock() + wait, head.status
            if self._waits < MAX_WAITS and not self._held_back(wait):
                self._waits, self._unbilled = self._waits + 1, False
                return self._ask(self._plan, None)
        self._give_up("failed", reason)

    def _read_retry(self) -> None:
        attempt, reader, commits = self._attempt, self._attempt.reader, self._state is State.SPLICING
        if not self._first.streamed:
            return self._give_up("failed", "unreadable")
        while attempt.unread:
            if (attempt.read_next() == COMMIT or reader.problem) and not commits:
                if reader.problem:
                    return self._give_up("failed", reader.problem)
                commits = self._may_commit_early and reader.output == "text"
        if commits and self._state is State.RETRYING:
            thinks_less = self._plan.step == "think_less"
            commits = self._may_commit_early = not scrub.may_be_thought(self._first.reader, reader, thinks_less)
        if commits:
            self._pass_on()

    def _judge_retry(self) -> None:
        attempt = self._attempt
        if attempt.head.status != 200 and not attempt.reader.ending:
            self._unbilled = False  # A request that was refused is no generation.
        elif verdict.has_side_effects(attempt.reader, self._client.policy) and self._fetch_last_round():
            return
        match verdict.on_retry(attempt, self._plan, self._last_round, self._first.streamed):
            case verdict.Again(plan, reason):
                self._ask(plan, reason)
            case verdict.Stop(result, reason):
                self._give_up(result, reason)
            case verdict.Win():
                self._pass_on()

    def _pass_on(self) -> None:
        """Splice what is held. The first call commits, unless the splice fails: the client has then seen nothing."""
        attempt, reader, splice, data = self._attempt, self._attempt.reader, self._splice, b""
        if self._state is State.RETRYING:
            self._settle("recovered")
            self._budget.note_recovery(self._outcome.attempts - 1, self._clock())
            data = splice.begin(reader, nudged=self._plan.nudged, echoes=self._plan.echoes)
        data += splice.take_events(attempt)
        backlog = attempt.streamed and attempt.held
        if attempt.finished and not backlog:
            unfinished = not (reader.ending or reader.problem)  # Clients take a stream that just stops for whole.
            if unfinished or reader.problem == "error":
                self._settle("failed", reader.problem or "no_finish")
            return self._end(data + splice.take_ending(attempt, self.outcome()), Abort() if unfinished else None)
        self._state, self._deadline, self._keep_alive_at = State.SPLICING, inf, inf
        self._outbox.write(data)
        if backlog:
            self._outbox.then(Pause())

    def _give_up(self, result: Result, reason: str | None) -> None:
        """End with attempt 1's own ending, or with the error that `on_exhausted` asks for."""
        self._state, first = State.OVER, self._first
        self._close_retry(failed=result != "left_alone")
        self._settle(result, reason)
        report = self.outcome().report()
        # A cut is a failure already, and the client may know what to do about it.
        if self._client.policy.on_exhausted == "pass" or result == "left_alone" or self._outcome.cause == "cut":
            if not first.streamed:
                return self._end(self._splice.own_body(report))
            first.take()  # The splice has these events, but not one that was left unfinished.
            return self._end(self._splice.give_up(report) + first.take_all(), Abort() if first.broken else None)
        failure, headers = verdict.error_for(reason, self._client.api, self._budget, self._clock())
        error = self._client.api.error(failure)
        if not self._outbox.started:
            self._outbox.refuse(failure.status, *headers)
        elif first.streamed:
            return self._end(self._splice.fail(error["error"], report))
        self._end(dumps(error | {"unstall": report}))

    # In any state

    def _step_aside(self, reason: str) -> None:
        """End the turn with the least harm that is still possible."""
        if self._state is State.SPLICING:
            self._settle("failed", reason)
            self._end(b"", Abort())
        elif self._state is State.RETRYING:
            self._give_up("failed", reason)
        else:
            self._outcome = replace(self._outcome, cause=None, bills=())
            self._release(None if self._first.may_be_repaired else ("left_alone", reason))

    def _end(self, data: bytes, then: Relay | Abort | None = None) -> None:
        self._state = State.OVER
        self._outbox.end(data, then)

    def _settle(self, result: Result, reason: str | None = None) -> None:
        seconds = self._outcome.recovery_seconds
        if seconds is None and self._stalled_at != inf:
            seconds = self._clock() - self._stalled_at
        self._outcome = replace(self._outcome, result=result, reason=reason, recovery_seconds=seconds)

    def _has_room(self, attempt: Attempt) -> bool:
        size = attempt.size + self._kept_bytes
        # Other turns' use of memory is no reason to break a reply that the client is getting.
        shared = self._reserve(size) or self._state is State.SPLICING
        return shared and size <= self._limits.held_bytes and attempt.unfinished_bytes <= self._limits.event_bytes

    @property
    def _head(self) -> ReplyHead:
        """Attempt 1's, unless that was an error status and a retry has made up for it."""
        recovered = self._first.head.status != 200 and self._outcome.result == "recovered"
        return self._attempt.head if recovered else self._first.head

    @cached_property
    def _budget(self) -> Budget:
        return self._find_budget()

    @cached_property
    def _request(self) -> Request:
        """Parsed on first use, which a healthy turn never comes to."""
        return self._client.api.request(self._client.body)

    @property
    def _last_round(self) -> list[Call] | None:
        """The model's latest calls; None when they are in a stored reply that we do not have."""
        return self._fetched or self._request.last_round

    def _fetch_last_round(self) -> bool:
        """Ask the upstream for the stored reply with the model's latest calls, if that is needed and not yet tried."""
        if self._request.last_round is not None or self._fetched is not None or not self._request.previous_id:
            return False
        self._fetch, self._attempt.ended = Attempt(self._client.api.reader()), True
        patience = self._client.deadline(self._first.streamed)
        self._stop_reading_at = min(self._clock() + self._limits.fetch_seconds, patience)
        self._outbox.then(Fetch(self._request.previous_id))
        return True
