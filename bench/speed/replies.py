"""Replies in the shapes that llama.cpp sends. A reply is a list of writes, and a write is a list of events."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from msgspec.json import encode

from bench.speed.history import MODEL, TOOLS
from bench.speed.words import identifier, tokens
from bench.speed.workloads import Workload

Writes = list[list[bytes]]
CREATED = 1_800_000_000
INPUT_TOKENS = 270


@dataclass(frozen=True)
class Speech:
    """What the model says, delta by delta."""

    reasoning: list[str]
    text: list[str]
    arguments: list[str]

    def __len__(self) -> int:
        return len(self.reasoning) + len(self.text) + len(self.arguments)


def speech(workload: Workload, rng: Random, stalled: bool = False) -> Speech:
    thoughts = tokens(rng, workload.thoughts, workload.thought_words)
    if workload.loops and stalled:  # The last 1,500 deltas go round.
        thoughts[-1500:] = thoughts[:30] * 50
    if stalled:  # A stop in mid-sentence would be taken for a server's cap, which has another ladder.
        thoughts[-1] += "" if workload.loops else "."
    # The first word is never blank, so that the turn commits at the same event with every seed.
    answers = [] if stalled else ["Well", *tokens(rng, workload.answers - 1)]
    if workload.shape == "inline":
        return Speech([], wrapped("<think>", thoughts, "</think>") + answers, [])
    if workload.shape == "call" and answers:
        return Speech(thoughts, [], wrapped('{"text":"', [json.dumps(word)[1:-1] for word in answers], '"}'))
    return Speech(thoughts, answers, [])


def wrapped(opening: str, deltas: list[str], closing: str) -> list[str]:
    return [opening + deltas[0], *deltas[1:-1], deltas[-1] + closing]


def reply(workload: Workload, rng: Random, said: Speech) -> Writes:
    return {"chat": chat, "responses": responses, "messages": messages}[workload.api](rng, said, workload.stream)


def chat(rng: Random, said: Speech, stream: bool) -> Writes:
    envelope = {"created": CREATED, "id": identifier(rng, "chatcmpl-"), "model": MODEL, "system_fingerprint": "b1-f5e6"}
    usage = {"completion_tokens": len(said), "prompt_tokens": INPUT_TOKENS, "total_tokens": INPUT_TOKENS + len(said)}
    call = {"id": identifier(rng, "call_"), "type": "function"}
    finish = "tool_calls" if said.arguments else "stop"
    if not stream:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(said.text)}
        if said.reasoning:
            message["reasoning_content"] = "".join(said.reasoning)
        if said.arguments:
            message["tool_calls"] = [{**call, "function": {"name": TOOLS[0], "arguments": "".join(said.arguments)}}]
        choice = {"finish_reason": finish, "index": 0, "message": message}
        return [[encode({"choices": [choice], **envelope, "object": "chat.completion", "usage": usage})]]

    def event(**fields: object) -> bytes:
        return b"data: %b\n\n" % encode({**fields, **envelope, "object": "chat.completion.chunk"})

    def chunk(finish_reason: str | None = None, **delta: object) -> bytes:
        return event(choices=[{"finish_reason": finish_reason, "index": 0, "delta": delta}])

    calls = [{**call, "function": {"name": TOOLS[0], "arguments": delta}} for delta in said.arguments[:1]]
    calls += [{"function": {"arguments": delta}} for delta in said.arguments[1:]]
    return [
        [chunk(role="assistant", content=None)],
        *([chunk(reasoning_content=delta)] for delta in said.reasoning),
        *([chunk(content=delta)] for delta in said.text),
        *([chunk(tool_calls=[{"index": 0, **delta}])] for delta in calls),
        [chunk(finish), event(choices=[], usage=usage), b"data: [DONE]\n\n"],
    ]


def responses(rng: Random, said: Speech, stream: bool) -> Writes:
    def event(kind: str, **fields: object) -> bytes:
        name = f"response.{kind}"
        return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))

    response = {"id": identifier(rng, "resp_"), "object": "response", "status": "in_progress"}
    writes = [[event("created", response=response), event("in_progress", response=response)]]
    output: list[dict[str, Any]] = []
    parts = {"reasoning_text": said.reasoning, "output_text": said.text, "function_call_arguments": said.arguments}
    for kind, deltas in parts.items():
        if not deltas:
            continue
        whole, index = "".join(deltas), len(output)
        item, empty = output_item(rng, kind, whole)
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        writes[-1].append(event("output_item.added", output_index=index, item=item | empty | {"status": "in_progress"}))
        if kind == "output_text":
            writes[-1].append(event("content_part.added", **place, part={"type": kind, "text": ""}))
        writes += [[event(f"{kind}.delta", **place, delta=delta)] for delta in deltas]
        if kind == "output_text":
            writes[-1].append(event("output_text.done", **place, text=whole))
            writes[-1].append(event("content_part.done", **place, part=item["content"][0]))
        writes[-1].append(event("output_item.done", output_index=index, item=item))
        output.append(item)

    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": len(said), "total_tokens": INPUT_TOKENS + len(said)}
    final = {**response, "created_at": CREATED, "status": "completed", "model": MODEL, "output": output, "usage": usage}
    return [*writes, [event("completed", response=final)]] if stream else [[encode(final)]]


def messages(rng: Random, said: Speech, stream: bool) -> Writes:
    def event(kind: str, **fields: object) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))

    message = {"id": identifier(rng, "chatcmpl-"), "type": "message", "role": "assistant", "model": MODEL}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": len(said)}
    opening: dict[str, Any] = {**message, "content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    writes = [[event("message_start", message=opening)]]
    call = {"type": "tool_use", "id": identifier(rng, "call_"), "name": TOOLS[0], "input": {}}
    content: list[dict[str, Any]] = []
    for block, kind, key, deltas in (
        ({"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking", said.reasoning),
        ({"type": "text", "text": ""}, "text_delta", "text", said.text),
        (call, "input_json_delta", "partial_json", said.arguments),
    ):
        if deltas:
            index, whole = len(content), "".join(deltas)
            writes[-1].append(event("content_block_start", index=index, content_block=block))
            writes += [[event("content_block_delta", index=index, delta={"type": kind, key: each})] for each in deltas]
            writes[-1].append(event("content_block_stop", index=index))
            content.append({**block, **({"input": json.loads(whole)} if block is call else {key: whole})})
    ending = {"stop_reason": "tool_use" if said.arguments else "end_turn", "stop_sequence": None}
    last = [event("message_delta", delta=ending, usage={"output_tokens": len(said)}), event("message_stop")]
    return [*writes, last] if stream else [[encode({**message, "content": content, **ending, "usage": usage})]]


def output_item(rng: Random, kind: str, whole: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The finished item, and the fields that are still empty when it is added."""
    if kind == "function_call_arguments":
        call = {"type": "function_call", "call_id": identifier(rng, "call_"), "name": TOOLS[0], "arguments": whole}
        return {"id": identifier(rng, "fc_"), **call, "status": "completed"}, {"arguments": ""}
    item: dict[str, Any]
    if kind == "reasoning_text":
        item = {"id": identifier(rng, "rs_"), "type": "reasoning", "summary": [], "encrypted_content": ""}
    else:
        item = {"id": identifier(rng, "msg_"), "type": "message", "role": "assistant"}
    return {**item, "content": [{"type": kind, "text": whole}], "status": "completed"}, {"content": []}
