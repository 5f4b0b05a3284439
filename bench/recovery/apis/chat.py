"""Chat Completions."""

import json
import re

from bench.recovery.reply import Reply
from bench.recovery.tasks import Json

PATH = "/chat/completions"


def request(chat_body: Json) -> Json:
    return chat_body | {"stream": True, "stream_options": {"include_usage": True}}


def read(payloads: list[Json]) -> Reply:
    text, reasoning, finish = "", "", ""
    usage: Json = {}
    calls: dict[int, Json] = {}
    for payload in payloads:
        if payload.get("error"):
            return Reply(finish="error")
        usage = payload.get("usage") or usage
        for choice in payload.get("choices") or ():
            part = choice.get("delta") or choice.get("message") or {}
            content = part.get("content") or ""
            text += content if isinstance(content, str) else "".join(each.get("text", "") for each in content)
            reasoning += part.get("reasoning_content") or part.get("reasoning") or ""
            finish = choice.get("finish_reason") or finish
            for position, piece in enumerate(part.get("tool_calls") or ()):
                call = calls.setdefault(piece.get("index", position), {"name": "", "arguments": ""})
                for key in call:
                    call[key] += piece.get("function", {}).get(key) or ""
    if not finish:
        raise ValueError("the reply has no finish reason")
    return Reply(
        text,
        reasoning,
        [*calls.values()],
        "stop" if finish == "tool_calls" else finish,
        usage.get("prompt_tokens") or 0,
        usage.get("completion_tokens") or 0,
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def stream(reply: Reply, like: list[Json]) -> str:
    body = whole(reply)
    choice = body["choices"][0]
    deltas: list[Json] = [{"role": "assistant", "content": None}]
    deltas += [{"reasoning_content": word} for word in re.findall(r"\s*\S+|\s+", reply.reasoning)]
    deltas += [{key: value} for key in ("content", "tool_calls") if (value := choice["message"].get(key))]
    ours = {"id": body["id"], "object": "chat.completion.chunk", "created": 0, "model": body["model"]}
    first, last = (ours | like[0], ours | like[-1]) if like else (ours, ours)
    chunks = [first | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(first | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    chunks.append(last | {"choices": [], "usage": body["usage"]})
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def whole(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [
            {"index": index, "id": f"call_{index}", "type": "function", "function": call}
            for index, call in enumerate(reply.calls)
        ]
    finish = "tool_calls" if reply.calls and reply.finish == "stop" else reply.finish
    return {
        "id": "chatcmpl-replay",
        "object": "chat.completion",
        "created": 0,
        "model": "replay",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        },
    }
