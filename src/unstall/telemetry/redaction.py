"""Keeps keys and cookies out of a capture.

A gateway can take its key in any header or parameter, so only values that are known to be harmless are kept. An error
can quote a key, so each one that was found is also blanked out of the bodies.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from unstall.core.headers import COST_HEADER, Headers
from unstall.core.sent import REQUEST_ID_HEADERS
from unstall.telemetry.tape import Track
from unstall.wire.json import UNREADABLE, Json, dumps, loads

REDACTED = "[redacted]"

_HARMLESS_HEADER = re.compile(
    rb"accept(-encoding)?|cache-control|content-(type|length)|date|server|user-agent|retry-after(-ms)?"
    rb"|(anthropic|openai)-(version|beta)|(x|anthropic)-ratelimit-[a-z-]+|x-stainless-[a-z-]+"
    rb"|x-unstall(-turn|-retry|-step|-attempts|-outcome|-silent-after)?|"
    + b"|".join((COST_HEADER, *REQUEST_ID_HEADERS))
)
_HARMLESS_PARAMETERS = ("api-version", "beta")
_CREDENTIAL_HEADER = re.compile(rb"key|auth|token|secret|cookie|password|signature|credential")
# In a request's body: LiteLLM takes a provider's key there, and a hosted MCP tool its server's.
_CREDENTIAL_FIELD = re.compile(
    r"(?i).*(api.?key|(access|private).?key(.?id)?|secrets?|password|credentials?|authorization|authentication|headers"
    r"|_token)|byok|server_url|api_base|url"
)
_USERS_OWN = (
    *("messages", "system", "instructions", "prompt", "content", "output", "action", "results"),  # The conversation.
    *("properties", "$defs", "definitions", "input_examples", "chat_template_kwargs"),
)
_SHORTEST_KEY = 7  # A shorter one, such as `x`, is a placeholder, and blanking it out would ruin the prompt.


class Redactor:
    def __init__(self, tracks: list[Track]) -> None:
        found = {form for track in tracks for key in _keys(track) for form in _forms(key) if len(form) >= _SHORTEST_KEY}
        self._keys = sorted(found, key=len, reverse=True)

    def text(self, data: bytes | bytearray) -> str:
        text = data.decode(errors="replace")
        for key in self._keys:
            text = text.replace(key, REDACTED)
        return text

    def request_body(self, data: bytes) -> str:
        body = _parsed(data)
        fields = list(_credential_fields(body))
        for holder, name in fields:
            holder[name] = REDACTED
        return self.text(dumps(body) if fields else data)

    def headers(self, headers: Headers) -> list[tuple[str, str]]:
        return [
            (name.decode("latin-1"), self.text(value) if _HARMLESS_HEADER.fullmatch(name) else REDACTED)
            for name, value in headers
            if name != b"content-encoding"  # A capture has the content.
        ]

    def url(self, url: str) -> str:
        parts = urlsplit(url)
        query = "&".join(pair for pair in parts.query.split("&") if pair.partition("=")[0] in _HARMLESS_PARAMETERS)
        return self.text(parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query).geturl().encode())


def _keys(track: Track) -> Iterator[str]:
    for name, value in (*track.headers, *(track.head.headers if track.head else ())):
        if _CREDENTIAL_HEADER.search(name) and not _HARMLESS_HEADER.fullmatch(name):
            text = value.decode(errors="replace")
            if b"cookie" in name:
                cookies = text.split(";")[: 1 if name == b"set-cookie" else None]
                yield from (cookie.split("=", 1)[-1].strip(' "') for cookie in cookies)
            else:
                yield _without_scheme(text)
    yield from _keys_in_url(track.url)
    for holder, field in _credential_fields(_parsed(track.body)):
        for text in _strings(holder[field]):
            yield _without_scheme(text)  # A server's whole URL too, since some have a key in their path.
            if text.startswith(("http://", "https://")):
                yield from _keys_in_url(text)


def _keys_in_url(url: str) -> Iterator[str]:
    with suppress(ValueError):
        parts = urlsplit(url)
        yield parts.password or parts.username or ""
        pairs = (pair.split("=", 1) for pair in parts.query.split("&"))
        yield from (pair[-1] for pair in pairs if pair[0] not in _HARMLESS_PARAMETERS)


def _credential_fields(value: Any) -> Iterator[tuple[Json, str]]:
    """At any depth, but in no message and no schema, where such names are the user's own."""
    for holder in value if isinstance(value, list) else [value]:
        for name, each in holder.items() if isinstance(holder, dict) else ():
            if each and isinstance(each, str | dict | list) and _CREDENTIAL_FIELD.fullmatch(name):
                yield holder, name
            elif name not in _USERS_OWN:
                yield from _credential_fields(each)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _strings([each for name, each in value.items() if name != "type"])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)
    elif isinstance(value, str):
        yield value


def _without_scheme(key: str) -> str:
    return re.sub(r"^[A-Za-z]+ +", "", key.strip())


def _forms(key: str) -> set[str]:
    """As it was sent, and as a reply may quote it."""
    escaped = json.dumps(unquote(key))[1:-1]
    return {key, unquote(key), escaped, escaped.replace("/", "\\/")}


def _parsed(data: bytes) -> Any:
    try:
        return loads(data)
    except UNREADABLE:
        return None
