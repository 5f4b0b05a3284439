"""An ordinary Responses answer that is not streamed."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from unstall.core.glance import Answer, Output, Usage, text_output


class Part(Struct, gc=False):
    type: Literal["output_text"]
    text: str


class Reasoning(Struct, gc=False, tag="reasoning"):
    pass


class Message(Struct, gc=False, tag="message"):
    content: tuple[Part]


class Call(Struct, gc=False, tag="function_call"):
    name: Annotated[str, Meta(min_length=1)]


class ResponsesAnswer(Answer, rename={"items": "output"}):
    status: Literal["completed"]
    items: list[Reasoning | Message | Call]
    usage: Usage | None = None

    def output(self) -> Output | None:
        for item in self.items:
            if not isinstance(item, Reasoning):
                return "tool_call" if isinstance(item, Call) else text_output(item.content[0].text)
        return None
