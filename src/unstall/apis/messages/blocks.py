"""Content blocks: how one adds up from its events, and what a signature on one means."""

from unstall.core.reader import Call
from unstall.wire import sse
from unstall.wire.json import Json, Text

THINKING = ("thinking", "redacted_thinking")
# Claude's signature has hundreds of characters, and binds the block to the conversation before it. vLLM's is 32 random
# digits, DeepSeek's is a UUID, and llama.cpp's is empty.
_BINDING_SIGNATURE_CHARS = 100


class Block:
    __slots__ = ("closed", "signature", "start", "text", "type")

    def __init__(self, start: Json) -> None:
        self.start, self.closed = start, False
        self.type: str = start["type"]
        self.text = Text()  # Its thinking, or its input.
        self.signature: str = start.get("signature") or ""

    @property
    def is_signed(self) -> bool:
        return is_signed({"type": self.type, "signature": self.signature})

    def whole(self) -> Json:
        """A block of thinking, as a client would send it back."""
        if self.type == "thinking":
            return {**self.start, "thinking": str(self.text), "signature": self.signature}
        return self.start

    def call(self) -> Call:
        return Call.of(self.start.get("name"), str(self.text) or self.start.get("input"))


def is_signed(block: Json) -> bool:
    """Whether the upstream will check this block against the conversation when it comes back."""
    return block.get("type") == "redacted_thinking" or len(str(block.get("signature"))) >= _BINDING_SIGNATURE_CHARS


def encode(*events: Json) -> bytes:
    """The SDKs go by an event's name, and throw if it has none."""
    return b"".join(sse.encode(event, event.get("type") or "") for event in events)


def start(index: int, block: Json) -> Json:
    return {"type": "content_block_start", "index": index, "content_block": block}


def text_delta(index: int, text: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": text}}


def stop(index: int) -> Json:
    return {"type": "content_block_stop", "index": index}
