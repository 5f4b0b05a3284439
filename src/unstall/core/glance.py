"""Recognises the commonest reply that is not streamed, an ordinary answer, which needs no `Turn`."""

from abc import abstractmethod
from typing import Literal

import msgspec

from unstall.core.think import may_be_markup

type Output = Literal["text", "tool_call"]


class Answer(msgspec.Struct, gc=False):
    """The strict shape of an API's ordinary answer. Whatever does not fit it is for the API's reader to judge."""

    @abstractmethod
    def output(self) -> Output | None:
        """What the reader would find, or None if that is not plain to see."""

    @classmethod
    def in_body(cls, body: bytes) -> Output | None:
        try:
            return msgspec.json.decode(body, type=cls).output()
        except ValueError, RecursionError:
            return None


class Usage(msgspec.Struct, gc=False):
    """With no count of tools that the upstream ran."""

    server_tool_use: None = None
    server_tool_use_details: None = None


def text_output(text: str | None) -> Output | None:
    return None if may_be_markup(text or "") else "text"
