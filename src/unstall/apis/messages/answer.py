"""An ordinary Messages answer that is not streamed."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from unstall.core.glance import Answer, Output, Usage, text_output


class Thinking(Struct, gc=False, tag="thinking"):
    pass


class Text(Struct, gc=False, tag="text"):
    text: str


class Call(Struct, gc=False, tag="tool_use"):
    name: Annotated[str, Meta(min_length=1)]


class MessagesAnswer(Answer):
    stop_reason: Literal["end_turn", "tool_use"]
    content: list[Thinking | Text | Call]
    usage: Usage | None = None

    def output(self) -> Output | None:
        for block in self.content:
            if not isinstance(block, Thinking):
                return "tool_call" if isinstance(block, Call) else text_output(block.text)
        return None
