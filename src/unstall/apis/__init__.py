"""One folder for each API, which says how it is read, asked again and spliced."""

from unstall.apis.chat import CHAT
from unstall.apis.messages import MESSAGES
from unstall.apis.responses import RESPONSES

__all__ = ["APIS", "CHAT", "MESSAGES"]

APIS = (CHAT, RESPONSES, MESSAGES)
