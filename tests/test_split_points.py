"""However the upstream's bytes are split, the verdict is the same, and a healthy turn's bytes arrive identical."""

import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.harness.transcript import END, Transcript
from tests.harness.upstream import SSE
from tests.harness.wires import CHAT, WIRES
from tests.test_stalls import CHAT_STALLS, NO_STALLS
from unstall.core.commands import Relay
from unstall.core.headers import ReplyHead
from unstall.core.think import InlineThought

REPLIES = [
    *((CHAT, reply, True) for reply, _, _ in CHAT_STALLS.values() if len(reply.body) < 10_000),
    *((wire, reply, False) for wire, reply, _ in NO_STALLS.values()),
    *((wire, wire.reply("Hm, caf\u00e9.", "\n", cut=cut), True) for wire in WIRES for cut in (False, True)),
    *((wire, wire.reply("Hm.", "\n It is 42."), False) for wire in WIRES),
    *((wire, wire.reply(text="<think>Hm. Hm.</think> 42"), False) for wire in WIRES),
    *((wire, wire.reply("Hm.", calls=[("f", "{}")]), False) for wire in WIRES),
]
POINTS = st.none() | st.lists(st.integers(0, 10_000), max_size=30)  # None splits at every byte.


def pieces(whole, points):
    cuts = range(len(whole)) if points is None else sorted(point % (len(whole) + 1) for point in points)
    return [whole[a:b] for a, b in itertools.pairwise([0, *cuts, len(whole)]) if a < b]


def watch(wire, chunks, streamed, stream_mode):
    """What the client gets, the verdict, and the retry's body."""
    turn, events = Transcript(wire, stream_mode=stream_mode), iter(chunks)
    turn.send(ReplyHead(200, [(b"content-type", SSE.encode())] * streamed))
    if not any(Relay() in turn.send(chunk) for chunk in events):
        turn.send(END)
    return turn.written + b"".join(events), (*turn.verdict, turn.turn.outcome().cause), turn.asked


@pytest.mark.parametrize(("wire", "reply", "stalls"), REPLIES, ids=range(len(REPLIES)))
@settings(max_examples=12)
@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), POINTS, st.sampled_from(["tee", "buffer"]))
@example(b"\r\n", None, "tee")
def test_no_split_changes_the_verdict_or_a_healthy_byte(wire, reply, stalls, line_end, points, stream_mode):
    body, streamed = reply.body.replace(b"\r\n", b"\n").replace(b"\n", line_end), reply.kind == SSE
    whole = watch(wire, [body], streamed, stream_mode)
    split = watch(wire, pieces(body, points), streamed, stream_mode)
    assert split[1:] == whole[1:] and bool(split[2]) == stalls
    assert body.startswith(split[0]) if stalls else split[0] == body


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<thinking>", "</thinking>", "<", "t", " ", "\n", "a"])), POINTS
)
def test_no_split_changes_what_is_inline_thought(parts, points):
    def sort(chunks):
        inline = InlineThought()
        pairs = [*map(inline.feed, chunks), ("", inline.flush())]
        return ["".join(column) for column in zip(*pairs, strict=True)]

    assert sort(pieces("".join(parts), points)) == sort(["".join(parts)])
