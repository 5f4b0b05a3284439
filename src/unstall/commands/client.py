"""How a client asks each API and reads its stream. It shares no reader with the proxy, whose work it has to judge."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from unstall.wire import sse
from unstall.wire.json import Json, dig, loads

# What reading a reply of an unexpected shape raises. The commands report that as the upstream's fault.
ODD_REPLY = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
_INLINE_THOUGHT = re.compile(r"\s*(?:<(think|thinking|thought)>(.*?)(?:</\1>|\Z))?", re.DOTALL)


@dataclass
class Reply:
    """What a client makes of a response."""

    response: httpx.Response
    text: str = ""
    reasoning: str = ""
    thought: bool = False  # True also when the reasoning is hidden.
    calls: list[str] = field(default_factory=list)  # The tools' names.
    finish: str = ""  # `length` on every API when the cap cut the reply.
    tokens: int = 0
    error: str = ""
    report: Json = field(default_factory=dict)  # The `unstall` object.


class Api(NamedTuple):
    name: str
    path: str
    read: Callable[[Reply, Json], None]  # Adds one event to the reply.
    ask: Callable[[list[Json], int], Json]  # A request, from its history and its cap.
    tool: Callable[[Json], Json]  # From a name, a description and parameters.
    ran: Callable[[str, str], list[Json]]  # The history of one call, from the tool's name and its result.
    format: Callable[[Json], Json]  # From a named schema.
    effort: Callable[[str], Json]
    quirks: Callable[[int], dict[str, Json]] = lambda cap: {}  # A word in a refusal, and the patch that answers it.

    def reply(self, response: httpx.Response) -> Reply:
        reply = Reply(response)
        with contextlib.suppress(*ODD_REPLY):  # What cannot be read leaves the reply without a finish.
            streamed = response.headers.get("content-type", "").lower().startswith("text/event-stream")
            raw = sse.Splitter().feed(response.content + b"\n\n")
            for event in filter(None, map(sse.payload, raw) if streamed else [loads(response.content)]):
                reply.error = error_in(event) or reply.error
                self.read(reply, event)
        if inline := _INLINE_THOUGHT.match(reply.text):
            reply.text, reply.reasoning = reply.text[inline.end() :].strip(), reply.reasoning + (inline[2] or "")
        reply.thought |= bool(reply.reasoning.strip())
        return reply


def error_in(body: Json) -> str:
    error = dig(body, "error") or dig(body, "response", "error")
    return str(dig(error, "message") or error or dig(body, "message") or dig(body, "detail") or "")


def _read_chat(reply: Reply, event: Json) -> None:
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or choice.get("message") or {}
        content = delta.get("content") or ""
        parts = content if isinstance(content, list) else [{"text": content}]  # Mistral sends a list.
        reply.text += "".join(part.get("text", "") for part in parts)
        reply.reasoning += str(delta.get("reasoning_content") or delta.get("reasoning") or "")
        reply.thought |= bool(delta.get("reasoning_details")) or any("thinking" in part for part in parts)
        reply.calls += filter(None, (dig(call, "function", "name") for call in delta.get("tool_calls") or ()))
        reply.finish = choice.get("finish_reason") or reply.finish
    reply.tokens = int(dig(event, "usage", "completion_tokens") or reply.tokens)
    reply.thought |= bool(dig(event, "usage", "completion_tokens_details", "reasoning_tokens"))
    reply.report = dict(event.get("unstall") or reply.report)


def _read_responses(reply: Reply, event: Json) -> None:
    match event:
        case {"type": "response.output_text.delta", "delta": text}:
            reply.text += text
        case {"type": "response.reasoning_text.delta" | "response.reasoning_summary_text.delta", "delta": text}:
            reply.reasoning += text
        case {"type": "response.output_item.done", "item": {"type": "function_call", "name": name}}:
            reply.calls.append(name)
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            reply.finish = "length" if response.get("status") == "incomplete" else "stop"
            reply.tokens = int(dig(response, "usage", "output_tokens") or 0)
            reply.thought = bool(dig(response, "usage", "output_tokens_details", "reasoning_tokens"))
            reply.report = dict(response.get("unstall") or {})


def _read_messages(reply: Reply, event: Json) -> None:
    match event:
        case {"type": "content_block_start", "content_block": {"type": "tool_use", "name": name}}:
            reply.calls.append(name)
        case {"type": "content_block_start", "content_block": {"type": "thinking" | "redacted_thinking"}}:
            reply.thought = True
        case {"type": "content_block_delta", "delta": delta}:
            reply.text += delta.get("text", "")
            reply.reasoning += delta.get("thinking", "")
        case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
            reply.finish = "length" if reason == "max_tokens" else "stop"
            reply.tokens = int(dig(event, "usage", "output_tokens") or 0)
            reply.report = dict(event.get("unstall") or {})


CHAT = Api(
    "chat",
    "/v1/chat/completions",
    _read_chat,
    ask=lambda history, cap: {"messages": history, "max_tokens": cap, "stream_options": {"include_usage": True}},
    tool=lambda tool: {"type": "function", "function": tool},
    ran=lambda name, result: [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": name, "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "call00001", "content": result},
    ],
    format=lambda schema: {"response_format": {"type": "json_schema", "json_schema": schema}},
    effort=lambda level: {"reasoning_effort": level},
    quirks=lambda cap: {
        "max_completion_tokens": {"max_tokens": None, "max_completion_tokens": cap},  # OpenAI's reasoning models
        "stream_options": {"stream_options": None},  # Servers that refuse the fields they do not know
    },
)
RESPONSES = Api(
    "responses",
    "/v1/responses",
    _read_responses,
    ask=lambda history, cap: {"input": history, "max_output_tokens": cap, "store": False},
    tool=lambda tool: {"type": "function", **tool},
    ran=lambda name, result: [
        {"type": "function_call", "call_id": "call00001", "name": name, "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call00001", "output": result},
    ],
    format=lambda schema: {"text": {"format": {"type": "json_schema", **schema}}},
    effort=lambda level: {"reasoning": {"effort": level}},
)
MESSAGES = Api(
    "messages",
    "/v1/messages",
    _read_messages,
    ask=lambda history, cap: {"messages": history, "max_tokens": cap, "thinking": {"type": "adaptive"}},
    tool=lambda tool: {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]},
    ran=lambda name, result: [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call00001", "name": name, "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00001", "content": result}]},
    ],
    format=lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema["schema"]}}},
    effort=lambda level: {"output_config": {"effort": level}},
    quirks=lambda cap: {"thinking": {"thinking": None}},  # Servers that think unasked, and know no `adaptive`
)
APIS = (CHAT, RESPONSES, MESSAGES)
