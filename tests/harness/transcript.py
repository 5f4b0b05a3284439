"""A turn with no socket and no real time: events go in, and commands come out."""

import json

from unstall.apis import APIS
from unstall.core.budget import Budget
from unstall.core.client import ClientRequest
from unstall.core.commands import Ask, Crash, SetTimer, Signal, Start, Write
from unstall.core.headers import ReplyHead
from unstall.core.limits import Limits
from unstall.core.policy import Policy
from unstall.core.turn import Turn

END = Signal.END


def head_of(reply):
    fields = [("content-type", reply.kind)] * bool(reply.kind) + reply.headers
    return ReplyHead(reply.status, [(name.lower().encode(), value.encode()) for name, value in fields])


class Transcript:
    """`send` returns the commands but for timers, which ring when `wait` passes them."""

    def __init__(
        self, wire, body=None, *, patience=300, budget=None, max_held_bytes=2**26, max_event_bytes=2**24, **policy
    ):
        api = next(api for api in APIS if api.name == wire.api)
        body = body if isinstance(body, bytes) else json.dumps(body or wire.request()).encode()
        policy = Policy(**policy)
        self.now, self.timer, self.room = 0.0, None, True
        self.budget = budget or Budget()
        self.start, self.written, self.asked, self.crashes = None, b"", [], []
        client = ClientRequest(api, body, api.summary.of(body), policy, policy.mode, patience=patience)
        limits = Limits(max_held_bytes, max_event_bytes, keep_alive_seconds=15, fetch_seconds=10)
        self.turn = Turn(client, limits, lambda: self.now, lambda size: self.room, lambda: self.budget)

    def send(self, *events):
        commands = []
        for event in events:
            for command in self.turn.handle(event):
                match command:
                    case SetTimer():
                        self.timer = command.at
                        continue
                    case Start():
                        self.start = command
                    case Write():
                        self.written += command.data
                    case Ask():
                        self.asked.append(json.loads(command.body))
                    case Crash():
                        self.crashes.append(command.error)
                commands.append(command)
        return commands

    def reply(self, reply):
        """A whole reply from the upstream, of which the body comes in one piece."""
        return self.send(head_of(reply), reply.body, END)

    def wait(self, seconds):
        commands, until = [], self.now + seconds
        while self.timer is not None and self.timer <= until:
            self.now, self.timer = max(self.timer, self.now), None
            commands += self.send(Signal.TIMER)
        self.now = until
        return commands

    @property
    def verdict(self):
        outcome = self.turn.outcome()
        return outcome.result, outcome.reason
