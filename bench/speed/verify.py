"""The reply check. It shares no code with unstall, so that one bug cannot hide in both."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from msgspec.json import decode, encode

from bench.speed.lanes import Lane
from bench.speed.load import Exchange
from bench.speed.peers import Peer
from bench.speed.workloads import Api

DATA = re.compile(rb"^data: ?(.*)\n\n", re.MULTILINE)
CHANNELS = {"reasoning_text": "reasoning", "output_text": "text", "function_call_arguments": "arguments"}


@dataclass
class Reading:
    """What a client makes of a reply."""

    output: dict[str, str] = field(default_factory=lambda: dict.fromkeys(CHANNELS.values(), ""))
    endings: list[str] = field(default_factory=list)
    # For each event with output: where it ends in the body, and the characters of output up to there.
    offsets: list[int] = field(default_factory=list)
    chars: list[int] = field(default_factory=list)


def lane_faults(lane: Lane, asked: list[Exchange], served: int, peer: Peer) -> list[str]:
    """What is wrong with a lane's replies, for which the upstream got `served` requests."""
    found = [problem for exchange in asked if (problem := fault(lane, exchange, peer.verbatim, peer.drops))]
    # An answer from a cache, or a retry of a healthy turn, would look right to the client.
    if not found and served != len(asked) * len(lane.script.attempts):
        return [f"{served} upstream requests for {len(asked)} replies"]
    return found


def fault(lane: Lane, exchange: Exchange, verbatim: bool, drops: str = "") -> str:
    """What is wrong with a reply, or "". A `verbatim` peer must pass a healthy reply on byte for byte."""
    workload = lane.workload
    if exchange.failure or exchange.status != 200:
        return exchange.failure or f"status {exchange.status}: {exchange.body[:200]!r}"
    if workload.kind == "page":
        return "" if b"unstall" in exchange.body else "not unstall's page"
    scripted = lane.script.attempts[-1].body
    if exchange.body == scripted:
        return ""
    if workload.kind != "turn" or (verbatim and not workload.stall):
        return "bytes differ"
    try:
        got = read(workload.api, workload.stream, exchange.body)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return f"unreadable: {error!r}"
    wanted = read(workload.api, workload.stream, scripted)
    for channel, text in wanted.output.items():
        # A recovered turn may show the stalled attempt's reasoning ahead of the winner's.
        spliced = workload.stall and channel == "reasoning"
        if spliced and workload.api == "messages":  # There it shows that alone.
            text = read(workload.api, workload.stream, lane.script.attempts[0].body).output[channel][:100]
            right = got.output[channel].startswith(text)
        else:
            right = got.output[channel].endswith(text) if spliced else got.output[channel] == text
        if not right and channel != drops:
            return f"{channel} differs"
    return "" if got.endings == wanted.endings else f"ends with {got.endings}"


@lru_cache(maxsize=64)
def read(api: Api, stream: bool, body: bytes) -> Reading:
    reading = Reading()
    take = {"chat": take_chat, "responses": take_responses, "messages": take_messages}[api]
    events = [(match[1], match.end()) for match in DATA.finditer(body)] if stream else [(body, len(body))]
    before = 0
    for data, end in events:
        if data == b"[DONE]":
            reading.endings.append("[DONE]")
            continue
        take(reading, decode(data))
        if (chars := sum(map(len, reading.output.values()))) > before:
            reading.offsets.append(end)
            reading.chars.append(before := chars)
    return reading


def take_chat(reading: Reading, event: Any) -> None:
    for choice in event["choices"]:
        message = choice.get("delta") or choice.get("message") or {}
        reading.output["reasoning"] += message.get("reasoning_content") or ""
        reading.output["text"] += message.get("content") or ""
        for call in message.get("tool_calls") or ():
            arguments = call["function"]["arguments"]
            # A gateway may write whole arguments anew.
            reading.output["arguments"] += arguments if "delta" in choice else encode(decode(arguments)).decode()
        if choice.get("finish_reason"):
            reading.endings.append(choice["finish_reason"])
    if event.get("usage"):
        reading.endings.append("usage")


def take_messages(reading: Reading, event: Any) -> None:
    for part in event.get("content") or [event.get("delta", {})]:
        reading.output["reasoning"] += part.get("thinking", "")
        reading.output["text"] += part.get("text", "")
        reading.output["arguments"] += (
            encode(part["input"]).decode() if "input" in part else part.get("partial_json", "")
        )
    if reason := event.get("delta", event).get("stop_reason"):
        reading.endings.append(reason)
    if event["type"] == "message_stop":
        reading.endings.append("message_stop")


def take_responses(reading: Reading, event: Any) -> None:
    if "delta" in event:
        reading.output[CHANNELS[event["type"].split(".")[1]]] += event["delta"]
    for item in event.get("output", ()):
        reading.output["arguments"] += item.get("arguments", "")
        for part in item.get("content", ()):
            reading.output[CHANNELS[part["type"]]] += part["text"]
    if (status := event.get("response", event).get("status", "in_progress")) != "in_progress":
        reading.endings.append(status)
