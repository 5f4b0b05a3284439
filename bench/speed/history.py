"""Request bodies: a short question, or a coding agent's history of tool rounds."""

import json
from random import Random
from typing import Any

from msgspec.json import encode

from bench.speed.words import identifier, prose
from bench.speed.workloads import KB, Api, Workload

MODEL = "bench"
TOOLS = ("read", "edit", "write", "shell", "grep", "glob", "list", "plan", "fetch", "patch", "ask", "wait")


def request_body(workload: Workload, rng: Random, mark: str) -> bytes:
    """About `workload.size` bytes. The mark opens the system prompt, where every gateway passes it on."""
    api, size = workload.api, workload.size
    turns = [message(api, "user", prose(rng, 300))]
    system = mark + prose(rng, min(size // 4, 8 * KB))
    body: dict[str, Any] = {"model": MODEL, "stream": workload.stream}
    if api == "chat":
        turns.insert(0, message(api, "system", system))
        body["messages"] = turns
        if workload.stream:
            body["stream_options"] = {"include_usage": True}
    elif api == "messages":
        body |= {"system": system, "messages": turns, "max_tokens": 32_000}
    else:
        body |= {"instructions": system, "input": turns, "store": False}
    if offered := TOOLS[: size // (3 * KB)]:
        body["tools"] = [tool(api, rng, name) for name in offered]

    room = size - len(encode(body))
    while offered and room > KB:
        added = tool_round(api, rng, rng.choice(offered), min(room // 2, int(rng.lognormvariate(6.8, 1))))
        turns += added
        room -= len(encode(added))
    turns.append(message(api, "user", prose(rng, max(room * 3 // 4, 20))))
    return encode(body)


def message(api: Api, role: str, text: str) -> dict[str, Any]:
    if api != "responses":
        return {"role": role, "content": text}
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def tool(api: Api, rng: Random, name: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": prose(rng, 60)} for key in ("path", "text", "reason")}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": name, "description": prose(rng, 300), "parameters": parameters}
    if api == "messages":
        return {"input_schema": function.pop("parameters"), **function}
    return {"type": "function", "function": function} if api == "chat" else {"type": "function", **function}


def tool_round(api: Api, rng: Random, name: str, result_chars: int) -> list[dict[str, Any]]:
    call_id, thought, result = identifier(rng, "call_"), prose(rng, rng.randint(40, 300)), prose(rng, result_chars)
    function = {"name": name, "arguments": json.dumps({"text": prose(rng, rng.randint(20, 150))})}
    if api == "chat":
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    if api == "messages":
        thinking = {"type": "thinking", "thinking": thought, "signature": ""}
        call = {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(function["arguments"])}
        return [
            {"role": "assistant", "content": [thinking, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]
    content = [{"type": "reasoning_text", "text": thought}]
    return [
        {"type": "reasoning", "id": identifier(rng, "rs_"), "summary": [], "content": content},
        {"type": "function_call", "call_id": call_id, **function},
        {"type": "function_call_output", "call_id": call_id, "output": result},
    ]
