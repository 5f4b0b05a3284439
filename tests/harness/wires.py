"""The ways to hold a turn, behind one interface: each API, streamed and not.

`reply` builds what an upstream sends. `read` takes what the client got, and asserts that it is one well-formed reply.
"""

import itertools
import json
import re
from dataclasses import dataclass

from tests.harness.upstream import SSE, Reply, json_reply
from unstall.core import nudge

DONE = b"data: [DONE]\n\n"
NUDGES = (nudge.NUDGE, nudge.NEXT_STEP, nudge.FROM_SCRATCH, nudge.DRAFT, nudge.NUDGE_AS_INSTRUCTION)
PLAIN_NUDGE = nudge.NUDGE  # After reasoning, for the default request.
MESSAGE_STOP = {"type": "message_stop"}
USAGE = {"input_tokens": 10, "output_tokens": 5}
_ids = itertools.count(1)


@dataclass
class Seen:
    id: str
    text: str
    reasoning: str
    calls: list  # Of (name, arguments).
    cut: bool  # It ended for its cap.
    usage: tuple | None  # Input, output, total.
    unstall: dict | None


def events(body):
    """The data of each event of a stream, without `[DONE]`."""
    lines = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def event(data):
    name = f"event: {data['type']}\n" if str(data.get("type", "\n")).isprintable() else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def stream(*parts, **options):
    """A streamed reply of objects, raw bytes and the upstream's actions."""
    return Reply([event(part) if isinstance(part, dict) else part for part in parts], SSE, **options)


def chunk(finish=None, id="chatcmpl-1", choice=None, **delta):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish, **(choice or {})}]
    return {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices}


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)


