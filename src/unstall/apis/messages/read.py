"""Reading a Messages reply. A whole body is read like a `message_start` that has everything in it."""

import re
from typing import Any

from unstall.apis.messages import blocks, shapes
from unstall.apis.messages.blocks import THINKING, Block
from unstall.core.reader import HOLD, NEUTRAL, START, THOUGHT, Call, Ending, Reader, count, text_under
from unstall.wire.json import Json, Malformed, checked, dig

INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_ENDINGS: dict[str, Ending] = {"end_turn": "stop", "max_tokens": "cap", "tool_use": "missing_call"}
_ENDINGS_OF_OUTPUT = ("stop_sequence", "pause_turn")  # As good as `end_turn`, but never a stall.
_PROBLEMS = {"refusal": "refusal", "stop_sequence": "stop_string"}
# What gives Claude away before its first signature. A gateway may have renamed the model or the reply.
_CLAUDE_MODEL = re.compile(r"claude|anthropic", re.IGNORECASE)
_CLAUDE_ID = re.compile(r"msg_(bdrk_|vrtx_)?01[0-9A-Za-z]{22}")
# Open models are named after Claude too: those distilled from it, and those renamed so that Claude Code takes them.
_OPEN_MODEL = re.compile(r"distill|gguf|qwen|gemma|llama|glm|deepseek|kimi|minimax|gpt-oss", re.IGNORECASE)
_LLAMA_CPP_ID = re.compile(r"chatcmpl-[0-9A-Za-z]{32}")


