"""Reading a Chat Completions reply. A whole message is read like one large delta."""

import re
from typing import Any

from unstall.apis.chat import shapes
from unstall.core.reader import HOLD, NEUTRAL, THOUGHT, Call, Ending, Reader, text_under
from unstall.wire import sse
from unstall.wire.json import Json, Text, checked, dig, loads

# Where upstreams put reasoning: as text, and as lists of blocks.
REASONING_TEXT = ("reasoning_content", "reasoning", "reasoning_text")
REASONING_FIELDS = frozenset(
    {*REASONING_TEXT, "reasoning_details", "thinking_blocks", "reasoning_items", "reasoning_opaque"}
)
# A field that we do not know is bookkeeping, unless it looks like media or a sign that a tool ran.
_LOOKS_LIKE_OUTPUT = re.compile(r"audio|image|video|media|file|attachment|annotation|citation|tool|call|search|execut")
# The same further down, where gateways keep their metadata: LiteLLM, Vercel, Anthropic's compaction.
_NESTED_OUTPUT = re.compile(r"mcp_|server_tool_use|SearchCalls|search_results|tool_results|compaction_blocks|^images$")
# Gateways rename errors, refusals and unknown finishes to `stop`. These native finishes really are one.
_CLEAN_STOP = re.compile(r"none|stop(_sequence)?|end_turn|eos(_token)?|completed?|")
_FINISHES: dict[str, Ending] = {
    "stop": "stop",
    "eos": "stop",  # Together
    "length": "cap",
    "model_length": "cap",  # Mistral
    "tool_calls": "missing_call",
    "function_call": "missing_call",
}
_BROKEN_OFF = frozenset({"error", "network_error", "abort", "insufficient_system_resource"})
# The keys under which a block of reasoning keeps its text, or further blocks.
_BLOCK_TEXT = ("text", "thinking", "summary")
_BLANK_BYTES = 16