class Chat:
    api, path, cap = "chat", "/v1/chat/completions", "max_tokens"
    history, keep_alive = "messages", b": keep-alive\n\n"

    def __init__(self, streamed):
        self.streamed = streamed

    def __repr__(self):
        return f"{self.api}-{'stream' if self.streamed else 'json'}"

    def request(self, prompt="What is 6 x 7?", *, tools=(), schema=None, ran=(), force=None, **extra):
        """`ran` is the last round of calls, as (name, arguments); their results end the history."""
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "stream": self.streamed}
        if ran:
            body["messages"].append({"role": "assistant", "content": None, "tool_calls": self._calls(ran)})
            body["messages"] += [
                {"role": "tool", "tool_call_id": f"call_{n}", "content": "ok"} for n in range(len(ran))
            ]
        if tools:
            body["tools"] = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in tools]
        if force:
            body["tool_choice"] = force if force == "required" else {"type": "function", "function": {"name": force}}
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
        return body | extra

    def added(self, retry, original):
        """The (role, text) of each message that a retry has beyond the original's."""
        assert retry["messages"][: len(original["messages"])] == original["messages"]
        return [(message["role"], message["content"]) for message in retry["messages"][len(original["messages"]) :]]

    def effort(self, body):
        return body.get("reasoning_effort")

    def _calls(self, calls):
        return [
            {"index": n, "id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for n, (name, arguments) in enumerate(calls)
        ]

    def reply(self, reasoning="", text="", *, calls=(), cut=False, usage=(10, 5), hidden=0, id=None, **top):
        id, finish = id or f"chatcmpl-{next(_ids)}", "length" if cut else "tool_calls" if calls else "stop"
        counts = usage and {
            "prompt_tokens": usage[0],
            "completion_tokens": usage[1],
            "total_tokens": sum(usage),
            "completion_tokens_details": {"reasoning_tokens": hidden},
        }
        if not self.streamed:
            message = {"role": "assistant", "content": text or None, "reasoning_content": reasoning or None}
            message |= {"tool_calls": self._calls(calls)} if calls else {}
            choices = [{"index": 0, "message": message, "finish_reason": finish}]
            body = {"id": id, "object": "chat.completion", "created": 1, "model": "m", "choices": choices}
            return json_reply(body | {"usage": counts} | top)
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{"reasoning_content": word} for word in _words(reasoning)]
        deltas += [{"content": word} for word in _words(text)]
        for call in self._calls(calls):
            deltas.append({"tool_calls": [{**call, "function": {**call["function"], "arguments": ""}}]})
            words = _words(call["function"]["arguments"])
            deltas += [{"tool_calls": [{"index": call["index"], "function": {"arguments": word}}]} for word in words]
        ending = [chunk(finish, id), *([{**chunk(id=id), "choices": [], "usage": counts}] if usage else [])]
        return stream(*(chunk(id=id, **delta) for delta in deltas), *ending, DONE)

    def read(self, response):
        assert response.status_code == 200
        chunks = events(response.content) if self.streamed else [response.json()]
        choices = [choice for data in chunks for choice in data["choices"] or ()]
        deltas = [choice.get("delta" if self.streamed else "message") or {} for choice in choices]
        (id,) = {data["id"] for data in chunks if data["id"]}
        (finish,) = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
        assert [delta["role"] for delta in deltas if "role" in delta] in ([], ["assistant"])
        usages = [data["usage"] for data in chunks if data.get("usage")]
        reports = [data["unstall"] for data in chunks if "unstall" in data]
        assert len(usages) <= 1 and len(reports) <= 1 and response.content.count(b"[DONE]") <= 1
        calls = {}
        for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
            name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
            calls[call["index"]] = (name, arguments + call["function"]["arguments"])
        text, reasoning = (
            "".join(delta[field] for delta in deltas if isinstance(delta.get(field), str))
            for field in ("content", "reasoning_content")
        )
        usage = tuple(usages[0][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")) if usages else None
        return Seen(id, text, reasoning, list(calls.values()), finish == "length", usage, next(iter(reports), None))


class Responses(Chat):
    api, path, cap = "responses", "/v1/responses", "max_output_tokens"
    history = "input"

    def request(self, prompt="What is 6 x 7?", *, tools=(), schema=None, ran=(), force=None, **extra):
        body = {"model": "m", "input": [{"role": "user", "content": prompt}], "stream": self.streamed}
        body["input"] += self._calls(ran, "old")
        body["input"] += [
            {"type": "function_call_output", "call_id": f"call_old_{n}", "output": "ok"} for n in range(len(ran))
        ]
        if tools:
            body["tools"] = [{"type": "function", "name": name, "parameters": {}} for name in tools]
        if force:
            body["tool_choice"] = force if force == "required" else {"type": "function", "name": force}
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "s", "schema": schema}}
        return body | extra

    def added(self, retry, original):
        assert retry["input"][: len(original["input"])] == original["input"]
        items = retry["input"][len(original["input"]) :]
        for item in items:  # llama.cpp takes no other form.
            assert item["type"] == "message"
            assert item["content"][0]["type"] == ("input_text" if item["role"] == "user" else "output_text")
        return [(item["role"], item["content"][0]["text"]) for item in items]

    def effort(self, body):
        return body.get("reasoning", {}).get("effort")

    def _calls(self, calls, id):
        return [
            {
                "type": "function_call",
                "id": f"fc_{id}_{n}",
                "call_id": f"call_{id}_{n}",
                "name": name,
                "arguments": args,
            }
            for n, (name, args) in enumerate(calls)
        ]

    def reply(self, reasoning="", text="", *, calls=(), cut=False, usage=(10, 5), hidden=0, id=None, **top):
        id, output = id or f"resp_{next(_ids)}", []
        if reasoning:
            content = [{"type": "reasoning_text", "text": reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{id}", "summary": [], "content": content})
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{id}", "role": "assistant", "status": "completed"}
            output.append(message | {"content": content})
        output += [call | {"status": "completed"} for call in self._calls(calls, id)]
        return self.reply_of(output, cut=cut, usage=usage, hidden=hidden, id=id, **top)

    def reply_of(self, output, *, cut=False, usage=(10, 5), hidden=0, id="resp_0", **top):
        opening = {"id": id, "object": "response", "created_at": 1, "model": "m", "status": "in_progress", "output": []}
        opening |= {key: top[key] for key in ("store", "instructions") if key in top}
        response = opening | {"status": "incomplete" if cut else "completed", "output": output}
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["usage"] = usage and {
            "input_tokens": usage[0],
            "output_tokens": usage[1],
            "total_tokens": sum(usage),
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": hidden},
        }
        response |= top
        if not self.streamed:
            return json_reply(response)
        parts = [{"type": f"response.{stage}", "response": opening} for stage in ("created", "in_progress")]
        parts += [part for index, item in enumerate(output) for part in item_events(index, item)]
        parts.append({"type": f"response.{response['status']}", "response": response})
        return stream(*(part | {"sequence_number": number} for number, part in enumerate(parts)))

    def read(self, response):
        assert response.status_code == 200
        final = self._read_stream(events(response.content)) if self.streamed else response.json()
        text, reasoning = (
            [part["text"] for item in final["output"] if item["type"] == kind for part in item.get("content") or ()]
            for kind in ("message", "reasoning")
        )
        calls = [(item["name"], item["arguments"]) for item in final["output"] if item["type"] == "function_call"]
        usage = final.get("usage") and tuple(final["usage"][f"{kind}_tokens"] for kind in ("input", "output", "total"))
        cut = final["status"] == "incomplete"
        return Seen(final["id"], "".join(text), "\n\n".join(reasoning), calls, cut, usage, final.get("unstall"))

    def _read_stream(self, parts):
        kinds = [part["type"] for part in parts]
        assert kinds[0] == "response.created" and kinds.count("response.created") == 1
        assert [kind for kind in kinds if kind in ("response.completed", "response.incomplete")] == kinds[-1:]
        assert len({part["response"]["id"] for part in parts if "response" in part}) == 1
        numbers = [part["sequence_number"] for part in parts if "sequence_number" in part]
        assert numbers == sorted(set(numbers))
        added = [part for part in parts if part["type"] == "response.output_item.added"]
        done = {part["output_index"]: part["item"] for part in parts if part["type"] == "response.output_item.done"}
        ids = [part["item"]["id"] for part in added]
        assert [part["output_index"] for part in added] == sorted(done) == list(range(len(set(ids))))
        assert kinds.count("response.output_item.done") == len(ids)
        assert all(ids[part["output_index"]] == part["item_id"] for part in parts if "item_id" in part)
        final = parts[-1]["response"]
        assert final["output"] == [done[index] for index in sorted(done)]
        assert [item["id"] for item in final["output"]] == ids
        said = "".join(part["delta"] for part in parts if part["type"] == "response.output_text.delta")
        listed = [part["text"] for item in final["output"] if item["type"] == "message" for part in item["content"]]
        assert said.strip() == "".join(listed).strip()
        return final


def item_events(index, item):
    place = {"item_id": item["id"], "output_index": index}
    blank = {key: type(item[key])() for key in ("content", "arguments") if key in item}
    yield {"type": "response.output_item.added", "output_index": index, "item": item | blank}
    for position, part in enumerate(item.get("content", ())):
        here, field = place | {"content_index": position}, "refusal" if part["type"] == "refusal" else "text"
        yield {"type": "response.content_part.added", **here, "part": part | {field: ""}}
        for word in _words(part[field]):
            yield {"type": f"response.{part['type']}.delta", **here, "delta": word, "logprobs": []}
        yield {"type": f"response.{part['type']}.done", **here, field: part[field], "logprobs": []}
        yield {"type": "response.content_part.done", **here, "part": part}
    if item["type"] == "function_call":
        for word in _words(item["arguments"]):
            yield {"type": "response.function_call_arguments.delta", **place, "delta": word}
        yield {"type": "response.function_call_arguments.done", **place, "arguments": item["arguments"]}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


class Messages(Chat):
    api, path, cap = "messages", "/v1/messages", "max_tokens"
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def request(self, prompt="What is 6 x 7?", *, tools=(), schema=None, ran=(), force=None, **extra):
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "stream": self.streamed}
        if ran:
            calls = self.calls(ran, "old")
            results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "ok"} for call in calls]
            calls = [call | {"input": json.loads(call["input"])} for call in calls]
            body["messages"] += [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
        if tools:
            body["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in tools]
        if force:
            body["tool_choice"] = {"type": "any"} if force == "required" else {"type": "tool", "name": force}
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if extra.get("tool_choice") == "none":
            extra["tool_choice"] = {"type": "none"}
        if "stop" in extra:
            extra["stop_sequences"] = extra.pop("stop")
        return body | extra

    def added(self, retry, original):
        added = super().added(retry, original)
        return [(role, said if isinstance(said, str) else said[-1]["text"]) for role, said in added]

    def effort(self, body):
        off = body.get("thinking") == {"type": "disabled"}
        return "none" if off else body.get("output_config", {}).get("effort")

    def calls(self, calls, id):
        return [
            {"type": "tool_use", "id": f"toolu_{id}_{n}", "name": name, "input": arguments}
            for n, (name, arguments) in enumerate(calls)
        ]

    def reply(self, reasoning="", text="", *, calls=(), cut=False, usage=(10, 5), hidden=0, id=None, **top):
        id = id or f"msg_{next(_ids)}"
        content = [{"type": "thinking", "thinking": reasoning, "signature": ""}] * bool(reasoning)
        content += [{"type": "text", "text": text}] * bool(text) + self.calls(calls, id)
        reason = "max_tokens" if cut else "tool_use" if calls else "end_turn"
        counts = usage and {"input_tokens": usage[0], "output_tokens": usage[1]}
        counts = counts and counts | {"output_tokens_details": {"thinking_tokens": hidden}}
        return self.reply_of(content, reason, usage=counts, id=id, **top)

    def reply_of(self, content, reason="end_turn", *, usage=USAGE, id="msg_0", ending=None, **top):
        """A call's input may be given as text. `ending` has further keys for `message_delta`, or the body."""
        message = {"id": id, "type": "message", "role": "assistant", "model": "m", "stop_sequence": None} | top
        if not self.streamed:
            content = [block | {"input": _object(block["input"])} if "input" in block else block for block in content]
            return json_reply(message | {"content": content, "stop_reason": reason, "usage": usage} | (ending or {}))
        inputs = {key: value for key, value in (usage or {}).items() if "input" in key}
        opening = message | {"content": [], "stop_reason": None, "usage": usage and inputs | {"output_tokens": 1}}
        outputs = usage and {key: value for key, value in usage.items() if key not in inputs}
        delta = {"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": None}, "usage": outputs}
        parts = [part for index, block in enumerate(content) for part in block_events(index, block)]
        return stream({"type": "message_start", "message": opening}, *parts, delta | (ending or {}), MESSAGE_STOP)

    def message(self, response):
        """The message that a client makes of the reply."""
        assert response.status_code == 200
        if not self.streamed:
            return response.json()
        parts = [part for part in events(response.content) if part["type"] != "ping"]
        kinds = [part["type"] for part in parts]
        names = [line[6:].strip().decode() for line in response.content.splitlines() if line.startswith(b"event:")]
        assert [name for name in names if name != "ping"] == kinds
        assert [kind for kind in kinds if not kind.startswith("content_block")] == [kinds[0], *kinds[-2:]]
        assert [kinds[0], *kinds[-2:]] == ["message_start", "message_delta", "message_stop"]
        content, still_open = [], set()
        for part in parts[1:-2]:
            index = part["index"]
            if part["type"] == "content_block_start":
                assert index == len(content)
                content.append(part["content_block"])
                still_open.add(index)
            elif part["type"] == "content_block_stop":
                still_open.remove(index)
            else:
                assert index in still_open
                ((field, piece),) = [(key, value) for key, value in part["delta"].items() if key != "type"]
                content[index][field] = content[index].get(field, "") + piece if isinstance(piece, str) else piece
        assert not still_open
        for block in content:
            if "partial_json" in block:
                block["input"] = _object(block.pop("partial_json"))
        opening, ending = parts[0]["message"], parts[-2]
        usage = ending["usage"] and (opening["usage"] or {}) | ending["usage"]
        return opening | ending | ending["delta"] | {"content": content, "usage": usage}

    def read(self, response):
        message = self.message(response)
        text, reasoning = (
            [block[kind] for block in message["content"] if block["type"] == kind] for kind in ("text", "thinking")
        )
        calls = [(b["name"], json.dumps(b["input"])) for b in message["content"] if b["type"] == "tool_use"]
        counts = message["usage"] and tuple(message["usage"].get(f"{kind}_tokens", 0) for kind in ("input", "output"))
        usage, cut = counts and (*counts, sum(counts)), message["stop_reason"] == "max_tokens"
        return Seen(message["id"], "".join(text), "\n\n".join(reasoning), calls, cut, usage, message.get("unstall"))


def _object(arguments):
    """Arguments that are no JSON stay text."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def thinking_delta(thinking):
    """More reasoning for the first block of a Messages reply."""
    return {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": thinking}}


def block_events(index, block):
    kind = block["type"]
    if kind == "thinking":
        blank = {"thinking": "", "signature": ""}
        deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(block["thinking"])]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    elif kind == "text":
        blank, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in _words(block["text"])]
    elif "input" in block:
        written = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
        blank, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": word} for word in _words(written)]
    else:
        blank, deltas = {}, []
    yield {"type": "content_block_start", "index": index, "content_block": block | blank}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


WIRES = tuple(api(streamed) for api in (Chat, Responses, Messages) for streamed in (True, False))
CHAT, CHAT_JSON, RESPONSES, RESPONSES_JSON, MESSAGES, MESSAGES_JSON = WIRES
OPENAI_WIRES = WIRES[:4]
