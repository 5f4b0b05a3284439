"""Chat Completions."""

from unstall.apis.chat.answer import ChatAnswer
from unstall.apis.chat.read import ChatReader
from unstall.apis.chat.retry import ChatRequest
from unstall.apis.chat.splice import ChatSplice
from unstall.apis.openai import error_body
from unstall.core.api import Api
from unstall.core.request import Summary

CHAT = Api(
    "chat",
    lambda path: path.endswith("/chat/completions"),
    Summary,
    ChatRequest,
    ChatReader,
    ChatAnswer,
    ChatSplice,
    error_body,
)
