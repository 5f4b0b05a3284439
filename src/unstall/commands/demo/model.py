"""The scripted upstream. It only thinks, unless it is handed its own reasoning back."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from unstall.wire import sse
from unstall.wire.json import Json

QUESTION = "A shelf holds 17 boxes of 24 pens. How many pens is that?"
THOUGHT = "17 x 24 = 17 x 20 + 17 x 4 = 340 + 68 = 408."
ANSWER = "408 pens."

app = FastAPI(openapi_url=None)


@app.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    field, text = ("content", ANSWER) if await _is_retry(request) else ("reasoning_content", THOUGHT)
    head = {"id": "chatcmpl-demo", "created": 0, "model": "scripted"}
    usage = _usage("prompt", "completion", text)
    if not (await request.json()).get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": None, field: text}, "finish_reason": "stop"}
        return JSONResponse({**head, "object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [{"role": "assistant"}, *({field: word} for word in _words(text)), {}]
    choices = [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"} for delta in deltas]
    chunks: list[Json] = [{**head, "object": "chat.completion.chunk", "choices": [choice]} for choice in choices]
    chunks[-1]["usage"] = usage
    return _stream([*chunks, sse.DONE])


@app.post("/v1/responses")
async def responses(request: Request) -> Response:
    item: Json
    if await _is_retry(request):
        text, kind, item = ANSWER, "output_text", {"type": "message", "id": "msg_demo", "role": "assistant"}
    else:
        text, kind, item = THOUGHT, "reasoning_text", {"type": "reasoning", "id": "rs_demo", "summary": []}
    part = {"type": kind, "text": text}
    whole = {**item, "status": "completed", "content": [part]}
    head = {"id": "resp_demo", "object": "response", "created_at": 0, "model": "scripted"}
    response = {**head, "status": "completed", "output": [whole], "usage": _usage("input", "output", text)}
    if not (await request.json()).get("stream"):
        return JSONResponse(response)
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events: list[Json] = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
        {"type": "response.content_part.added", **place, "part": {**part, "text": ""}},
        *({"type": f"response.{kind}.delta", **place, "delta": word} for word in _words(text)),
        {"type": "response.output_item.done", "output_index": 0, "item": whole},
        {"type": "response.completed", "response": response},
    ]
    return _stream([{**event, "sequence_number": number} for number, event in enumerate(events)])


@app.post("/v1/messages")
async def messages(request: Request) -> Response:
    kind, text = ("text", ANSWER) if await _is_retry(request) else ("thinking", THOUGHT)
    block = {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})
    head = {"id": "msg_demo", "type": "message", "role": "assistant", "model": "scripted"}
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    usage = {"input_tokens": len(_words(QUESTION)), "output_tokens": len(_words(text))}
    if not (await request.json()).get("stream"):
        return JSONResponse({**head, "content": [block], **ending, "usage": usage})
    deltas = [{"type": f"{kind}_delta", kind: word} for word in _words(text)]
    events: list[Json] = [
        {"type": "message_start", "message": {**head, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {**block, kind: ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    ]
    return _stream(events)


async def _is_retry(request: Request) -> bool:
    return THOUGHT.encode() in await request.body()


def _words(text: str) -> list[str]:
    first, *others = text.split(" ")
    return [first, *(f" {word}" for word in others)]


def _usage(taken: str, made: str, text: str) -> Json:
    counts = len(_words(QUESTION)), len(_words(text))
    return {f"{taken}_tokens": counts[0], f"{made}_tokens": counts[1], "total_tokens": sum(counts)}


def _stream(events: list[Json]) -> Response:
    async def paced() -> AsyncIterator[bytes]:
        for event in events:
            await asyncio.sleep(0.02)
            yield sse.encode(event, event.get("type", ""))

    return StreamingResponse(paced(), media_type="text/event-stream")
