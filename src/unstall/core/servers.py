"""Servers that are known to go on with a thought that the request ends in, and how their replies give them away."""

import re
from typing import NamedTuple

from unstall.wire.json import Json


class Server(NamedTuple):
    name: str
    header: str  # Its `Server` header, which a proxy in between replaces.
    fingerprint: str  # A pattern for its `system_fingerprint`, which only Chat has.
    resume: Json  # The patch that makes it think on.
    prefill: Json  # The patch that makes it close the thought and reply.


SERVERS = (
    Server(
        "llama.cpp",
        "llama.cpp",
        r"b\d+-(?:[0-9a-f]{7,40}|unknown)",
        {"continue_final_message": "reasoning_content", "add_generation_prompt": False},
        {"continue_final_message": "content", "add_generation_prompt": False},
    ),
)


def recognised(header: str, fingerprint: object) -> Server | None:
    return next((s for s in SERVERS if header == s.header or re.fullmatch(s.fingerprint, str(fingerprint))), None)
