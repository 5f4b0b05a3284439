"""Every workload, as data."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

Api = Literal["chat", "responses", "messages"]

KB = 1_000
MB = 1_000_000
ALL_PEERS = ("direct", "nginx", "floor", "portkey", "litellm", "forge", "unstall")
FAST_PEERS = ("direct", "nginx", "floor", "portkey", "unstall")
RELAYS = ("direct", "nginx", "unstall")
UNSTALL = ("unstall",)


@dataclass(frozen=True)
class Workload:
    name: str
    kind: Literal["turn", "upload", "download", "page", "start-up"] = "turn"
    api: Api = "chat"
    path: str = ""  # of a page
    size: int = KB  # of the request, or of a download
    encoding: Literal["", "gzip", "zstd"] = ""

    stream: bool = False
    thoughts: int = 75  # reasoning deltas
    thought_words: int = 1  # in each of them
    answers: int = 25  # text or argument deltas
    shape: Literal["text", "inline", "call"] = "text"
    stall: bool = False  # attempt 1 only thinks
    loops: bool = False  # and goes round in a circle
    gap: float = 0  # seconds between the upstream's writes; 0 sends the reply in one burst
    split: int = 0  # most bytes in a write

    connections: int = 8
    slow_connections: int = 0  # for a peer that would need minutes for them all
    seconds: float = 0.3  # a connection sends one request, then more until this time is up
    ramp: float = 0  # the connections start evenly over this time
    pause: float = 0  # before each request
    beside: Workload | None = None  # runs at the same time: checked, not timed

    peers: tuple[str, ...] = FAST_PEERS
    chat_only: tuple[str, ...] = ()  # peers that sit out the other APIs, to keep the run short
    flags: tuple[str, ...] = ()  # for `unstall serve`
    prefix: str = ""  # of the path, for a named upstream
    own_keys: bool = False  # each connection has another key
    fresh: bool = False  # restart the peers first, so that their memory is this workload's own

    @property
    def unit(self) -> str:
        return "event" if self.stream else "request"

    @property
    def units(self) -> int:
        """Per request. Framing events are not counted, so that all APIs divide by the same number."""
        return self.thoughts + self.answers if self.stream else 1


def on_each_api(*workloads: Workload) -> list[Workload]:
    return [
        replace(
            workload,
            name=f"{api}-{workload.name}",
            api=api,
            beside=workload.beside and replace(workload.beside, api=api),
            peers=tuple(peer for peer in workload.peers if api == "chat" or peer not in workload.chat_only),
        )
        for workload in workloads
        for api in get_args(Api)
    ]


TARGET = Workload("", peers=ALL_PEERS, chat_only=("litellm", "forge"), seconds=1)
# forge-guardrails does not relay a stream: it asks for the whole reply, and makes events of that.
STREAMS = replace(TARGET, stream=True, peers=(*FAST_PEERS, "litellm"), chat_only=("litellm", "nginx"), seconds=0)
# The 1,000 streams go first: the memory target is read there, before large requests have grown any heap.
TARGETS = on_each_api(
    replace(
        STREAMS, name="1000-streams", connections=1000, slow_connections=80, thoughts=30, answers=10, gap=0.2, ramp=2
    ),
    replace(
        STREAMS, name="50-streams", connections=50, slow_connections=15, thoughts=150, answers=50, gap=0.02, ramp=0.25
    ),
    replace(TARGET, name="1kb", connections=32),
    replace(TARGET, name="400kb", size=400 * KB, shape="call"),
)
START_UP = Workload("start-up", kind="start-up", connections=1, peers=ALL_PEERS[1:])

SMALL = Workload("small", size=6 * KB, thoughts=45, answers=15)
LARGE = Workload("large", size=150 * KB, thoughts=1200, answers=300, connections=4)
PLAIN = (SMALL, LARGE)
# Small streams are paced, as a model sends them; large ones come in a burst, as a cache does.
STREAMED = (replace(SMALL, stream=True, gap=0.005, connections=16, ramp=0.04, seconds=0), replace(LARGE, stream=True))
NAMED = tuple(f"--upstream=u{number}=$upstream" for number in range(50))
CAPTURE = ("--capture", "$folder/captures")
WIDE = [
    *on_each_api(
        *(replace(w, name=f"plain-{w.name}") for w in PLAIN),
        *(replace(w, name=f"tee-{w.name}") for w in STREAMED),
        *(replace(w, name=f"buffer-{w.name}", flags=("--stream-mode", "buffer"), peers=UNSTALL) for w in STREAMED),
        *(replace(w, name=f"observe-{w.name}", flags=("--mode", "observe"), peers=UNSTALL) for w in STREAMED),
        *(replace(w, name=f"call-{w.name}", shape="call") for w in STREAMED),
        *(replace(w, name=f"recover-plain-{w.name}", stall=True, peers=UNSTALL) for w in PLAIN),
        *(replace(w, name=f"recover-tee-{w.name}", stall=True, peers=UNSTALL) for w in STREAMED),
    ),
    *(replace(w, name=f"chat-named-{w.name}", flags=NAMED, prefix="/to/u49", peers=UNSTALL) for w in PLAIN),
    *(replace(w, name=f"chat-capture-{w.name}", flags=CAPTURE, peers=UNSTALL) for w in STREAMED),
    *(replace(w, name=f"chat-capture-recover-{w.name}", flags=CAPTURE, stall=True, peers=UNSTALL) for w in STREAMED),
    *(replace(w, name=f"chat-inline-{w.name}", shape="inline") for w in STREAMED),
    # Portkey refuses a compressed request.
    *(replace(w, name=f"chat-gzip-{w.name}", encoding="gzip", peers=RELAYS) for w in PLAIN),
    *(replace(w, name=f"chat-zstd-{w.name}", encoding="zstd", peers=RELAYS) for w in PLAIN),
    Workload("upload", kind="upload", size=32 * MB, connections=1),
    Workload("download", kind="download", size=32 * MB, connections=1),
    Workload("status-page", kind="page", path="/unstall/", connections=1, peers=UNSTALL),
    Workload("metrics-page", kind="page", path="/metrics", connections=1, peers=UNSTALL),
]


def growing(times: int) -> list[Workload]:
    base = Workload("", connections=4, peers=UNSTALL, fresh=True)
    paced = replace(base, stream=True, gap=0.001, seconds=0)
    return [
        replace(base, name=f"request-{times}x", size=400 * KB * times),
        replace(base, name=f"stalled-request-{times}x", size=400 * KB * times, stall=True),
        replace(base, name=f"events-{times}x", stream=True, thoughts=150 * times, answers=50 * times),
        replace(base, name=f"reasoning-{times}x", stream=True, thoughts=500 * times, thought_words=8, stall=True),
        replace(base, name=f"loop-{times}x", stream=True, thoughts=2000 * times, stall=True, loops=True),
        replace(base, name=f"captured-{times}x", size=400 * KB * times, stall=True, flags=CAPTURE),
        replace(base, name=f"keys-{times}x", connections=100 * times, stall=True, own_keys=True),
        replace(paced, name=f"split-event-{times}x", thoughts=1, thought_words=10_000 * times, split=2 * KB),
    ]


BYSTANDERS = Workload("", stream=True, thoughts=150, answers=50, gap=0.005, connections=10, ramp=0.005, seconds=0)
HEAVY = Workload("", size=4 * MB, connections=1, pause=0.2, seconds=0.7)
RETRY = Workload("", size=400 * KB, stall=True, thoughts=20, thought_words=100, answers=5, connections=1, peers=UNSTALL)
SCALE = on_each_api(
    *growing(1),
    *growing(10),
    replace(BYSTANDERS, name="hold-up-none", peers=UNSTALL),
    replace(BYSTANDERS, name="hold-up-4mb", beside=HEAVY, peers=RELAYS),
    replace(BYSTANDERS, name="hold-up-4mb-stalled", beside=replace(HEAVY, stall=True), peers=UNSTALL),
    replace(RETRY, name="retry-plain"),
    replace(RETRY, name="retry-tee", stream=True, gap=0.001, seconds=0.6),
)

SUITES = {"targets": [*TARGETS, START_UP], "wide": WIDE, "scale": SCALE}
WARM_UP = Workload("warm-up", connections=16)
WARM_UPS = (WARM_UP, replace(WARM_UP, stream=True, thoughts=30, answers=10, gap=0.001))


def warming(workload: Workload, seconds: float) -> Workload:
    """The same code paths, driven hard for a given time."""
    return replace(workload, seconds=seconds, connections=min(workload.connections, 16), gap=0, ramp=0, beside=None)


def shrunk(workload: Workload) -> Workload:
    """The same bytes with next to no load: enough to see that every reply is right."""
    return replace(
        workload,
        connections=1,
        slow_connections=0,
        seconds=0,
        pause=0,
        gap=min(workload.gap, 0.001),
        beside=workload.beside and shrunk(workload.beside),
        fresh=False,
    )
