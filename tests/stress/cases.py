"""Turns a fuzzer's bytes into a request and its replies: well-formed ones in many dialects, which are then damaged."""

import copy
import json
from dataclasses import dataclass

from tests.harness.upstream import Reply, refusal
from tests.harness.wires import WIRES, event, events

ANSWER = '{"a": 42}'
THOUGHTS = ("Let me see.", "", "a \ud83d b <|im_end|> </think>", "loop " * 80)
# Pairs of content, and what of it is visible.
CONTENTS = (
    ("", ""),
    (ANSWER, ANSWER),
    ("\n ", ""),
    ("<think>in line</think>\n", ""),
    (" <thought>never closed </th", ""),
    (f"<think>in line</think> {ANSWER}", ANSWER),
    ("<thin", "<thin"),
    ('<tool_call>{"name": "run"}', '<tool_call>{"name": "run"}'),
)
CALLS = ((), (), (), [("run", '{"a": 2}')], [("run", '{"a": 1}'), ("read", "")], [("run", '{"a": ')])
REQUESTS = (
    {},
    {"tools": ["run", "read"]},
    {"tools": ["run"], "ran": [("run", '{"a": 1}')]},
    {"tools": ["run"], "force": "run"},
    {"schema": {"type": "object", "required": ["a"]}},
    {"max_tokens": 100, "max_output_tokens": 100},
    {"store": True, "instructions": "Be brief."},
    {"previous_response_id": "resp_0", "input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
    {"thinking": {"type": "enabled"}, "reasoning": {"enabled": True}, "chat_template_kwargs": {"thinking": True}},
)
POLICIES = (
    {},
    {"stream_mode": "buffer"},
    {"mode": "observe"},
    {"on_exhausted": "error"},
    {"on_exhausted": "error", "stream_mode": "buffer", "max_retries": 0},
    {"steps_after_stop": "prefill, resend", "steps_after_cap": "raise_cap, fallback", "fallback_model": "f"},
    {"recover_empty": True, "silent_after_tools": "run", "carry_in": "user", "carry_chars": 9},
    {"max_held_bytes": 25_000},
    {"max_event_bytes": 300},
)
REFUSALS = (
    "No such effort",
    "context length exceeded",
    "reasoning_content is missing",
    "Item 'rs_1' of type 'reasoning' was provided without its required following item.",
)
_DEEP = "(nested)"  # Becomes as many levels as just parse, and may then be too many to write.
_ODD = (None, 0, -1, 1, True, 1e308, 2**70, "", " ", "x", "\n", "\ud83d", [], {}, [None], [{}], [[]], {"a": 1}, _DEEP)
_WORDS = """
    id type index role content text delta message choices finish_reason usage error item item_id output output_index
    content_index summary_index part response status store sequence_number summary encrypted_content signature format
    reasoning reasoning_content reasoning_details thinking thinking_blocks refusal tool_calls function function_call
    custom name arguments call_id stop length content_filter completed incomplete failed output_text reasoning_text
    summary_text custom_tool_call web_search_call provider_specific_fields extra_content tools tool_choice messages
    input instructions assistant tool required total_tokens response.created response.completed response.failed
    response.output_item.added response.output_item.done response.output_text.delta response.refusal.delta
    response.reasoning_summary_text.delta response.reasoning_summary_part.added response.unknown
    message_start message_delta message_stop content_block content_block_start content_block_delta content_block_stop
    stop_reason end_turn max_tokens tool_use pause_turn redacted_thinking thinking_delta text_delta signature_delta
    input_json_delta partial_json tool_result system output_config context_management model claude
""".split()  # noqa: SIM905
_DIALECTS = (
    lambda text: {"reasoning_content": text},
    lambda text: {"reasoning": text, "reasoning_details": [{"type": "reasoning.text", "text": text, "index": 0}]},
    lambda text: {"reasoning_content": text, "thinking_blocks": [{"thinking": text, "signature": "s"}]},
)


class Choices:
    """Reads decisions from bytes. Zero, which is also what follows the last byte, is always the plainest."""

    def __init__(self, data):
        self._data = iter(data)

    def below(self, count):
        return (next(self._data, 0) + (next(self._data, 0) << 8 if count > 256 else 0)) % count

    def pick(self, options):
        return options[self.below(len(options))]

    def one_in(self, count):
        return self.below(count) == count - 1

    def raw(self):
        return bytes(self.below(256) for _ in range(self.below(16)))


@dataclass
class Scripted:
    reply: Reply
    visible: str = ""
    calls: tuple = ()
    breaks: bool = False  # The connection breaks after these bytes.


class Case:
    def __init__(self, data):
        self._choices = choices = Choices(data)
        self.wire, self.policy = choices.pick(WIRES), choices.pick(POLICIES)
        self.piece = choices.pick((2**20, 400, 97, 13))  # The size of a read.
        self.quiet = choices.one_in(3)  # A keep-alive is due before every read.
        self.damaged = False
        self._may_damage = not choices.one_in(3)
        request = self.wire.request(**copy.deepcopy(choices.pick(REQUESTS)))
        if self._may_damage and choices.one_in(4):
            self._mutate(request)
        self.body = self._nested(json.dumps(request).encode())
        self._count = 0

    def next_reply(self, instructions):
        choices, self._count = self._choices, self._count + 1
        if choices.one_in(10):
            return Scripted(refusal(choices.pick(REFUSALS), choices.pick((400, 400, 422, 500))))
        stalls = self._count == 1 and not choices.one_in(4)  # Or most cases would never come to a retry.
        content, visible = choices.pick([pair for pair in CONTENTS if not (stalls and pair[1])])
        calls = () if stalls else choices.pick(CALLS)
        options = {"cut": choices.one_in(4), "usage": choices.pick(((10, 5), None, (10, 100)))}
        options |= {"id": choices.pick((f"id{self._count}", "id1")), "instructions": instructions}
        reply = self.wire.reply(choices.pick(THOUGHTS), content, calls=calls, **options)
        parts = events(reply.body) if self.wire.streamed else [json.loads(reply.body)]
        self._in_dialect(parts)
        for _ in range(choices.pick((0, 0, 1, 1, 2, 5)) * self._may_damage):
            self._damage(parts)
        scripted = Scripted(Reply([body := self._encoded(parts)], reply.kind), visible, calls)
        if self._may_damage and choices.one_in(8):
            self.damaged, at, scripted.breaks = True, choices.below(len(body) + 1), choices.one_in(2)
            scripted.reply.pieces = [body[:at], choices.raw(), choices.pick((b"", body[at:]))]
        return scripted

    def _in_dialect(self, parts):
        dialect = self._choices.pick(_DIALECTS)
        deltas = [choice.get("delta") or choice.get("message") for part in parts for choice in part.get("choices", ())]
        for delta in filter(None, deltas):
            if delta.get("reasoning_content"):
                delta.update(dialect(delta.pop("reasoning_content")))
        if self.wire.streamed and self._choices.one_in(3):
            _in_fewer_events(parts)

    def _encoded(self, parts):
        if not self.wire.streamed:
            return self._choices.pick((b"", b"\n" * 20)) + self._nested(json.dumps(parts[0] if parts else []).encode())
        comment = self._choices.pick((b"", b": ping\n\n"))
        body = comment.join(map(event, parts))
        body += b"data: [DONE]\n\n" * (self.wire.api == "chat")
        return self._nested(body).replace(b"\n", self._choices.pick((b"\n", b"\r\n", b"\r")))

    def _nested(self, data):
        if (marker := json.dumps(_DEEP).encode()) not in data:
            return data
        depth = 880 + self._choices.below(120)
        return data.replace(marker, b"[" * depth + b"]" * depth)

    def _damage(self, parts):
        if parts:
            self.damaged, choices = True, self._choices
            at, action = choices.below(len(parts)), choices.below(8)
            if action < 5:
                self._mutate(parts[at])
            elif action == 5:
                del parts[at]
            else:
                part = parts.pop(at) if action == 6 else copy.deepcopy(parts[at])
                parts.insert(choices.below(len(parts) + 1), part)

    def _mutate(self, value):
        self.damaged, choices = True, self._choices
        holder = choices.pick(list(_objects(value)))
        key = choices.pick(_WORDS if choices.one_in(3) or not holder else list(holder))
        if choices.one_in(5):
            holder.pop(key, None)
        else:
            holder[key] = copy.deepcopy(choices.pick(_WORDS if choices.one_in(4) else _ODD))


def _in_fewer_events(parts):
    """Chat: the finish shares a chunk with the last delta. Responses: as llama.cpp, without sequence numbers."""
    for at, part in enumerate(parts):
        part.pop("sequence_number", None)
        if part.get("choices") and part["choices"][0]["finish_reason"]:
            part["choices"][0]["delta"] = parts.pop(at - 1)["choices"][0]["delta"]
            return


def _objects(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _objects(each)
