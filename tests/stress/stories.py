"""Seeded turns: what the client sends, what the upstream does with each attempt, and how the turn must end."""

import json
import random
from dataclasses import dataclass, field

from tests.harness.upstream import CUT, HANG, RESET, SHUT, Reply, refusal
from tests.harness.wires import WIRES
from tests.stress.client import Got

# The proxy's settings by model, so that one proxy tees and buffers.
_FORMS = {"tee": {"stream_mode": "tee"}, "buffer": {"stream_mode": "buffer"}}
_NO_LADDERS = {"steps_after_stop": [], "steps_after_cut": []}
MODELS = _FORMS | {f"only-{name}": table | _NO_LADDERS for name, table in _FORMS.items()}
MODELS["hasty"] = {"recovery_timeout": 0.5}
# A story fixes the number of requests, which the retry budget would make depend on other turns.
MODELS = {name: table | {"retry_budget": 0} for name, table in MODELS.items()}
KEYS = 8


@dataclass
class Turn:
    number: int
    wire: object
    story: str = ""
    replies: list = field(default_factory=list)  # One for each request that the upstream must get.
    ending: str = "relayed"  # The name of a check in `verdict`.
    manner: str = "plain"  # The client's.
    before: list = field(default_factory=list)  # Bytes that the client sends ahead of its request.
    patience: float | None = None  # Seconds after which an impatient client leaves.
    leaves_stale: bool = False  # The upstream closes the connection after the reply, without having said so.
    seen: list = field(default_factory=list)  # The requests that the upstream got.
    got: Got = field(default_factory=Got)

    def __post_init__(self):
        self.mark = f"mark{self.number}x"  # In every word and id of the turn.
        self.answer = self.words("answer", 5)
        self.headers = {"Authorization": f"Bearer key-{self.number % KEYS}", "X-Request-Id": self.mark}
        self.ask()

    def __str__(self):
        return f"turn {self.number} ({self.story}, {self.wire}, {self.model}, {self.manner} client)"

    def ask(self, model="tee", **options):
        self.model = model
        self.body = json.dumps(self.wire.request(self.words("prompt", 3), model=model, **options)).encode()

    def words(self, kind, count):
        return " ".join(f"{kind}{n}-{self.mark}" for n in range(count))

    def stall(self, **options):
        return self.wire.reply(self.words("thought", 6) + ".", id=f"stall-{self.mark}", **options)

    def success(self):
        return self.wire.reply(self.words("idea", 4), self.answer, id=f"success-{self.mark}")


def healthy(turn, rng):
    turn.replies = [turn.success()]


def tool_call(turn, rng):
    turn.ask(turn.model, tools=["run"])
    turn.replies = [turn.wire.reply(turn.words("idea", 3), calls=[("run", json.dumps({"a": turn.answer}))])]


def long_answer(turn, rng):
    turn.answer = turn.mark + "." * 500_000
    turn.replies = [turn.success()]


def error_status(turn, rng):
    turn.replies = [refusal(turn.mark, rng.choice([400, 401, 429, 500, 503]))]


def stall(turn, rng):
    tools = rng.choice([(), ["run"]])
    turn.ask(turn.model, tools=tools)
    cut = not tools and rng.random() < 0.5  # With tools, text after a spent cap could end the job, and is withheld.
    second = rng.choice([[], [], [turn.stall()] * (not tools), [refusal(f"{turn.mark}: no such effort")] * cut])
    turn.replies = [turn.stall(cut=cut), *second, turn.success()]
    turn.ending = "recovered"


def endless_stalls(turn, rng):
    turn.replies, turn.ending = [turn.stall() for _ in range(3)], "own_ending"


def garbage(turn, rng):
    turn.replies = [_garbled(turn.stall(), rng)]


def no_reply(turn, rng):
    turn.replies, turn.ending = [_no_reply(rng)], "bad_gateway"


def cut_thought(turn, rng):
    turn.wire = rng.choice([wire for wire in WIRES if wire.streamed])
    turn.ask(turn.model)
    reply = turn.stall()
    turn.replies = [_stopped(reply, reply.body.index(b"thought3"), rng.choice([CUT, SHUT])), turn.success()]
    turn.ending = "recovered"


