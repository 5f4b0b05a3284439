"""A turn from its stall on: sending retries, and splicing the one that commits or giving attempt 1's own ending.

`verdict` says what a retry came to, and `ladder` what to ask next. Only `Turn` calls this class.
"""

from collections.abc import Callable
from math import inf

from unstall.core import retry, scrub, verdict
from unstall.core.attempt import Attempt
from unstall.core.client import ClientRequest
from unstall.core.commands import Abort, Ask, Pause
from unstall.core.headers import ReplyHead
from unstall.core.ledger import Ledger
from unstall.core.limits import LINGER_SECONDS, Room, Timers
from unstall.core.outbox import Outbox
from unstall.core.outcome import Outcome, Result
from unstall.core.pacing import Pacing
from unstall.core.plan import Plan
from unstall.core.reader import COMMIT, Call
from unstall.core.watch import FirstAttempt
from unstall.wire.json import dumps, overhead


class Recovery:
    def __init__(
        self,
        client: ClientRequest,
        first: FirstAttempt,
        plan: Plan,
        clock: Callable[[], float],
        outbox: Outbox,
        ledger: Ledger,
        timers: Timers,
        room: Room,
        pacing: Pacing,
    ) -> None:
        self._client, self._first, self._plan, self._clock = client, first, plan, clock
        self._outbox, self._ledger, self._timers, self._room, self._pacing = outbox, ledger, timers, room, pacing
        self._splice = client.api.splice(first.reader, list(first.held), first.streamed and not first.buffers)
        self.attempt: Attempt = first  # The latest one.
        self.committed = False  # The client is getting a retry.
        self._gave_up = False
        self._may_commit_early = False  # The retry needs no guards, so it is shown from its first text on.
        self._bad_status: str | None = None  # The retry's, as a reason. Its body is read only for the error's code.

    def begin(self) -> None:
        self._ledger.note_recovery()
        limit = self._clock() + self._client.policy.recovery_timeout
        self._timers.deadline = min(limit, self._client.deadline(self._first.streamed))
        self._ask(self._plan, None)

    @property
    def head(self) -> ReplyHead:
        """The client's status and headers: attempt 1's, unless that was an error and a retry has made up for it."""
        first = self._first.head
        return self.attempt.head if first.status != 200 and self._outcome().result == "recovered" else first

    @property
    def has_heard_enough(self) -> bool:
        """Whether we can do without the rest of the retry's reply."""
        return self.attempt.reader.done or self._bad_status is not None

    @property
    def needs_last_round(self) -> bool:
        """Whether the retry that has ended has a call which must be compared with the model's earlier ones."""
        return not self.committed and verdict.has_side_effects(self.attempt.reader, self._client.policy)

    def keep_alive(self) -> bytes:
        if self._first.streamed:
            return self._splice.keep_alive()
        return b"\n" if self._first.padded else b""

    def on_head(self) -> None:
        if reason := verdict.on_retry_head(self.attempt.head, self._first.streamed):
            if self.attempt.head.status == 200:
                return self._give_up("failed", reason)
            self._bad_status, self._timers.stop_reading = reason, self._clock() + LINGER_SECONDS

    def on_data(self, piece: bytes) -> None:
        attempt, reader, commits = self.attempt, self.attempt.reader, self.committed
        if not attempt.feed(piece) or self._bad_status:
            return
        if not self._first.streamed:
            return self._give_up("failed", "unreadable")
        while attempt.unread:
            if (attempt.read_next() == COMMIT or reader.problem) and not commits:
                if reader.problem:
                    return self._give_up("failed", reader.problem)
                commits = self._may_commit_early and reader.output == "text"
        if commits and not self.committed:
            thinks_less = self._plan.step == "think_less"
            commits = self._may_commit_early = not scrub.may_be_thought(self._first.reader, reader, thinks_less)
        if commits:
            self.pass_on()

    def on_end(self, last_round: list[Call] | None) -> None:
        attempt = self.attempt
        if self.committed:
            return self.pass_on()
        if self._bad_status:
            if not self._pacing.will_wait(attempt.head, self._timers.deadline):
                return self._give_up("failed", self._bad_status)
            self._ledger.close_retry(self._bad_status, generated=False)
            return self._ask(self._plan, None)
        if attempt.head.status != 200 and not attempt.reader.ending:
            self._ledger.close_retry(f"status_{attempt.head.status}", generated=False)
        match verdict.on_retry(attempt, self._plan, last_round, self._first.streamed):
            case verdict.Again(plan, reason):
                self._ask(plan, reason)
            case verdict.Stop(result, reason):
                self._give_up(result, reason)
            case verdict.Win():
                self.pass_on()

    def pass_on(self) -> None:
        """Splice what is held. The first call commits, unless the splice fails: the client has then seen nothing."""
        attempt, reader, splice, data = self.attempt, self.attempt.reader, self._splice, b""
        if not self.committed:
            self._ledger.settle("recovered")
            self._pacing.budget.note_recovery(self._clock())
            plan = self._plan
            data = splice.begin(
                reader, nudged=plan.nudged, repeats_thought=plan.continues_thought, hides_usage=plan.asks_usage
            )
        data += splice.take_events(attempt)
        backlog = attempt.streamed and attempt.held
        if attempt.reading_done and not backlog:
            unfinished = not (reader.ending or reader.problem)  # Clients take a stream that just stops for whole.
            if unfinished or reader.problem == "error":
                self._ledger.settle("failed", reader.problem or "no_finish")
            ending = splice.take_ending(attempt, self._outcome())
            return self._outbox.end(data + ending, Abort() if unfinished else None)
        self.committed, self._timers.deadline, self._timers.keep_alive = True, inf, inf
        self._outbox.write(data)
        if backlog:
            self._outbox.then(Pause())

    def end_early(self, reason: str) -> None:
        """We cannot go on, for a limit or a fault. The client gets as much of a reply as is still possible."""
        if self._gave_up:  # The fault was in writing attempt 1's own ending, so it goes as it came.
            self._outbox.end(b"".join(self._splice.held), Abort() if self._first.broken else None)
        elif self.committed:
            self._ledger.settle("failed", reason)
            self._outbox.end(b"", Abort())
        else:
            self._give_up("failed", reason)

    def _ask(self, plan: Plan, reason: str | None) -> None:
        """Send the next retry. `reason` is what was wrong with the last one."""
        self._ledger.close_retry(reason)
        if plan.retries_left < 0:
            return self._give_up("exhausted", reason)
        delay = self._pacing.delay()
        if objection := self._pacing.objection(delay, self._timers.deadline):
            return self._give_up("failed", objection)
        body = dumps(retry.render(plan))
        self._plan, self.attempt, self._bad_status = plan, Attempt(self._client.api.reader()), None
        self._room.kept_bytes = self._first.size + len(body) + overhead(dumps(plan.request.body))
        if self._clock() >= self._timers.deadline:
            self._give_up("failed", "recovery_timeout")
        elif not self._room.fits(self.attempt, committed=False):
            self._give_up("failed", "holding_limit")
        else:
            headers = retry.headers(plan, self._outcome())
            self._ledger.open_retry(plan, self.attempt)
            self._pacing.note_retry()
            self._may_commit_early = not plan.needs_guards
            self._outbox.then(Ask(body, delay, headers))

    def _give_up(self, result: Result, reason: str | None) -> None:
        """End with attempt 1's own ending, or with the error that `on_exhausted` asks for."""
        self._gave_up, first, outbox, splice = True, self._first, self._outbox, self._splice
        self._ledger.close_retry(reason)
        if result != "left_alone":
            self._pacing.note_failure()
        self._ledger.settle(result, reason)
        outcome = self._outcome()
        report = outcome.report()
        # A cut is a failure already, and the client may know what to do about it.
        if self._client.policy.on_exhausted == "pass" or result == "left_alone" or outcome.cause == "cut":
            if not first.streamed:
                return outbox.end(splice.own_body(report))
            first.take()  # The splice has these events, but not one that was left unfinished.
            return outbox.end(splice.give_up(report) + first.take_all(), Abort() if first.broken else None)
        failure, headers = verdict.error_for(reason, self._client.api, self._pacing.budget, self._clock())
        error = self._client.api.error(failure)
        if not outbox.started:
            outbox.use_own_head(failure.status, *headers)
        elif first.streamed:
            return outbox.end(splice.fail(error["error"], report))
        outbox.end(dumps(error | {"unstall": report}))

    def _outcome(self) -> Outcome:
        return self._ledger.outcome(self._first)
