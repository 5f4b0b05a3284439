"""Anthropic Messages."""

import json
from itertools import groupby

from bench.recovery.reply import Reply
from bench.recovery.tasks import Json

PATH = "/messages"
_FINISHES = {"end_turn": "stop", "tool_use": "stop", "max_tokens": "length"}
_REQUIRED_CAP = 16_000  # This API has no request without one.


def request(chat_body: Json) -> Json:
    body: Json = {"stream": True, "max_tokens": _REQUIRED_CAP}
    for name, value in chat_body.items():
        match name:
            case "messages":
                turns = groupby(value, lambda message: "assistant" if message["role"] == "assistant" else "user")
                body[name] = [{"role": role, "content": [b for m in run for b in _blocks(m)]} for role, run in turns]
            case "tools":
                functions = [dict(tool["function"]) for tool in value]
                body[name] = [{"input_schema": function.pop("parameters"), **function} for function in functions]
            case "response_format":
                body["output_config"] = {"format": {"type": "json_schema", "schema": value["json_schema"]["schema"]}}
            case "max_completion_tokens":
                body["max_tokens"] = value
            case _:
                body[name] = value
    return body


def _blocks(message: Json) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
    calls = [_call(call["id"], call["function"]) for call in message.get("tool_calls", ())]
    return calls or [{"type": "text", "text": message["content"]}]


def _call(id: str, function: Json) -> Json:
    return {"type": "tool_use", "id": id, "name": function["name"], "input": json.loads(function["arguments"])}


def read(payloads: list[Json]) -> Reply:
    if any(payload.get("error") for payload in payloads):
        return Reply(finish="error")
    message = dict(payloads[0].get("message") or payloads[0])
    blocks: dict[int, Json] = dict(enumerate(message["content"]))
    for event in payloads:
        match event["type"]:
            case "content_block_start":
                blocks[event["index"]] = dict(event["content_block"])
            case "content_block_delta":
                block = blocks[event["index"]]
                block |= {key: block.get(key, "") + piece for key, piece in event["delta"].items() if key != "type"}
            case "message_delta":
                message |= event["delta"] | {"usage": message["usage"] | event["usage"]}
    if not (reason := message["stop_reason"]):
        raise ValueError("the reply has no stop reason")
    usage, calls = message["usage"], [block for block in blocks.values() if block["type"] == "tool_use"]
    return Reply(
        "".join(block.get("text", "") for block in blocks.values()),
        "".join(block.get("thinking", "") for block in blocks.values()),
        [{"name": call["name"], "arguments": call.get("partial_json") or json.dumps(call["input"])} for call in calls],
        _FINISHES.get(reason, reason),
        sum(count or 0 for key, count in usage.items() if key.endswith("input_tokens")),
        usage.get("output_tokens") or 0,
        (usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
    )


def stream(reply: Reply, like: list[Json]) -> str:
    message = whole(reply) | {key: like[0]["message"][key] for key in ("id", "model") if like}
    events: list[Json] = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        start: Json = {"input": {}} if kind == "tool_use" else {kind: ""}
        if kind == "tool_use":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        events.append({"type": "content_block_start", "index": index, "content_block": block | start})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    events.append(
        {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}
    )
    events.append({"type": "message_stop"})
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def whole(reply: Reply) -> Json:
    content: list[Json] = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": ""})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    content += [_call(f"call_{index}", call) for index, call in enumerate(reply.calls)]
    reasons = {"stop": "tool_use" if reply.calls else "end_turn", "length": "max_tokens"}
    return {
        "id": "msg_replay",
        "type": "message",
        "role": "assistant",
        "model": "replay",
        "content": content,
        "stop_reason": reasons.get(reply.finish, reply.finish),
        "usage": {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        },
    }
