"""The types that our code relies on in Responses' JSON. Other fields may hold anything."""

from typing import Any

from msgspec import Struct


class Part(Struct):
    type: str
    text: str | None = None


class Item(Struct):
    type: str
    id: str | None = None
    content: list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None


class Response(Struct):
    output: list[Item] | None = None
    usage: dict[str, Any] | None = None


class Event(Struct, kw_only=True):
    type: str | None = None
    item_id: str | None = None
    content_index: int | None = None
    summary_index: int | None = None


class DeltaEvent(Event):
    delta: str


class TextEvent(Event):
    text: str | None = None


class PartEvent(Event):
    part: Part


class ItemEvent(Event):
    item: Item


class ResponseEvent(Event):
    response: Response


class Tool(Struct):
    name: str | None = None
    tools: list[Tool] | None = None  # Of a namespace.


class ToolUpdate(Struct):
    add: list[Tool] | None = None
    replace: list[Tool] | None = None


class InputItem(Struct):
    id: str | None = None
    call_id: str | None = None
    tools: list[Tool] | ToolUpdate | None = None


class Request(Struct):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Tool] | None = None
    tool_choice: str | Tool | None = None
