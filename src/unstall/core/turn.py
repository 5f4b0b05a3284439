"""A turn as one state machine: events go in, and commands come out.

    watching --stall--> retrying --commit--> splicing
        |                |     ^                 |
        |                +-----+ next retry      |
        +-------------> over <-+-----------------+

`Turn` takes every event, and watches attempt 1. At a stall it makes a `Recovery`, which does the retrying and splicing.
"""

from collections.abc import Callable
from copy import replace
from functools import cached_property
from math import inf

from unstall.core import ladder, verdict
from unstall.core.attempt import Attempt
from unstall.core.budget import Budget
from unstall.core.client import ClientRequest
from unstall.core.commands import Abort, Ask, Command, Crash, Event, Failure, Fetch, Relay, SetTimer, Signal
from unstall.core.headers import ReplyHead
from unstall.core.ledger import Ledger
from unstall.core.limits import LINGER_SECONDS, Limits, Room, Timers
from unstall.core.outbox import Outbox
from unstall.core.outcome import Outcome, Result
from unstall.core.pacing import MAX_WAIT_SECONDS, Pacing
from unstall.core.plan import Plan
from unstall.core.policy import Cause
from unstall.core.reader import Call
from unstall.core.recovery import Recovery
from unstall.core.request import Request
from unstall.core.watch import FirstAttempt
from unstall.wire.json import UNREADABLE, dumps

# Checking the memory limits and looking for a loop at each token would cost as much as reading the token.
_BYTES_BETWEEN_CHECKS = 4096


