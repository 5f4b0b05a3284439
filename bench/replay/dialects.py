"""For each API: what a reply shows, how to take that away, and a reply that any recovery may end in."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, Literal, NamedTuple

from unstall.wire.json import Json, dig

# `other` ends in a way that is never a stall: a refusal, a filter, an error, a stop string, several choices.
type Kind = Literal["ordinary", "server tool", "other"]

TOOL = "replay_tool"
_INLINE_THOUGHT = re.compile(r"(?s)(?:\s*<(think|thinking|thought|reasoning)>.*?(?:</\1>|\Z))*")
_ASKED = [{"role": "user", "content": "Go on."}]


class Shown(NamedTuple):
    text: str
    calls: list[str]


class Dialect(NamedTuple):
    name: str
    path: str
    request: Json
    tool: Json
    kind: Callable[[list[Json]], Kind]
    shown: Callable[[list[Json]], Shown]
    without_output: Callable[[list[Json]], list[Json]]
    call: Callable[[bool], list[Json]]  # A reply that calls `TOOL`, streamed or not.


def _shown(text: str, calls: list[str]) -> Shown:
    return Shown(text[_thought_length(text) :].strip(), calls)


def _thought_length(text: str) -> int:
    return found.end() if (found := _INLINE_THOUGHT.match(text)) else 0


# Chat Completions


def _choices(events: list[Json]) -> list[Json]:
    return [choice for event in events for choice in event.get("choices") or ()]


def _deltas(events: list[Json]) -> list[Json]:
    return [choice.get("delta") or choice.get("message") or {} for choice in _choices(events)]


def _chat_text(events: list[Json]) -> str:
    contents = [delta.get("content") or "" for delta in _deltas(events)]
    return "".join(
        content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for content in contents
    )


def _chat_kind(events: list[Json]) -> Kind:
    deltas, choices = _deltas(events), _choices(events)
    ran = [delta.get("executed_tools") or delta.get("annotations") for delta in deltas]
    ran += [event.get("citations") or dig(event, "usage", "server_tool_use_details") for event in events]
    if any(ran):
        return "server tool"
    odd = [choice.get("index") or choice.get("finish_reason") == "content_filter" for choice in choices]
    odd += [isinstance(choice.get("stop_reason"), str) for choice in choices]
    odd += [delta.get("refusal") or dig(delta, "audio", "data") or delta.get("images") for delta in deltas]
    return "other" if any(odd) or any(event.get("error") for event in events) else "ordinary"


def _chat_shown(events: list[Json]) -> Shown:
    calls = [call for delta in _deltas(events) for call in delta.get("tool_calls") or ()]
    names = [dig(call, "function", "name") or dig(call, "custom", "name") for call in calls]
    return _shown(_chat_text(events), [*filter(None, names)])


def _chat_without_output(events: list[Json]) -> list[Json]:
    events, left = deepcopy(events), _thought_length(_chat_text(events))
    for delta in _deltas(events):
        delta.pop("tool_calls", None)
        if isinstance(content := delta.get("content"), str):
            delta["content"], left = content[:left], max(left - len(content), 0)
        elif content:
            delta["content"] = [part for part in content if part["type"] != "text"]
    return events


def _chat_call(streamed: bool) -> list[Json]:
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": TOOL, "arguments": "{}"}}
    choice = {"delta" if streamed else "message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    return [{"id": "replay", "choices": [{"index": 0, **choice}]}]


# Responses

_CLIENT_CALLS = ("function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call")
_NO_OUTPUT = ("reasoning", "mcp_list_tools")


def _items(events: list[Json]) -> list[Json]:
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    return done or _response(events).get("output") or []


def _response(events: list[Json]) -> Json:
    response: Json = events[-1].get("response") or events[-1]
    return response


def _is_visible(item: Json) -> bool:
    return item["type"] in ("message", *_CLIENT_CALLS) or item.get("execution") == "client"


def _responses_kind(events: list[Json]) -> Kind:
    items, response = _items(events), _response(events)
    if any(not _is_visible(item) and item["type"] not in _NO_OUTPUT for item in items):
        return "server tool"
    refused = any(part["type"] == "refusal" for item in items for part in item.get("content") or ())
    ended = (
        response.get("status") == "completed" or dig(response, "incomplete_details", "reason") == "max_output_tokens"
    )
    return "ordinary" if ended and not refused else "other"


def _responses_shown(events: list[Json]) -> Shown:
    items = [*filter(_is_visible, _items(events))]
    text = "".join(part.get("text", "") for item in items for part in item.get("content") or ())
    return _shown(text, [item.get("name") or item["type"] for item in items if item["type"] != "message"])


def _responses_without_output(events: list[Json]) -> list[Json]:
    def kept() -> Iterator[Json]:
        visible: set[Any] = set()
        for event in deepcopy(events):
            if "item" in event and _is_visible(event["item"]):
                visible |= {event.get("output_index"), event["item"].get("id")} - {None}
            elif not visible & {event.get("output_index"), event.get("item_id")}:
                if (response := _response([event])).get("output"):
                    response["output"] = [item for item in response["output"] if not _is_visible(item)]
                yield event

    return [*kept()]


def _responses_call(streamed: bool) -> list[Json]:
    call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": TOOL, "arguments": "{}"}
    response = {"id": "replay", "object": "response", "status": "completed", "output": [call]}
    opening = {"type": "response.created", "response": response | {"status": "in_progress", "output": []}}
    return [opening, {"type": "response.completed", "response": response}] if streamed else [response]


# Anthropic's Messages

_VISIBLE_BLOCKS = ("text", "tool_use")


def _blocks(events: list[Json]) -> list[Json]:
    return events[0].get("content") or [event["content_block"] for event in events if "content_block" in event]


def _messages_kind(events: list[Json]) -> Kind:
    if any(block["type"] not in (*_VISIBLE_BLOCKS, "thinking", "redacted_thinking") for block in _blocks(events)):
        return "server tool"
    reasons = {event.get("stop_reason") or dig(event, "delta", "stop_reason") for event in events}
    return "ordinary" if reasons & {"end_turn", "max_tokens", "tool_use"} else "other"


def _messages_shown(events: list[Json]) -> Shown:
    blocks = _blocks(events)
    text = "".join(holder.get("text", "") for holder in (*blocks, *(event.get("delta", {}) for event in events)))
    return _shown(text, [block["name"] for block in blocks if block["type"] == "tool_use"])


def _messages_without_output(events: list[Json]) -> list[Json]:
    if "content" in (body := events[0]):
        return [body | {"content": [block for block in body["content"] if block["type"] not in _VISIBLE_BLOCKS]}]
    visible = {event["index"] for event in events if dig(event, "content_block", "type") in _VISIBLE_BLOCKS}
    return [event for event in events if event.get("index") not in visible]


def _messages_call(streamed: bool) -> list[Json]:
    call, usage = {"type": "tool_use", "id": "call_1", "name": TOOL, "input": {}}, {"output_tokens": 1}
    message = {"id": "replay", "type": "message", "role": "assistant", "content": [], "usage": usage}
    if not streamed:
        return [message | {"content": [call], "stop_reason": "tool_use"}]
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": call},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
        {"type": "message_stop"},
    ]


CHAT = Dialect(
    "chat",
    "/v1/chat/completions",
    {"messages": _ASKED},
    {"type": "function", "function": {"name": TOOL}},
    *(_chat_kind, _chat_shown, _chat_without_output, _chat_call),
)
RESPONSES = Dialect(
    "responses",
    "/v1/responses",
    {"input": _ASKED},
    {"type": "function", "name": TOOL},
    *(_responses_kind, _responses_shown, _responses_without_output, _responses_call),
)
MESSAGES = Dialect(
    "messages",
    "/v1/messages",
    {"messages": _ASKED, "max_tokens": 1_000_000},
    {"name": TOOL, "input_schema": {"type": "object"}},
    *(_messages_kind, _messages_shown, _messages_without_output, _messages_call),
)


def dialect_of(events: list[Json]) -> Dialect | None:
    for event in events:
        kind = str(event.get("type"))
        if "choices" in event:
            return CHAT
        if "output" in event or kind.startswith("response."):
            return RESPONSES
        if kind in ("message", "message_start"):
            return MESSAGES
    return None
