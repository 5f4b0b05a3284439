"""Reading a Chat Completions reply. A whole message is read like one large delta."""

import re
from typing import Any

from unstall.apis.chat import shapes
from unstall.core.reader import HOLD, NEUTRAL, THOUGHT, Call, Reader
from unstall.wire.json import Json, Text, checked, dig

# Where upstreams put reasoning: as text, and as lists of blocks.
REASONING_TEXT = ("reasoning_content", "reasoning", "reasoning_text")
REASONING_FIELDS = frozenset(
    {*REASONING_TEXT, "reasoning_details", "thinking_blocks", "reasoning_items", "reasoning_opaque"}
)
# Fields that are no output. Any other field with a value is output that we do not know.
_METADATA = frozenset(
    {
        *("role", "name", "index", "channel", "token_id", "extra_content", "provider_specific_fields"),
        "metadata",  # Mistral
        "hidden_states",  # SGLang
    }
)
# Gateways rename errors, refusals and unknown finishes to `stop`. These native finishes really are one.
_CLEAN_STOP = re.compile(r"none|stop(_sequence)?|end_turn|eos(_token)?|completed?|")
# Under `provider_specific_fields`: LiteLLM has run tools itself, or Anthropic pauses after compacting.
_GATEWAY_OUTPUT = ("mcp_tool_calls", "mcp_call_results", "compaction_blocks")
# The keys under which a block of reasoning keeps its text, or further blocks.
_BLOCK_TEXT = ("text", "thinking", "summary")


class ChatReader(Reader):
    INPUT_TOKENS = "prompt_tokens"
    OUTPUT_TOKENS = "completion_tokens"

    def __init__(self) -> None:
        super().__init__()
        self.id: Any = None
        self.created: Any = None
        self.roles = 0  # How many deltas named the role.
        self.details = 0  # How many entries `reasoning_details` has.
        self._source = ""  # The field that reasoning is taken from: others often repeat its text.
        self._calls: dict[Any, tuple[str, Text, bool]] = {}

    def calls(self) -> list[Call]:
        return [Call(name, str(arguments), is_json) for name, arguments, is_json in self._calls.values()]

    def _body(self, data: Any) -> None:
        self._event(data, "message")

    def _event(self, data: Json, field: str = "delta") -> int:
        kind, data = NEUTRAL, checked(data, shapes.Reply)
        if not self.id:  # Azure's first chunk has an empty one.
            self.id, self.created = data.get("id"), data.get("created")
            self.fingerprint = data.get("system_fingerprint")
        if data.get("error") or data.get("object") == "error" or ("x_groq" in data and dig(data, "x_groq", "error")):
            self.problem = "error"
        if usage := data.get("usage"):
            self.usage, kind = dict(usage), HOLD
            self._note_server_tools()
        for choice in data.get("choices") or ():
            if choice.get("index"):
                self.problem = "several_choices"
            if (delta := choice.get(field)) and (shown := self._delta(delta)) > kind:
                kind = shown
            if choice.get("error"):
                self.problem = "error"
            elif choice.get("finish_reason"):
                self._finish(choice)
        return kind

    def _delta(self, delta: Json) -> int:
        kind = NEUTRAL
        for field, value in delta.items():
            if not value:
                continue
            if field == self._source and field in REASONING_TEXT and isinstance(value, str):
                kind = self._think(value)  # Nearly every delta; `_reason` would come to the same.
            elif field in REASONING_FIELDS:
                kind = self._reason(field, value)
            elif field == "content":
                kind = max(kind, self._parts(value, delta))
            elif field == "tool_calls":
                for call in value:
                    self._call(call)
            elif field == "function_call":
                self._call({"function": value})
            elif field == "refusal" or (field == "provider_specific_fields" and dig(value, "refusal")):
                self.problem = "refusal"
            elif field == "role":
                self.roles += 1
            elif field not in _METADATA or any(dig(value, key) for key in _GATEWAY_OUTPUT):
                self.output = "other_output"
        return kind

    def _reason(self, field: str, value: Any) -> int:
        self.thought = True
        if field == "reasoning_details":
            self.details = max(self.details, *((block.get("index") or 0) + 1 for block in value))
            if any(block.get("type") == "reasoning.server_tool_call" for block in value):  # OpenRouter ran a tool.
                self.output = "other_output"
        text = value if isinstance(value, str) else _block_text(value)
        if text and field != "reasoning_opaque":
            self._source = self._source or field
            if field == self._source:
                self._think(text)
        return THOUGHT

    def _parts(self, content: Any, delta: Json) -> int:
        if isinstance(content, str):
            flagged = "extra_content" in delta and dig(delta, "extra_content", "google", "thought")
            if flagged and not self.inline.inside and not content.lstrip().startswith("<thought"):
                return self._think(content)
            return self._content(content)
        kind = HOLD
        for part in content:
            if part["type"] == "thinking":
                kind = self._reason("content", [part])
            elif part["type"] == "text":
                kind = max(kind, self._content(part.get("text", "")))
            elif part["type"] == "refusal":
                self.problem = "refusal"
            else:
                self.output = "other_output"
        return kind

    def _call(self, call: Json) -> None:
        self.output = self.output or "tool_call"
        name, piece, is_json = call_of(call)
        key = call.get("index")
        if key is None:  # Whole messages and Gemini's streams have none: a name starts the next call.
            key = len(self._calls) - (not name)
        self._keeps = self._keeps or key not in self._calls
        known, arguments, was_json = self._calls.get(key, ("", Text(), True))
        arguments.add(piece)
        self._calls[key] = (known or name, arguments, was_json and is_json)
        self.size += len(piece) + len(name)

    def _finish(self, choice: Json) -> None:
        # LiteLLM moves an upstream's own keys there, and the finish that it has renamed.
        choice = {**(choice.get("provider_specific_fields") or {}), **choice}
        finish, native = choice["finish_reason"], str(choice.get("native_finish_reason")).lower()
        if "malformed" in f"{finish} {native}".lower() or finish in ("tool_calls", "function_call"):
            self._end("missing_call")
        elif finish == "length":
            self._end("cap")
        elif finish != "stop" or not _CLEAN_STOP.fullmatch(native):
            self.problem = "filter" if finish == "content_filter" else "unknown_finish"
        else:
            self._end("stop")
            # An integer here is the id of an end-of-turn token.
            matched = any(isinstance(choice.get(key), str) for key in ("stop_reason", "matched_stop"))
            if not self.output and (matched or native == "stop_sequence"):
                self.problem = "stop_string"


def call_of(call: Json) -> Call:
    if custom := call.get("custom"):
        return Call(custom.get("name") or "", custom.get("input") or "", is_json=False)
    return Call.of(dig(call, "function", "name"), dig(call, "function", "arguments"))


def _block_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_block_text, value))
    if isinstance(value, dict):
        return _block_text([value.get(key) for key in _BLOCK_TEXT])
    return value if isinstance(value, str) else ""