def broken_reply(turn, rng):
    turn.ask(f"only-{turn.model}")
    reply = rng.choice([turn.stall, turn.success])()
    turn.replies = [_stopped(reply, rng.randrange(len(reply.body) - 20), rng.choice([CUT, RESET, SHUT]))]
    turn.ending = "broken"


def failed_retry(turn, rng):
    retry = turn.success()
    failures = [
        refusal(turn.mark, rng.choice([429, 500])),
        _no_reply(rng),
        _garbled(turn.stall(), rng),
        _stopped(retry, retry.body.index(b"idea1"), rng.choice([CUT, RESET, SHUT])),
    ]
    turn.replies, turn.ending = [turn.stall(), rng.choice(failures)], "own_ending"


def silent_retry(turn, rng):
    turn.ask("hasty")
    turn.replies, turn.ending = [turn.stall(), Reply([], before=[HANG])], "own_ending"


def broken_retry(turn, rng):
    retry = turn.success()
    turn.replies = [turn.stall(), _stopped(retry, retry.body.index(b"answer3"), rng.choice([CUT, SHUT]))]
    turn.ending = "broken_after_commit" if turn.wire.streamed else "own_ending"


def stale_connection(turn, rng):
    reply = turn.success()
    reply.pieces += [rng.choice([0.001, 0.02]), rng.choice([CUT, SHUT])]
    reply.sized = turn.leaves_stale = True
    turn.replies = [reply]


def leaving_client(turn, rng):
    reply = turn.success()
    hanging = rng.choice([Reply([], before=[HANG]), _stopped(reply, rng.randrange(len(reply.body) // 2), HANG)])
    turn.replies, turn.ending = [*rng.choice([[], [turn.stall()]]), hanging], "abandoned"
    turn.manner = rng.choice(["closes", "resets", "half-closes"])


def impatient_client(turn, rng):
    rng.choice([healthy, stall])(turn, rng)
    turn.manner, turn.patience, turn.ending = "impatient", rng.uniform(0, 0.15), "abandoned"


# By weight. In the first group every connection behaves.
ORDERLY = {healthy: 24, tool_call: 6, long_answer: 1, error_status: 3, stall: 20, endless_stalls: 4}
MIXED = ORDERLY | {
    garbage: 5,
    no_reply: 4,
    broken_reply: 7,
    cut_thought: 4,
    failed_retry: 7,
    silent_retry: 2,
    broken_retry: 3,
    stale_connection: 3,
    leaving_client: 7,
    impatient_client: 4,
}


def make_turn(seed, number, stories=MIXED, pause=0.02):
    """The same turn for the same seed and number, whatever else runs."""
    rng = random.Random(f"{seed}/{number}")
    (story,) = rng.choices(list(stories), list(stories.values()))
    turn = Turn(number, rng.choice(WIRES), story.__name__, manner="slow" if rng.random() < 0.1 else "plain")
    turn.ask(rng.choice(["tee", "buffer"]))
    story(turn, rng)
    for reply in turn.replies:
        _pace(reply, rng, pause)
    return turn


def _pace(reply, rng, pause):
    """Pause once in mid-reply, at any byte."""
    if reply.pieces and isinstance(piece := reply.pieces[at := rng.randrange(len(reply.pieces))], bytes):
        cut = rng.randrange(len(piece) or 1)
        reply.sized = rng.random() < 0.5 if reply.sized is None else reply.sized
        reply.pieces[at : at + 1] = [piece[:cut], rng.uniform(0.001, pause), piece[cut:]]


def _stopped(reply, length, action):
    return Reply([reply.body[:length], action], reply.kind, sized=False)


def _garbled(reply, rng):
    junk = b"data: {?" + rng.randbytes(rng.randrange(200)) + b"\n\n"
    at = rng.randrange(len(reply.pieces))
    return Reply([*reply.pieces[:at], junk, *reply.pieces[at:]], reply.kind)


def _no_reply(rng):
    return Reply([], before=rng.choice([[CUT], [RESET], [SHUT], [b"HTTP/1.1 200", CUT], [b"\x00\xff?\r\n\r\n", HANG]]))
