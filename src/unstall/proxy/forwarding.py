"""Where a request goes, and which headers go along in each direction."""

import re
import uuid
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from starlette.types import Scope
from yarl import URL

from unstall.apis import APIS, MESSAGES
from unstall.core.api import Api
from unstall.core.commands import Failure
from unstall.core.headers import Headers, without_body_headers
from unstall.core.policy import Mode

KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key")
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"expect"}
_IDEMPOTENCY = (b"idempotency-key", b"x-idempotency-key")
# A cache would answer a retry with the stall that it has just stored.
_NO_CACHE = {
    b"cache-control": b"no-cache, no-store",
    b"x-openrouter-cache": b"false",
    b"x-portkey-cache-force-refresh": b"true",
    b"cf-aig-skip-cache": b"true",
    b"helicone-cache-enabled": b"false",
}
_MODES: tuple[Mode, ...] = ("off", "observe", "recover")
_ASKED: dict[str, Mode] = {
    **dict.fromkeys(("off", "false", "no", "0"), "off"),
    "observe": "observe",
    **dict.fromkeys(("recover", "true", "on", "yes", "1"), "recover"),
}
# Servers differ in what they take for a step up: some decode twice, some read `\` as `/`, some drop `;parameters`.
_STEP_UP = re.compile(r"[/\\]\.\.[\s\0]*(?:[/\\;?#]|$)")
_ORIGIN = re.compile(r"^https?://[^/]*", re.IGNORECASE)
_NAMED = re.compile(r"/+to(?:/+|$)([^/]*)", re.IGNORECASE)


def split_name(path: str) -> tuple[str | None, str]:
    """The upstream that a request's path names, if it does, and the rest of the path."""
    if not path.startswith("/"):  # A request may name a whole URL. Its host is of no account.
        path = _ORIGIN.sub("", path)
    named = _NAMED.match(path)
    return (unquote(named[1]).lower(), path[named.end() :] or "/") if named else (None, path)


class Routes:
    """Turns the path of a request into the upstream's URL."""

    def __init__(self, upstream: str, prefix: str = "") -> None:
        self._prefix = prefix.encode()  # Where we serve this upstream.
        parts = urlsplit(upstream if upstream.isascii() else str(URL(upstream)))
        self._origin, self._base = f"{parts.scheme}://{parts.netloc}", parts.path
        self._query = parts.query.split("&") if parts.query else []

    def url(self, path: str, query: str, *, anthropic: bool = False) -> str:
        check_path(path)
        if self._base:
            # A base URL for OpenAI's clients has the version, whatever it calls it. One for Anthropic's seldom has.
            versioned = not anthropic or self._base.endswith("/v1")
            path = self._base + (path[3:] if versioned and (path == "/v1" or path.startswith("/v1/")) else path)
        if self._query:  # Azure's `api-version`, unless the client gives its own.
            given = {pair.partition("=")[0] for pair in query.split("&")}
            query = "&".join(filter(None, [query, *(q for q in self._query if q.partition("=")[0] not in given)]))
        return f"{self._origin}{path}?{query}" if query else self._origin + path

    def redirected(self, headers: Headers) -> Headers:
        """A redirect to a bare path must lead back to this upstream, or the client would take its key to another."""
        location = dict(headers).get(b"location", b"")
        if not self._prefix or not location.startswith(b"/") or location.startswith(b"//"):
            return headers
        base = self._base.encode()
        path = location[len(base) :] if location.startswith(base + b"/") else location
        return replaced(headers, {b"location": self._prefix + path})


def check_path(path: str) -> None:
    decoded = unquote(unquote(unquote(path))) if "%" in path else path
    if not path.startswith("/") or (".." in decoded and _STEP_UP.search(decoded)):
        raise Failure(400, "invalid_path", "the path must start with / and have no .. segment")


def below(url: str, item: str) -> str:
    """The URL of one item of the collection at `url`."""
    path, mark, query = url.partition("?")
    check_path(segment := "/" + quote(item, safe="", errors="replace"))
    return path.rstrip("/") + segment + mark + query


def watched_api(method: str, path: str, *, anthropic: bool = False) -> Api | None:
    if method == "POST":
        path = path.rstrip("/")
        for api in APIS:
            if api.watches(path):
                return api
        # The Vercel AI SDK adds only this to its base URL, which can end in anything, such as an upstream's name.
        if anthropic and path.endswith("/messages"):
            return MESSAGES
    return None


def lowered(mode: Mode, asked: bytes | None) -> Mode:
    """The mode for a request that carries `x-unstall: asked`."""
    if asked is None:
        return mode
    modes = {_ASKED.get(word) for word in re.findall(r"""[^\s,"']+""", asked.decode("latin-1").lower())}
    if None in modes:
        raise Failure(400, "invalid_header", "the header x-unstall should be off, observe or recover")
    return next(lower for lower in _MODES if lower == mode or lower in modes)


def request_headers(scope: Scope, add_forwarded: bool) -> Headers:
    headers = _end_to_end(scope["headers"], _NOT_FORWARDED)
    if add_forwarded and scope.get("client"):
        given = dict(scope["headers"])
        chain = [value for name, value in headers if name == b"x-forwarded-for"]
        added = {b"x-forwarded-proto": scope["scheme"].encode(), b"x-forwarded-host": given.get(b"host", b"")}
        added = {name: value for name, value in added.items() if value and name not in given}
        headers = replaced(headers, added | {b"x-forwarded-for": b", ".join([*chain, scope["client"][0].encode()])})
    return headers


def watched_headers(headers: Headers, mode: Mode) -> Headers:
    # `observe` keeps an unstall further up from retrying as well.
    stacked = {b"x-unstall": b"observe"} if mode == "recover" else {}
    return replaced(headers, {b"accept-encoding": b"identity"} | stacked)


def new_request_headers(headers: Headers) -> Headers:
    """The headers for a request that is ours, made from those of the client's."""
    keys = {name: str(uuid.uuid4()).encode() for name, _ in headers if name in _IDEMPOTENCY}
    return replaced(without_body_headers(headers), keys | _NO_CACHE)


def reply_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return _end_to_end([(name.lower(), value) for name, value in headers], _HOP_BY_HOP)


def replaced(headers: Headers, new: dict[bytes, bytes]) -> Headers:
    return [pair for pair in headers if pair[0] not in new] + list(new.items())


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection":
            dropped = dropped.union(value.lower().replace(b",", b" ").split())
    return [pair for pair in headers if pair[0] not in dropped]
