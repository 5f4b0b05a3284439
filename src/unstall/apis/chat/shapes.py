"""The types that our code relies on in Chat Completions' JSON. Other fields may hold anything."""

from typing import Annotated, Any

from msgspec import Meta, Struct


class Function(Struct):
    name: str | None = None
    input: str | None = None


class Tool(Function):
    """A tool, the choice of one, or a call to one."""

    index: int | None = None
    id: str | None = None
    function: Function | None = None
    custom: Function | None = None


class Part(Struct):
    type: str
    text: str = ""


class Detail(Struct):
    index: int | None = None


class Message(Struct):
    tool_calls: list[Tool] | None = None
    function_call: Function | None = None


class Delta(Message):
    content: str | list[Part] | None = None
    reasoning_content: str | dict[str, Any] | None = None
    reasoning_details: list[Detail] | None = None


class Choice(Struct):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    provider_specific_fields: dict[str, Any] | None = None
    usage: dict[str, Any] | None = None


class Reply(Struct):
    choices: list[Choice] | None = None
    usage: dict[str, Any] | None = None


class Request(Struct):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[Tool] | None = None
    functions: list[Function] | None = None
    tool_choice: str | Tool | None = None
    function_call: str | Function | None = None
