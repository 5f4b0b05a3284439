"""Thousands of streams, all open at once, which then end together. One in five stalls and is recovered."""

import asyncio

from tests.harness.wires import CHAT, RESPONSES
from tests.stress import Report
from tests.stress.process import eventually, serving
from tests.stress.stories import Turn
from tests.stress.traffic import running_traffic


async def run(streams=5_000, hold=20.0):
    gate = asyncio.Event()
    turns = [_thinking(number, gate) for number in range(streams)]
    async with running_traffic() as traffic, serving(traffic.url) as proxy:
        idle = proxy.megabytes()
        with traffic.through(proxy.port):
            playing = asyncio.create_task(traffic.at_once(turns, streams))
            await eventually(lambda: all(turn.got.content for turn in turns), 120)
            await asyncio.sleep(hold)
            live = sum(turn.got.status_code == 200 and not turn.got.whole for turn in turns)
            figures = {"open streams": live, "sockets": proxy.sockets(), "resident MB, idle": idle}
            figures["resident MB, all open"] = proxy.megabytes()
            gate.set()
            await playing
        figures |= {"peak resident MB": proxy.megabytes("VmHWM"), "endings": dict(traffic.endings)}
        problems = traffic.problems + await proxy.leftovers() + proxy.complaints()
        return Report(figures, problems + [f"only {live} streams were open"] * (live < streams))


def _thinking(number, gate):
    turn = Turn(number, (CHAT, RESPONSES)[number % 2], "open stream")
    turn.replies = [turn.success()]
    if number % 5 == 0:
        turn.replies, turn.ending = [turn.stall(), turn.success()], "recovered"
    turn.replies[0].pieces.insert(5 if turn.wire is RESPONSES else 2, gate)  # After the first word of reasoning.
    return turn
