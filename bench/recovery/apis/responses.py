"""Responses."""

import json

from bench.recovery.reply import Reply
from bench.recovery.tasks import Json

PATH = "/responses"
_TERMINAL = ("response.completed", "response.incomplete", "response.failed")


def request(chat_body: Json) -> Json:
    body: Json = {"stream": True, "store": False}
    for name, value in chat_body.items():
        match name:
            case "messages":
                body["input"] = [item for message in value for item in _input_items(message)]
            case "tools":
                body["tools"] = [{"type": "function", **tool["function"], "strict": False} for tool in value]
            case "response_format":
                body["text"] = {"format": {"type": "json_schema", **value["json_schema"]}}
            case "max_tokens" | "max_completion_tokens":
                body["max_output_tokens"] = value
            case _:
                body[name] = value
    return body


def _input_items(message: Json) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    calls = message.get("tool_calls", ())
    return [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls] or [message]


def read(payloads: list[Json]) -> Reply:
    last = payloads[-1]
    response = last["response"] if last.get("type") in _TERMINAL else last
    if response.get("error") or last.get("type") == "error":
        return Reply(finish="error")
    items, usage = response["output"], response.get("usage") or {}
    reason = (response.get("incomplete_details") or {}).get("reason") or "stop"
    return Reply(
        _text(items, "message"),
        _text(items, "reasoning"),
        [{"name": item["name"], "arguments": item["arguments"]} for item in items if item["type"] == "function_call"],
        "length" if reason == "max_output_tokens" else reason,
        usage.get("input_tokens") or 0,
        usage.get("output_tokens") or 0,
        (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def _text(items: list[Json], kind: str) -> str:
    parts = (part for item in items if item["type"] == kind for part in item.get("content") or item.get("summary", ()))
    return "".join(part.get("text", "") for part in parts)


def stream(reply: Reply, like: list[Json]) -> str:
    last = like[-1] if like else {}
    response = whole(reply) | {key: value for key, value in last.get("response", {}).items() if key in ("id", "model")}
    opening: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events: list[Json] = [{"type": "response.created", "response": opening}]
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        for part in item.get("content", ()):
            at = place | {"content_index": 0}
            events.append({"type": "response.content_part.added", **at, "part": part | {"text": ""}})
            events.append({"type": f"response.{part['type']}.delta", **at, "delta": part["text"]})
            events.append({"type": "response.content_part.done", **at, "part": part})
        if item["type"] == "function_call":
            events.append({"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append(last | {"type": f"response.{response['status']}", "response": response})
    return "".join(
        f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}\n\n"
        for number, event in enumerate(events)
    )


def whole(reply: Reply) -> Json:
    items: list[Json] = []
    if reply.reasoning or reply.reasoning_tokens:
        content = [{"type": "reasoning_text", "text": reply.reasoning}] if reply.reasoning else []
        items.append({"type": "reasoning", "id": "rs_replay", "summary": [], "content": content})
    if reply.text:
        content = [{"type": "output_text", "text": reply.text}]
        items.append({"type": "message", "id": "msg_replay", "role": "assistant", "content": content})
    for index, call in enumerate(reply.calls):
        items.append({"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{index}", **call})
    reason = {"stop": None, "length": "max_output_tokens"}.get(reply.finish, reply.finish)
    return {
        "id": "resp_replay",
        "object": "response",
        "created_at": 0,
        "model": "replay",
        "store": False,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": items,
        "usage": {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        },
    }
