"""The types that our code relies on in Messages' JSON. Other fields may hold anything."""

from typing import Annotated, Any

from msgspec import Meta, Struct


class Block(Struct):
    """A content block, or a delta of one."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None


class Ending(Struct):
    stop_reason: str | None = None


class Reply(Ending):
    content: list[Block] | None = None
    usage: dict[str, Any] | None = None


class Event(Struct):
    type: str | None = None


class MessageStart(Struct):
    message: Reply


class BlockStop(Struct):
    index: int


class BlockStart(BlockStop):
    content_block: Block


class BlockDelta(BlockStop):
    delta: Block


class MessageDelta(Struct):
    delta: Ending
    usage: dict[str, Any] | None = None


EVENTS: dict[str, type[Struct]] = {
    "message_start": MessageStart,
    "content_block_start": BlockStart,
    "content_block_delta": BlockDelta,
    "content_block_stop": BlockStop,
    "message_delta": MessageDelta,
}


class Message(Struct):
    role: str
    content: str | list[dict[str, Any]] = ""


class Tool(Struct):
    """A tool, or the choice of one."""

    type: str | None = None
    name: str | None = None


class Request(Struct):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Tool] | None = None
    tool_choice: Tool | None = None
    thinking: dict[str, Any] | None = None