class Turn:
    """It begins with attempt 1 sent.

    `reserve` notes so many bytes as held, and says whether all turns have room. `budget` is called only at a stall.
    """

    def __init__(
        self,
        client: ClientRequest,
        limits: Limits,
        clock: Callable[[], float],
        reserve: Callable[[int], bool],
        budget: Callable[[], Budget],
    ) -> None:
        self._client, self._limits, self._clock, self._find_budget = client, limits, clock, budget
        self._quiet_seconds = min(limits.keep_alive_seconds, client.patience / 3)  # Until a keep-alive is due.
        self._outbox, self._ledger = Outbox(), Ledger(client, clock)
        self._timers, self._room = Timers(), Room(limits, reserve)
        self._first = FirstAttempt(client, clock)
        self._recovery: Recovery | None = None  # From the stall on.
        self._fetch: Attempt | None = None  # While there is one, the upstream's events are its own.
        self._fetched: list[Call] | None = None  # Empty when the fetch gave nothing.
        self._unchecked_bytes = 0

    def handle(self, event: Event) -> list[Command]:
        try:
            if isinstance(event, bytes):
                self._on_data(event)
            elif isinstance(event, ReplyHead):
                self._on_head(event)
            elif isinstance(event, Failure):
                self._on_failure(event)
            elif event is Signal.END:
                (self._fetch or self._attempt).upstream_done = True
                self._stop_reading()
            elif event is Signal.TIMER:
                self._on_timer()
            elif self._recovery:
                self._recovery.pass_on()
        except Exception as error:
            self._on_error(error)
        outbox, timers = self._outbox, self._timers
        commands = outbox.drain(self._recovery.head if self._recovery else self._first.head, self.outcome)
        if outbox.wrote and timers.keep_alive != inf:
            timers.keep_alive = self._clock() + self._quiet_seconds
        # A timer that turns out to be early is set again when it rings. That is cheaper than moving it for each event.
        due = min(timers.keep_alive, timers.stop_reading, timers.deadline, timers.idle)
        if due < timers.set_for and not outbox.closed:
            timers.set_for = due
            commands.insert(0, SetTimer(due))
        return commands

    def shortcut(self) -> Callable[[bytes], bool] | None:
        """Until the next `handle`: a test for a piece that needs no `handle`, and goes to the client as it is."""
        return self._first.skimmer.takes if self._first.is_flowing and not self._recovery else None

    def outcome(self) -> Outcome:
        return self._ledger.outcome(self._first)

    # Events

    def _on_head(self, head: ReplyHead) -> None:
        (self._fetch or self._attempt).open(head)
        if self._fetch:
            return
        if self._recovery:
            return self._recovery.on_head()
        self._timers.keep_alive = self._clock() + self._quiet_seconds
        if settled := verdict.on_first_head(head):
            self._ledger.settle(*settled)
            if not self._first.may_be_repaired:
                self._release()
        elif self._first.is_live:
            self._outbox.start()

    def _on_data(self, piece: bytes) -> None:
        attempt: Attempt = self._first
        if self._fetch:
            (attempt := self._fetch).feed(piece)
        elif self._recovery:
            attempt = self._recovery.attempt
            self._recovery.on_data(piece)
        else:
            self._outbox.write(self._first.watch(piece))
            if attempt.reader.commits:
                return self._release(verdict.without_stall(attempt.reader))
            self._timers.idle = self._clock() + self._client.policy.idle_timeout
        if attempt.reader.done and self._timers.stop_reading == inf:
            self._timers.stop_reading = self._clock() + LINGER_SECONDS
        self._unchecked_bytes += len(piece)
        if (self._unchecked_bytes >= _BYTES_BETWEEN_CHECKS or attempt.loop_check_is_due) and not self._outbox.closed:
            self._unchecked_bytes = 0
            self._check_size_and_loop(attempt)

    def _check_size_and_loop(self, attempt: Attempt) -> None:
        if not self._room.fits(attempt, committed=bool(self._recovery and self._recovery.committed)):
            if self._fetch:
                self._stop_reading()
            else:
                self._end_early("holding_limit")
        elif attempt.has_begun_to_loop() and self._may_interrupt("loop"):
            attempt.end_at_cap()
            self._stop_reading()

    def _on_failure(self, failure: Failure) -> None:
        first, recovery = self._first, self._recovery
        if self._fetch or (recovery and recovery.has_heard_enough):
            self._stop_reading()
        elif recovery:
            recovery.end_early(failure.code)
        elif first.streamed and failure.code == "upstream_cut":
            first.break_off()
            self._judge_first()
        elif self._outbox.started:
            first.break_off()
            self._release(("error", failure.code))
        else:  # Nothing has reached the client, so an error of ours can still name the cause.
            self._ledger.settle("error", failure.code, failure.message)
            self._outbox.use_own_head(failure.status)
            self._outbox.end(dumps(self._client.api.error(failure)))

    def _on_timer(self) -> None:
        now, timers = self._clock(), self._timers
        timers.set_for = inf
        if skimmed_at := self._first.skimmer.took_at:  # Pieces that took the shortcut have moved no timer.
            timers.idle = max(timers.idle, skimmed_at + self._client.policy.idle_timeout)
            timers.keep_alive = max(timers.keep_alive, skimmed_at + self._quiet_seconds)
        if now >= timers.deadline:
            self._on_failure(Failure(504, "recovery_timeout", "no retry committed in time"))
        elif now >= timers.stop_reading:
            self._stop_reading()
        elif now >= timers.idle:
            timers.idle = inf
            if self._first.reader.thinks_aloud and not self._first.reader.ending and self._may_interrupt("cut"):
                self._first.break_off()
                self._judge_first()
        elif now >= timers.keep_alive:
            timers.keep_alive = now + self._quiet_seconds / 4
            self._outbox.write((self._recovery or self._first).keep_alive())

    def _on_error(self, error: Exception) -> None:
        """Neither an unreadable reply nor a bug of ours may cost the client what the upstream sent."""
        unreadable = isinstance(error, UNREADABLE)
        if not unreadable:
            self._outbox.crashes.append(Crash(error))
        try:
            self._end_early("unreadable" if unreadable else "internal_error")
        except Exception as again:
            self._on_error(again)

    def _stop_reading(self) -> None:
        self._timers.stop_reading = self._timers.idle = inf
        if self._fetch:
            self._fetched, self._fetch = verdict.calls_in(self._fetch), None
        else:
            self._attempt.finish()
        if recovery := self._recovery:
            if not (recovery.needs_last_round and self._fetch_last_round()):
                recovery.on_end(self._last_round)
        elif self._first.head.status == 200 or self._first.reader.ending == "cap":
            self._judge_first()
        else:
            self._repair()

    # Decisions

    def _may_interrupt(self, cause: Cause) -> bool:
        """Whether to cancel an attempt that is still running. That is worth it only if a retry can follow."""
        client = self._client
        if client.mode != "recover" or client.policy.custom_ladder(cause) == () or self._fetch:
            return False
        if self._recovery:
            return not self._recovery.committed and self._attempt.streamed
        return (
            self._first.streamed
            and client.policy.max_retries > 0
            and self._request.may_cut_short(self._first.reader)
            and not (self._request.exemption or self._pacing.objection(MAX_WAIT_SECONDS, inf))
        )

    def _judge_first(self) -> None:
        first, client, policy = self._first, self._client, self._client.policy
        self._timers.stop_reading = self._timers.idle = inf
        no_stall = verdict.Stop("error", "upstream_cut") if first.broken else verdict.without_stall(first.reader)
        if not verdict.may_have_stalled(first):
            return self._release(no_stall)
        plan = Plan.of_first_attempt(first, self._request, policy, client.summary.is_stored(first.reader))
        if not (cause := verdict.first_cause(first, plan)):
            return self._release(no_stall)
        silent = () if cause in ("loop", "cut") else policy.silent_after_tools  # Neither is a choice to be silent.
        if silent and self._fetch_last_round():
            return
        if reason := verdict.exemption(self._request, self._last_round, silent):
            return self._release(no_stall if cause == "cut" else ("left_alone", reason))
        self._ledger.note_stall(cause, first, self._request.cap, self._last_round if self._request.after_tool else None)
        if client.mode != "recover" or not (following := ladder.after_stall(plan, cause, first.reader)):
            return self._release(("observed", None))
        self._recovery = Recovery(
            client, first, following, self._clock, self._outbox, self._ledger, self._timers, self._room, self._pacing
        )
        self._recovery.begin()

    def _repair(self) -> None:
        if body := self._client.api.repair(self._client.body, b"".join(self._first.held)):
            self._client = replace(self._client, body=body)
            self._ledger.note_repair()
            self._first = FirstAttempt(self._client, self._clock)
            self._outbox.then(Ask(body))
        else:
            self._release()

    def _release(self, settled: tuple[Result, str | None] | None = None) -> None:
        """Give the client attempt 1 as it is."""
        first = self._first
        if settled:
            self._ledger.settle(*settled)
        self._outbox.end(first.take_unsent(), Abort() if first.broken else None if first.upstream_done else Relay())

    def _end_early(self, reason: str) -> None:
        """We cannot go on, for a limit or a fault. The client gets as much of a reply as is still possible."""
        if self._recovery:
            return self._recovery.end_early(reason)
        self._ledger.forget_stall()
        self._release(None if self._first.may_be_repaired else ("left_alone", reason))

    def _fetch_last_round(self) -> bool:
        """Ask the upstream for the stored reply with the model's latest calls, if that is needed and not yet tried."""
        if self._request.last_round is not None or self._fetched is not None or not self._request.previous_id:
            return False
        self._fetch, self._attempt.upstream_done = Attempt(self._client.api.reader()), True
        patience = self._client.deadline(self._first.streamed)
        self._timers.stop_reading = min(self._clock() + self._limits.fetch_seconds, patience)
        self._outbox.then(Fetch(self._request.previous_id))
        return True

    @property
    def _last_round(self) -> list[Call] | None:
        """The model's latest calls; None when they are in a stored reply that we do not have."""
        return self._fetched or self._request.last_round

    @property
    def _attempt(self) -> Attempt:
        return self._recovery.attempt if self._recovery else self._first

    @cached_property
    def _request(self) -> Request:
        """Parsed on first use, which a healthy turn never comes to."""
        return self._client.api.request(self._client.body)

    @cached_property
    def _pacing(self) -> Pacing:
        return Pacing(self._find_budget(), self._client.policy.retry_budget, self._clock)
