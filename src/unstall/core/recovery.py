"""From a stall to one reply: the retries, each held until it commits."""

from collections.abc import Callable

from unstall.core import checks, scrub, servers
from unstall.core.ladder import Ladder
from unstall.core.outcome import Result
from unstall.core.reading import COMMIT, Cause, Reading
from unstall.core.splice import EXHAUSTED_ERROR
from unstall.core.turn import Attempt, Reply
from unstall.core.usage import shown_usage
from unstall.wire import sse
from unstall.wire.json import MALFORMED, dumps, loads, merge, overhead

MAX_STEP_DOWNS = 4
_BAD_REQUEST = (400, 422)
_BATCH_EVENTS = 1000  # Splicing these takes some milliseconds, in which no other stream moves.


class Recovery:
    """What the retries of a turn share. Each method returns the bytes for the client, and may set `attempt.next`."""

    cause: Cause  # Of the latest stall.

    def __init__(self, first: Attempt, held: list[bytes], *, teed: bool, stored: bool, padded: bool) -> None:
        self.first, self.turn, self.padded = first, first.turn, padded
        self.streamed = first.reply.streamed
        server = servers.recognised(first.reply.server, first.reading.fingerprint)
        self.ladder = Ladder(self.turn.request, self.turn.policy, stored, server)
        self.splice = self.turn.api.splice(first.reading, held, teed)
        self.size = first.size + overhead(dumps(self.turn.request.body))  # That much of the request stays parsed.

    @property
    def retries_left(self) -> int:
        return self.turn.policy.max_retries - len(self.turn.outcome.steps)

    def start(self, cause: Cause) -> bytes | None:
        """None when this cause has no ladder."""
        if not self.ladder.after_stall(cause, self.first.reading, self.retries_left):
            return None
        self.cause = cause
        return self.retry(self.first)

    def retry(self, after: Attempt, reason: str | None = None) -> bytes:
        outcome = self.turn.outcome
        if not self.retries_left:
            return self.give_up(after, "exhausted", reason)
        body = self.ladder.body()
        if self.first.reply.litellm:  # Its cache takes no notice of headers; other upstreams refuse this field.
            body["cache"] = merge(body.get("cache"), {"no-cache": True})
        after.next = Retry(self, dumps(body))
        outcome.result = None
        outcome.steps.append(self.ladder.step)
        return b""

    def give_up(self, last: Attempt, result: Result, reason: str | None) -> bytes:
        self.turn.outcome.settle(result, reason)
        last.over = True
        try:
            return self._last_words(last)
        except MALFORMED:  # What could just be read may be too deep to write.
            return b"".join(self.splice.held)

    def _last_words(self, last: Attempt) -> bytes:
        outcome = self.turn.outcome
        if self.turn.policy.on_exhausted == "error" and outcome.result != "left_alone":
            last.error = {"error": EXHAUSTED_ERROR, "unstall": outcome.report()}
            return self.splice.fail(EXHAUSTED_ERROR, outcome.report()) if self.streamed else dumps(last.error)
        if self.streamed:
            return self.splice.give_up(outcome.report())
        return dumps({**loads(b"".join(self.splice.held)), "unstall": outcome.report()})


