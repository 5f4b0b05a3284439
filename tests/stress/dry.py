"""Runs one turn through the real core, with no socket on either side."""

from tests.harness.transcript import END, Transcript, head_of
from tests.harness.upstream import Reply
from tests.stress.client import Got
from unstall.apis import APIS
from unstall.core.commands import Abort, Ask, Failure, Fetch, Pause, Relay, Signal, Write

_STORED = Reply([b'{"output": [{"type": "function_call", "name": "run", "arguments": "{}"}]}'])


class DryRun:
    """`respond(body)` gives the reply to each attempt, and whether the connection breaks after it.

    With `quiet`, a keep-alive is due before every read. A bug of the core is raised.
    """

    def __init__(self, wire, body, respond, policy=None, *, piece=2**16, quiet=False):
        self.got, self.outcome, self._piece = Got(), None, piece
        if next(api for api in APIS if api.name == wire.api).summary.of(body) is None:
            return
        policy = {"recovery_timeout": 10**7} | (policy or {})
        self._transcript = transcript = Transcript(wire, body, patience=10**9, **policy)
        self._respond, self._events, self._over = respond, self._events_of(*respond(body)), False
        while not self._over:
            events = self._events
            if quiet and transcript.timer == transcript.now + 15:
                self._carry_out(transcript.wait(15))
            if events is self._events and not self._over:
                self._carry_out(transcript.send(next(events)))
        if transcript.crashes:
            raise transcript.crashes[0]
        self.got.status_code, self.got.headers = transcript.start.status, dict(transcript.start.headers)
        self.outcome = transcript.turn.outcome()

    def _events_of(self, reply, breaks):
        yield head_of(reply)
        body = reply.body
        yield from (body[at : at + self._piece] for at in range(0, len(body), self._piece))
        yield Failure(502, "upstream_cut", "") if breaks else END

    def _carry_out(self, commands):
        while commands:
            assert not self._over, "a command after the last"
            match commands.pop(0):
                case Write(data, last):
                    self.got.content += data
                    self._over = self.got.whole = last
                case Ask(body):
                    self._events = self._events_of(*self._respond(body))
                case Fetch():
                    self._events = self._events_of(_STORED, False)
                case Pause():
                    commands += self._transcript.send(Signal.RESUME)
                case Relay():
                    *pieces, last = self._events
                    self.got.content += b"".join(pieces)
                    self._over, self.got.whole = True, last is END
                case Abort():
                    self._over = True