class ChatReader(Reader):
    INPUT_TOKENS = "prompt_tokens"
    OUTPUT_TOKENS = "completion_tokens"
    THOUGHT_TEXT = text_under(*REASONING_TEXT)

    def __init__(self) -> None:
        super().__init__()
        self.envelope: Json = {}  # What every chunk repeats.
        self.roles = 0  # How many deltas named the role.
        self.details = 0  # How many entries `reasoning_details` has.
        self._source = ""  # The field that reasoning is taken from: others often repeat its text.
        self._calls: dict[Any, tuple[str, Text, bool]] = {}
        self._call_keys: dict[int | None, Any] = {}  # The latest call at each index.
        self._copy, self._copied_bytes = Text(), 0  # Content that so far only repeats the reasoning.

    def calls(self) -> list[Call]:
        return [Call(name, str(arguments), is_json) for name, arguments, is_json in self._calls.values()]

    def error_body(self, raw: bytes) -> None:
        """Groq answers 400 to a generation that failed its format or its call."""
        error = dig(loads(raw), "error") if b'"failed_generation"' in raw else None
        if isinstance(generated := dig(error, "failed_generation"), str):
            spent = not generated.strip() or "max completion tokens" in generated
            self._end("cap" if spent and dig(error, "code") == "json_validate_failed" else "broken_call")

    def cap_ending(self) -> bytes:
        choices = [{"index": 0, "delta": {}, "finish_reason": "length"}]
        return sse.encode({**self.envelope, "choices": choices}) + sse.encode(sse.DONE)

    def _body(self, data: Any) -> None:
        self._event(data, "message")
        if data.get("choices") and not (self.ending or self.problem):  # Snowflake leaves the finish out.
            self._end("stop")

    def _on_done(self) -> None:
        self.done = True
        if self.envelope.get("id") == "" and not (self.ending or self.problem):  # Snowflake's chunks have no id either.
            self._end("stop")

    def _event(self, data: Json, field: str = "delta") -> int:
        kind, data = NEUTRAL, checked(data, shapes.Reply)
        if not self.envelope.get("id"):  # Azure's first chunk has an empty one.
            self.envelope = {key: data[key] for key in ("id", "object", "created", "model") if key in data}
            self.fingerprint = data.get("system_fingerprint")
        if error := data.get("error") or ("x_groq" in data and dig(data, "x_groq", "error")):
            self._fail(error)
        elif data.get("object") == "error":
            self._fail(data)
        usage = data.get("usage")
        for choice in data.get("choices") or ():
            usage = usage or choice.get("usage")  # Moonshot
            if choice.get("index"):
                self.problem, self.broke_off = "several_choices", False
            if (delta := choice.get(field)) and (shown := self._delta(delta)) > kind:
                kind = shown
            if choice.get("error"):
                self._fail(choice["error"])
            elif (finish := choice.get("finish_reason")) and (self.problem != "error" or finish == "content_filter"):
                self._finish(choice)
                if data.get("citations") or data.get("search_results"):  # Perplexity has searched.
                    self.output = self.output or "other_output"
        if usage:
            self.usage, kind = usage, max(kind, HOLD)
            self._note_server_tools()
        return kind

    def _delta(self, delta: Json) -> int:
        kind = NEUTRAL
        for field, value in delta.items():
            if not value or field == "content":
                continue
            if field == self._source and field in REASONING_TEXT and isinstance(value, str):
                kind = self._think(value)  # Nearly every delta; `_reason` would come to the same.
            elif field in REASONING_FIELDS:
                kind = self._reason(field, value)
            elif field == "tool_calls":
                self.withholds = True  # Clients make a call even of a blank entry.
                for call in value:
                    self._call(call)
            elif field == "function_call":
                self._call({"function": value})
            elif field == "refusal" or (field == "provider_specific_fields" and dig(value, "refusal")):
                self.problem, self.broke_off = "refusal", False
            elif field == "role":
                self.roles += 1
            elif _is_output(field, value):
                self.output = "other_output"
        content = delta.get("content")  # Last, so that it can be compared with the reasoning.
        return max(kind, self._parts(content, delta)) if content else kind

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
            # Gemini also flags an answer as a thought, when that carries the thought's signature.
            google = dig(delta, "extra_content", "google") if "extra_content" in delta else None
            flagged = dig(google, "thought") and not (dig(google, "thought_signature") or "thought_signature" in delta)
            if flagged and not self.inline.inside and not content.lstrip().startswith("<thought"):
                return self._think(content)
            return HOLD if self._source and not self.output and self._is_copy(content) else self._content(content)
        kind = HOLD
        for part in content:
            if part["type"] in ("thinking", "reasoning"):  # Mistral, Databricks
                kind = self._reason("content", [part])
            elif part["type"] == "text":
                kind = max(kind, self._content(part.get("text", "")))
            elif part["type"] == "refusal":
                self.problem, self.broke_off = "refusal", False
            else:
                self.output = "other_output"
        return kind

    def _is_copy(self, content: str) -> bool:
        """Whether the content is still the reasoning over again, as some servers send it when the cap is spent."""
        piece = content.encode(errors="surrogatepass")
        uncopied = len(self._reasoning) - self._copied_bytes
        copies = (
            abs(uncopied - len(piece)) < _BLANK_BYTES and self._reasoning[self._copied_bytes :].strip() == piece.strip()
        )
        if copies and (self._copy or piece.strip()):
            self._copy.add(content)
            self.withholds, self._copied_bytes = True, len(self._reasoning)
            self.size += len(piece)
            return True
        self._say_copy()
        return False

    def _say_copy(self) -> None:
        if self._copy:
            copy, self._copy = str(self._copy), Text()
            self._content(copy)

    def _call(self, call: Json) -> None:
        name, piece, is_json = call_of(call)
        index, id = call.get("index"), call.get("id")
        if not (name or piece or id):  # Snowflake's blank `function_call`.
            return
        # Whole messages have no index, and Gemini gives all calls the same: a name with a new id starts the next call.
        key = self._call_keys.get(index)
        if key is None or (name and (index is None or (id and key[1] and id != key[1]))):
            key, self._keeps = (len(self._calls), id), True
            self._call_keys[index] = key
        known, arguments, was_json = self._calls.get(key, ("", Text(), True))
        arguments.add(piece)
        self._calls[key] = (known or name, arguments, was_json and is_json)
        self.size += len(piece) + len(name)
        if name:
            self.output = self.output or "tool_call"
        self.withholds = True  # Until it has a name, which commits.

    def _finish(self, choice: Json) -> None:
        # LiteLLM moves an upstream's own keys there, and the finish that it has renamed.
        choice = {**(choice.get("provider_specific_fields") or {}), **choice}
        finish, native = choice["finish_reason"], str(choice.get("native_finish_reason")).lower()
        ending = _FINISHES.get(finish)
        if "malformed" in f"{finish} {native}".lower():
            self._end("broken_call")
        elif ending is None or (ending == "stop" and not _CLEAN_STOP.fullmatch(native)):
            self.problem = "filter" if finish == "content_filter" else "unknown_finish"
            self.broke_off = finish in _BROKEN_OFF or (ending == "stop" and native in _BROKEN_OFF)
        else:
            self._end("broken_call" if self._calls and ending != "cap" and not self.output else ending)
            # An integer here is the id of an end-of-turn token.
            matched = any(isinstance(choice.get(key), str) for key in ("stop_reason", "matched_stop"))
            if ending == "stop" and not self.output and (matched or native == "stop_sequence"):
                self.problem = "stop_string"

    def _end(self, ending: Ending) -> None:
        if ending != "cap":
            self._say_copy()
        super()._end(ending)


def _is_output(field: str, value: Any) -> bool:
    return _has_value(value) if _LOOKS_LIKE_OUTPUT.search(field.lower()) else _nests_output(value)


def _nests_output(value: Any) -> bool:
    return isinstance(value, dict) and any(
        _has_value(each) if _NESTED_OUTPUT.search(key) else _nests_output(each) for key, each in value.items()
    )


def _has_value(value: Any) -> bool:
    """Snowflake sends objects whose every field is blank."""
    return any(map(_has_value, value.values())) if isinstance(value, dict) else bool(value)


def call_of(call: Json) -> Call:
    if _has_value(custom := call.get("custom") or {}):
        return Call(custom.get("name") or "", custom.get("input") or "", is_json=False)
    return Call.of(dig(call, "function", "name"), dig(call, "function", "arguments"))


def _block_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_block_text, value))
    if isinstance(value, dict):
        return _block_text([value.get(key) for key in _BLOCK_TEXT])
    return value if isinstance(value, str) else ""
