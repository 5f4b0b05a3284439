"""Attempt 1: passed to the client byte for byte, except for an ending that turns out to be a stall's."""

from unstall.apis.responses.repair import repaired
from unstall.core.api import RESPONSES
from unstall.core.policy import matches
from unstall.core.reading import COMMIT, HOLD, NEUTRAL, START, Cause
from unstall.core.recovery import Recovery
from unstall.core.turn import Attempt, Reply, Turn
from unstall.wire import sse
from unstall.wire.json import MALFORMED, dumps, loads


class FirstAttempt(Attempt):
    def __init__(self, turn: Turn) -> None:
        super().__init__(turn, turn.body)
        self._recovers = turn.outcome.mode == "recover"
        self._buffers = self._should_buffer()
        self._observes = False  # Every chunk passes as it comes.
        self._padded = False  # The white space before a JSON body has been sent on.

    @property
    def live(self) -> bool:
        """Whether the headers can leave at once, because nothing that follows could change them."""
        undecided = self._recovers and self.turn.api is RESPONSES and self.turn.policy.stream_mode == "auto"
        return self.reply.streamed and (self.committed or not (self._buffers or undecided))

    def open(self, reply: Reply) -> None:
        self.reply, outcome = reply, self.turn.outcome
        outcome.status, outcome.streamed = reply.status, reply.streamed
        self._observes = reply.streamed and not self._recovers
        repairable = reply.status == 400 and self._recovers and self.turn.api is RESPONSES
        if reply.status != 200:
            outcome.settle("error" if reply.status >= 400 else "left_alone", "status")
            self.committed = not (repairable and reply.readable and not reply.streamed)
        elif not reply.readable:
            outcome.settle("left_alone", "unreadable")
            self.committed = True

    def feed(self, chunk: bytes) -> bytes:
        if not self.reply.streamed and not (chunk := self._events_in(chunk)):
            return b""
        out: list[bytes] = []
        events = self._splitter.feed(chunk)
        for position, raw in enumerate(events):
            kind = self.reading.event(raw)
            if kind == COMMIT:
                self._settle()
                out += [self._release(events[position:])]
                break
            if self._observes:
                continue
            if kind == START:
                self._buffers = self._should_buffer()
            if self._buffers or kind == HOLD or (self._held and (kind == NEUTRAL or self.reading.done)):
                self._hold(raw)
            else:
                if self._held:
                    out += self._take()
                out.append(raw)
        return chunk if self._observes else b"".join(out)

    def finish_reading(self) -> bool:
        self._read_the_rest()
        try:
            return bool(self.turn.policy.silent_after_tools and self._cause() and self.turn.request.last_round is None)
        except MALFORMED:
            return False

    def close(self) -> bytes:
        try:
            if self.reply.status != 200:
                self._repair()
            elif cause := self._cause():
                if (ending := self._stalled(cause)) is not None:
                    return ending
            else:
                self._settle()
        except MALFORMED:
            if self.reply.status == 200:
                self.turn.outcome.cause = None
                self.turn.outcome.settle("left_alone", "unreadable")
        return b"" if self.next else self._release([])

    def fail(self, reason: str) -> bytes:
        self.turn.outcome.settle("error", reason)
        self.broken = True
        return self._release([])

    def overflow(self) -> bytes:
        if self.reply.status == 200:
            self.turn.outcome.settle("left_alone", "holding_limit")
        return self._release([])

    def keep_alive(self) -> bytes:
        if self.committed or self._observes or self.reply.status != 200:
            return b""
        if self.reply.streamed:
            return sse.KEEP_ALIVE if self._held or self._buffers else b""
        # DeepSeek and OpenRouter keep a slow reply alive with white space before the JSON.
        if self._held and all(chunk.isspace() for chunk in self._held):
            self._padded = True
            return b"".join(self._take())
        return b""

    def _release(self, events: list[bytes]) -> bytes:
        self.committed = True
        held = b"".join([*self._take(), *events, self._splitter.flush()])
        return b"" if self._observes else held

    def _stored(self) -> bool:
        head, echoed = self.turn.head, self.reading.stored
        if self.turn.api is not RESPONSES or head.store is False or echoed is False:
            return False
        return bool(echoed or head.store or head.previous_response_id)

    def _should_buffer(self) -> bool:
        head, mode = self.turn.head, self.turn.policy.stream_mode
        if not self._recovers or head.background or head.conversation:  # Never retried, so there is no point.
            return False
        return mode == "buffer" or (mode == "auto" and self._stored())

    def _settle(self) -> None:
        """The attempt is no stall."""
        reading, outcome = self.reading, self.turn.outcome
        if reading.output in ("text", "tool_call"):
            outcome.settle("healthy", reading.output)
        elif reading.trouble == "error":
            outcome.settle("error", "error_event")
        else:
            outcome.settle(
                "left_alone", reading.output or reading.trouble or ("empty" if reading.ending else "no_finish")
            )

    def _cause(self) -> Cause | None:
        reading = self.reading
        if reading.output or reading.trouble or not reading.ending:
            return None
        return reading.cause(self.turn.request.cap) or ("stop" if self.turn.policy.recover_empty else None)

    def _stalled(self, cause: Cause) -> bytes | None:
        """Start a recovery and return what the client gets now; None when the attempt's own ending is to pass."""
        turn, silent = self.turn, self.turn.policy.silent_after_tools
        if exemption := turn.request.exemption:
            turn.outcome.settle("left_alone", exemption)
            return None
        last_round = turn.last_round()
        if (
            silent
            and turn.request.after_tool
            and (last_round is None or any(matches(c.name, silent) for c in last_round))
        ):
            turn.outcome.settle("left_alone", "silent_after_tool")
            return None
        turn.outcome.cause = cause
        turn.outcome.bill(self.reading)
        turn.outcome.settle("observed")
        if not self._recovers:
            return None
        teed = self.reply.streamed and not self._buffers
        recovery = Recovery(self, self._held, teed=teed, stored=self._stored(), padded=self._padded)
        return recovery.start(cause)

    def _repair(self) -> None:
        turn = self.turn
        if body := repaired(loads(turn.body), loads(b"".join(self._held))):
            turn.body, turn.outcome.repaired, turn.outcome.result = dumps(body), True, None
            self.next = FirstAttempt(turn)
