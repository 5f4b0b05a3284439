"""The two APIs, each as the parts that the shared logic needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from unstall.apis.chat.read import ChatReading
from unstall.apis.chat.retry import ChatRequest
from unstall.apis.chat.splice import ChatSplice
from unstall.apis.responses.read import ResponsesReading
from unstall.apis.responses.retry import ResponsesRequest
from unstall.apis.responses.splice import ResponsesSplice
from unstall.core.reading import Reading
from unstall.core.request import Request
from unstall.core.splice import Splice


class Api(NamedTuple):
    name: str
    path: str
    reading: type[Reading]
    request: type[Request]
    splice: Callable[[Any, list[bytes], bool], Splice]


CHAT = Api("chat", "/chat/completions", ChatReading, ChatRequest, ChatSplice)
RESPONSES = Api("responses", "/responses", ResponsesReading, ResponsesRequest, ResponsesSplice)
APIS = (CHAT, RESPONSES)
