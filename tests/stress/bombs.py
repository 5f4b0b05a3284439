"""Input that is made to exhaust the proxy, which runs under a cap on memory and CPU time beside ordinary turns."""

import asyncio
import gzip
import time
from functools import partial

import psutil

from tests.harness.upstream import HANG, Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, MESSAGES, RESPONSES, chunk, event, thinking_delta
from tests.stress import MB, Report
from tests.stress.process import serving
from tests.stress.stories import ORDERLY, Turn
from tests.stress.traffic import running_traffic
from unstall.wire.compression import zstd

ENDLESS = 256 * MB  # Four times the most that a turn may hold.
DEEP = b'{"a":' * MB + b"1" + b"}" * MB
WIDE = b"[" + b"[]," * (20 * MB) + b"[]]"  # Under the limit as bytes, and twenty times that as objects.
_ZEROS = bytes(MB)
_COMPRESS = {"gzip": partial(gzip.compress, mtime=0), "zstd": zstd.compress}


def compressed(encoding, turn):
    turn.body = _COMPRESS[encoding](_ZEROS * 128) * 8
    turn.headers["Content-Encoding"], turn.ending = encoding, "too_large"


def empty_members(turn):
    turn.body, turn.headers["Content-Encoding"] = gzip.compress(b"") * (3 * MB), "gzip"
    turn.replies = [refusal()]


def endless_header(turn):
    turn.before, turn.ending = [b"POST / HTTP/1.1\r\nX: ", *[b"x" * MB] * (ENDLESS // MB)], "hung_up_on"


def request_with(value, turn, field=b"extra", stalls=True):
    turn.body = gzip.compress(b'%b, "%b": %b}' % (turn.body[:-1], field, value), 1)
    turn.headers["Content-Encoding"] = "gzip"
    turn.replies = [turn.stall() if stalls else turn.success()]


def reply_with(value, turn):
    body = b'{"choices": [], "extra": %b}' % value
    turn.replies = [Reply([b"data: %b\n\n" % body if turn.wire.streamed else body], turn.stall().kind)]


def endless_event(turn):
    start = b'data: {"a": "' if turn.wire.streamed else b'{"a": "'
    turn.replies = [Reply([start, *[b"x" * MB] * (ENDLESS // MB), b'"}\n\n'], turn.stall().kind)]


def _thinks(turn, words):
    if turn.wire is MESSAGES:
        return thinking_delta(words)
    delta = {"type": "response.reasoning_text.delta", "item_id": f"rs_stall-{turn.mark}", "output_index": 0}
    return chunk(reasoning_content=words) if turn.wire is CHAT else delta | {"delta": words}


def endless_reasoning(turn):
    """It comes round too seldom to be ended as a loop."""
    block = b"".join(event(_thinks(turn, f"{turn.words('thought', 60)} {number} ")) for number in range(100))
    turn.replies = [reply := turn.stall()]
    reply.pieces[4:4] = [block] * (ENDLESS // len(block))


def endless_items(turn):
    """Reasoning items that have no text, and a large field that we do not know."""
    item = {"type": "reasoning", "summary": [], "extra": ["x" * 40] * 1000}
    block = event({"type": "response.output_item.added", "output_index": 1, "item": item})
    turn.replies = [reply := turn.stall()]
    reply.pieces[4:4] = [block] * (2 * ENDLESS // len(block))


def in_retry(bomb, turn):
    bomb(turn)
    turn.replies[0].pieces.append(HANG)
    turn.replies, turn.ending = [turn.stall(), *turn.replies], "own_ending"


def buffered(bomb, turn):
    turn.ask("buffer")
    bomb(turn)


# What each does, on which wire, and how many are sent at once.
BOMBS = {
    "gzip, 1 GB": (partial(compressed, "gzip"), CHAT, 20),
    "zstd, 1 GB": (partial(compressed, "zstd"), RESPONSES, 20),
    "gzip, 3 million empty members": (empty_members, CHAT, 1),
    "endless header": (endless_header, CHAT, 1),
    "deep request": (partial(request_with, DEEP), CHAT, 1),
    "wide request": (partial(request_with, WIDE), CHAT, 1),
    "wide model name": (partial(request_with, WIDE, field=b"model", stalls=False), CHAT, 1),
    "deep event": (partial(reply_with, DEEP), CHAT, 1),
    "deep reply": (partial(reply_with, DEEP), CHAT_JSON, 1),
    "deep retry": (partial(in_retry, partial(reply_with, DEEP)), RESPONSES, 1),
    "wide reply": (partial(reply_with, WIDE), CHAT_JSON, 1),
    "endless event": (endless_event, CHAT, 1),
    "endless body": (endless_event, CHAT_JSON, 1),
    "endless event in a retry": (partial(in_retry, endless_event), RESPONSES, 1),
    "endless reasoning, Chat": (endless_reasoning, CHAT, 1),
    "endless reasoning, Responses": (endless_reasoning, RESPONSES, 1),
    "endless reasoning, Messages": (endless_reasoning, MESSAGES, 1),
    "endless reasoning, buffered": (partial(buffered, endless_reasoning), CHAT, 1),
    "endless reasoning in a retry, Chat": (partial(in_retry, endless_reasoning), CHAT, 1),
    "endless reasoning in a retry, Responses": (partial(in_retry, endless_reasoning), RESPONSES, 1),
    "endless reasoning in a retry, Messages": (partial(in_retry, endless_reasoning), MESSAGES, 1),
    "endless items": (endless_items, RESPONSES, 1),
}


async def run(only="", memory_mb=512, cpu_seconds=30):
    report = Report({}, [])
    for name in BOMBS:
        if only in name:
            report.figures[name], problems = await _set_off(name, memory_mb * MB, cpu_seconds)
            report.problems += [f"{name}: {problem}" for problem in problems]
    return report


async def _set_off(name, memory, cpu_seconds):
    bomb, wire, copies = BOMBS[name]
    turns = [Turn(10**6 + number, wire, name) for number in range(copies)]
    for turn in turns:
        bomb(turn)
    async with running_traffic(timeout=120) as traffic, serving(traffic.url) as proxy:
        proxy.process.rlimit(psutil.RLIMIT_DATA, (memory, memory))
        proxy.process.rlimit(psutil.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        with traffic.through(proxy.port):
            async with traffic.steadily(rate=20, seed=1, stories=ORDERLY):
                await asyncio.sleep(0.5)
                began = time.monotonic()
                await asyncio.gather(*map(traffic.send, turns))
                seconds = time.monotonic() - began
                await asyncio.sleep(0.5)
        others = traffic.endings.total()
        for turn in turns:  # Only now: comparing so many bytes would hold up the other turns.
            traffic.judge(turn)
        if proxy.child.returncode is not None:
            return {}, [f"the proxy died with {proxy.child.returncode}"]
        lines = [line for line in proxy.lines("turn") if line["request_id"] == turns[0].mark]
        figures = {
            "outcome": " ".join(f"{line['outcome']}/{line.get('reason')}" for line in lines),
            "seconds": round(seconds, 1),
            "peak MB": proxy.megabytes("VmHWM"),
            "other turns": others,
            "slowest of them": round(traffic.slowest, 2),
        }
        return figures, traffic.problems + proxy.complaints()
