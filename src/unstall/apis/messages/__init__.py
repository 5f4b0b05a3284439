"""Anthropic Messages."""

from unstall.apis.messages.answer import MessagesAnswer
from unstall.apis.messages.errors import error_body
from unstall.apis.messages.read import MessagesReader
from unstall.apis.messages.retry import MessagesRequest, MessagesSummary
from unstall.apis.messages.splice import PING, MessagesSplice
from unstall.core.api import Api

MESSAGES = Api(
    "messages",
    # Not any `/messages`: OpenAI's threads have one too.
    lambda path: path == "/messages" or path.endswith("/v1/messages"),
    MessagesSummary,
    MessagesRequest,
    MessagesReader,
    MessagesAnswer,
    MessagesSplice,
    error_body,
    exhausted_status=424,  # Claude Code answers a 400 with up to twelve requests, whatever `x-should-retry` says.
    keep_alive=PING,
)
