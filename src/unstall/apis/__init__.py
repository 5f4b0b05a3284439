"""One folder for each API, which says how it is read, asked again and spliced."""

from unstall.apis.chat import CHAT
from unstall.apis.responses import RESPONSES

APIS = (CHAT, RESPONSES)