class Retry(Attempt):
    is_retry = True

    def __init__(self, recovery: Recovery, body: bytes) -> None:
        super().__init__(recovery.turn, body)
        self._recovery, self._splice = recovery, recovery.splice
        request = self.turn.request
        self._billed = self._ended = False
        self._checked = request.has_tools or request.schema is not None or recovery.ladder.step == "prefill"

    @property
    def size(self) -> int:
        return super().size + len(self.body) + self._recovery.size

    def open(self, reply: Reply) -> None:
        self.reply = reply._replace(streamed=reply.streamed and reply.status == 200)
        if reply.status == 200:
            self.over = not reply.readable or (reply.streamed and not self._recovery.streamed)
        else:
            self.over = reply.status not in _BAD_REQUEST

    def feed(self, chunk: bytes) -> bytes:
        if not self.reply.streamed and (not (chunk := self._events_in(chunk)) or self.over):
            return b""
        out = b""
        for raw in self._splitter.feed(chunk):
            kind = self.reading.event(raw)
            self._hold(raw)
            if kind == COMMIT and not self.committed:
                if self.reading.trouble:
                    self.over = True
                elif not self._checked and self.reading.output == "text":
                    self._checked = scrub.may_be_thought(self._recovery.first.reading, self.reading)
                    out = b"" if self._checked else self._pass_on()
                if self.over:
                    return out
        return out + self._pass_on() if self.committed else out

    def finish_reading(self) -> bool:
        if not self.over:
            self._read_the_rest()
        try:
            unseen = self.turn.last_round() is None and not self.committed
            return unseen and bool(checks.side_effects(self.reading.calls(), self.turn.policy.repeatable_tools))
        except MALFORMED:
            return False

    def close(self) -> bytes:
        if self.turn.outcome.result == "failed":  # `feed` has ended the turn already.
            return b""
        try:
            if self.reply.status != 200:
                return self._refused()
            self._bill()
            return self._pass_on(last=True) if self.committed else self._judge()
        except MALFORMED:
            return self.fail("unreadable")

    def next_batch(self) -> bytes:
        return self._pass_on(last=self._ended)

    def fail(self, reason: str) -> bytes:
        self._bill()
        self.backlog = []
        if not self.committed:
            return self._recovery.give_up(self, "failed", reason)
        self.turn.outcome.settle("failed", reason)
        self.broken = self.over = True
        return b""

    def overflow(self) -> bytes:
        return self.fail("holding_limit")

    def keep_alive(self) -> bytes:
        if self.committed or self.turn.outcome.result:
            return b""
        try:
            return self._splice.keep_alive() if self._recovery.streamed else b"\n" * self._recovery.padded
        except MALFORMED:
            return sse.KEEP_ALIVE

    def _bill(self) -> None:
        if not self._billed:
            self._billed = True
            self.turn.outcome.bill(self.reading)

    def _refused(self) -> bytes:
        recovery, outcome, status = self._recovery, self.turn.outcome, self.reply.status
        if status not in _BAD_REQUEST:
            return self.fail(f"status_{status}")
        outcome.steps.pop()  # Nothing was generated.
        self._billed = True
        text = b"".join(self._held)
        try:
            error = dict(loads(text))
        except MALFORMED:
            error = {"message": text.decode(errors="replace")}
        if outcome.step_downs >= MAX_STEP_DOWNS or not recovery.ladder.step_down(error):
            return self.fail(f"status_{status}")
        outcome.step_downs += 1
        return recovery.retry(self)

    def _judge(self) -> bytes:
        recovery, reading, turn = self._recovery, self.reading, self.turn
        if reading.trouble or self.over or self.reply.streamed != recovery.streamed:
            return self.fail(reading.trouble or "unreadable")
        if not reading.ending:
            return self.fail("no_finish")
        reading = self._scrubbed(scrub.after_thought) if scrub.has_stray_thought(str(reading.text)) else reading
        if recovery.ladder.offered_silence:
            if scrub.means_silence(reading):
                return recovery.give_up(self, "left_alone", "meant_silence")
            reading = self._scrubbed(scrub.without_word)
        if not reading.output:
            recovery.cause = reading.cause(turn.request.cap) or recovery.cause
            if not recovery.ladder.after_stall(recovery.cause, reading, recovery.retries_left):
                return recovery.give_up(self, "exhausted", None)
            return recovery.retry(self)
        drafted = recovery.ladder.step == "draft"
        repeatable = turn.policy.repeatable_tools
        fault = "bad_format" if drafted else checks.fault(turn.request, turn.last_round(), reading, repeatable)
        if fault is None and (doubt := recovery.ladder.doubt(reading, recovery.retries_left)):
            recovery.ladder.after_doubt()
            return recovery.retry(self, doubt)
        if fault is None:
            return self._pass_on(last=True)
        if reading.output == "other_output":  # A hosted tool has run, and must not run again.
            return self.fail(fault)
        if drafted:
            recovery.ladder.after_draft(reading, recovery.retries_left)
        else:
            recovery.ladder.after_fault(fault, reading)
        return recovery.retry(self, fault)

    def _scrubbed(self, change: Callable[[str], str]) -> Reading:
        """Apply `change` to the texts of the reply that is held whole, and read it again if that changed any."""
        streamed = self.reply.streamed
        events = (
            [data for raw in self._held if (data := sse.payload(raw)) is not None]
            if streamed
            else [loads(b"".join(self._held))]
        )
        if scrub.rewrite(events, change):
            self._take()
            self.reading = self.turn.api.reading()
            for raw in map(sse.encode if streamed else dumps, events):
                (self.reading.event if streamed else self.reading.body)(raw)
                self._hold(raw)
        return self.reading

    def _pass_on(self, *, last: bool = False) -> bytes:
        """Splice what is held. The first call commits, unless the splice fails: the client has then seen nothing."""
        splice, outcome, ladder = self._splice, self.turn.outcome, self._recovery.ladder
        try:
            out = []
            if not self.committed:
                outcome.settle("recovered")
                splice.nudged, splice.echoes = ladder.nudges, ladder.step == "prefill"
                out.append(splice.begin(self.reading))
            if self.reply.streamed:
                due = self.backlog + self._take()
                self.backlog = due[_BATCH_EVENTS:]
                for raw in due[:_BATCH_EVENTS]:
                    if (data := sse.payload(raw)) is not None:
                        out.append(splice.event(data))
                    elif self.committed and raw.lstrip().startswith(b":"):  # The upstream's own keep-alive.
                        out.append(sse.KEEP_ALIVE)
            self._ended = last
            if last and not self.backlog:
                out.append(self._ending())
        except MALFORMED:
            return self.fail("unreadable")
        self.committed = True
        return b"".join(out)

    def _ending(self) -> bytes:
        reading, outcome = self.reading, self.turn.outcome
        if reading.trouble == "error" or not (reading.ending or reading.trouble):
            outcome.settle("failed", reading.trouble or "no_finish")
            self.broken = not reading.trouble  # Clients take a stream that just stops for a whole one.
        usage = shown_usage(self._recovery.first.reading, reading, self._splice.teed, outcome.billed_cost)
        if self.reply.streamed:
            return self._splice.finish(usage, outcome.report())
        body = self._splice.body(loads(b"".join(self._take())))
        return dumps(body | ({"usage": usage} if usage else {}) | {"unstall": outcome.report()})
