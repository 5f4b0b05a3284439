"""An ordinary Chat Completions answer that is not streamed."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from unstall.core.glance import Answer, Output, Usage, text_output


class Function(Struct, gc=False):
    name: Annotated[str, Meta(min_length=1)]


class Call(Struct, gc=False):
    function: Function


class Message(Struct, gc=False, forbid_unknown_fields=True):
    role: str = ""
    content: str | None = None
    tool_calls: list[Call] | None = None
    reasoning: Raw = Raw()
    reasoning_content: Raw = Raw()
    refusal: None = None
    annotations: tuple[()] | None = None


class Choice(Struct, gc=False):
    finish_reason: Literal["stop", "tool_calls"]
    message: Message


class ChatAnswer(Answer):
    choices: tuple[Choice]
    usage: Usage | None = None

    def output(self) -> Output | None:
        message = self.choices[0].message
        return "tool_call" if message.tool_calls else text_output(message.content)