class MessagesReader(Reader):
    INPUT_TOKENS = "input_tokens"
    OUTPUT_TOKENS = "output_tokens"
    THOUGHT_TEXT = text_under("thinking")

    def __init__(self) -> None:
        super().__init__()
        self.message: Json = {}  # As `message_start` gave it.
        self.blocks: dict[int, Block] = {}
        self.signs = False  # The upstream signs its thinking, and refuses a block that comes back unsigned.
        self.is_whole = False  # It came as one body, and not as events.
        self._thinks_in: Block | None = None
        self._has_closed = False  # A `message_delta` has come.

    @property
    def thinking(self) -> dict[int, Block]:
        return {index: block for index, block in self.blocks.items() if block.type in THINKING}

    @property
    def is_in_mid_thought(self) -> bool:
        return any(not (block.closed or block.is_signed) for block in self.thinking.values())

    def calls(self) -> list[Call]:
        return [block.call() for block in self.blocks.values() if block.type == "tool_use"]

    def reasoning(self) -> str:
        """Claude takes its own thinking, sent back as text, for an attempt to extract it, and refuses."""
        thoughts = [*(str(block.text) for block in self.thinking.values()), super().reasoning()]
        return "" if self.signs else "\n\n".join(filter(None, thoughts))

    @property
    def thinks_aloud(self) -> bool:
        return bool(self._latest_thought()) and not self.signs  # Claude shows only a summary.

    def tokens(self) -> tuple[int, int]:
        return sum(count(dig(self.usage, key)) for key in INPUT_COUNTS), super().tokens()[1]

    def cap_ending(self) -> bytes:
        # Clients throw on a `message_delta` without usage, and the upstream has not said how much it wrote.
        usage = {"output_tokens": count(dig(self.message, "usage", "output_tokens"))}
        return blocks.encode(
            *(blocks.stop(index) for index, block in self.blocks.items() if not block.closed),
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_sequence": None}, "usage": usage},
            {"type": "message_stop"},
        )

    def _latest_thought(self) -> bytearray:
        return self._thinks_in.text if self._thinks_in else super()._latest_thought()

    def _body(self, data: Any) -> None:
        self.is_whole = True
        if checked(data, shapes.Reply).get("error"):
            return self._fail(data["error"])
        self._open(data)
        self._close(data.get("stop_reason"), data.get("usage"))
        self._on_done()

    def _on_done(self) -> None:
        self.done = True
        if self._has_closed and not (self.ending or self.problem):  # vLLM's abort has a null reason.
            self.problem = "unknown_finish"

    def _event(self, data: Json) -> int:
        kind = data.get("type")
        checked(data, shapes.EVENTS.get(str(kind), shapes.Event))
        if kind == "content_block_delta":
            return self._delta(self._block(data), data["delta"])
        if kind == "content_block_start":
            return self._start(data["index"], data["content_block"])
        if kind == "content_block_stop":
            self._block(data).closed = True
            return HOLD if self.inline.inside else NEUTRAL  # A think tag is still to be closed in that block.
        if kind == "message_start":
            self._open(data["message"])
            return START
        if kind == "message_delta":
            self._close(data["delta"].get("stop_reason"), data.get("usage"))
            return HOLD
        if kind == "message_stop":
            self._on_done()
        elif kind == "error" or data.get("error"):
            self._fail(data.get("error") or data)
        return NEUTRAL

    def _open(self, message: Json) -> None:
        if self.message:
            raise Malformed("a second message_start")
        self.message, self._keeps = message, True
        self.signs = _is_claude(str(message.get("id")), str(message.get("model")))
        for index, block in enumerate(message.get("content") or ()):
            self._start(index, block)
            self.blocks[index].closed = True

    def _block(self, data: Json) -> Block:
        if block := self.blocks.get(data["index"]):
            return block
        raise Malformed("a block that has not started")

    def _start(self, index: int, start: Json) -> int:
        if index in self.blocks or not self.message:
            raise Malformed("a block out of order")
        block = self.blocks[index] = Block(start)
        self._keeps = True
        if block.type in THINKING:
            self.signs |= block.is_signed
            return self._think_in(block, start.get("thinking") or "")
        if block.type == "text":
            return self._content(start.get("text") or "")
        if block.type != "tool_use":
            self.output = "other_output"
            if block.type == "compaction":  # In a retry, this summary could keep the nudge for good.
                self.problem = "compaction"
        elif start.get("name"):
            self.output = self.output or "tool_call"
        else:
            self.withholds = True
        return HOLD

    def _delta(self, block: Block, delta: Json) -> int:
        match delta["type"]:
            case "thinking_delta":
                return self._think_in(block, delta.get("thinking") or "")
            case "text_delta":
                return self._content(delta.get("text") or "")
            case "signature_delta":
                block.signature = delta.get("signature") or block.signature  # It replaces, as in the SDKs.
                self.signs |= block.is_signed
                self._keeps = True
                return NEUTRAL  # llama.cpp sends it after the text, which may be blank and held.
            case "input_json_delta":
                block.text.add(piece := delta.get("partial_json") or "")
                self.size += len(piece)
            case _ if block.type not in THINKING and delta["type"] != "citations_delta":
                self.output = "other_output"
        return HOLD

    def _think_in(self, block: Block, piece: str) -> int:
        self.thought, self._thinks_in = True, block
        block.text.add(piece)
        self.size += len(piece)
        return THOUGHT

    def _close(self, reason: str | None, usage: Json | None) -> None:
        self._has_closed = True
        if usage:  # Its counts replace those of `message_start`.
            given = {key: value for key, value in usage.items() if value is not None}
            self.usage = {**(self.usage or self.message.get("usage") or {}), **given}
            self._note_server_tools()
        if ending := _ENDINGS.get(reason or "") or ("stop" if reason in _ENDINGS_OF_OUTPUT and self.output else None):
            self._end("broken_call" if ending != "cap" and not self.output and self.calls() else ending)
        elif reason:
            self.problem = _PROBLEMS.get(reason, "unknown_finish")


def _is_claude(id: str, model: str) -> bool:
    by_name = _CLAUDE_MODEL.search(model) and not (_OPEN_MODEL.search(model) or _LLAMA_CPP_ID.fullmatch(id))
    return bool(by_name or _CLAUDE_ID.match(id))
