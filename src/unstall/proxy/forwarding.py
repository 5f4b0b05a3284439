"""Where a request goes, and which headers go along in each direction."""

import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from starlette.types import Scope
from yarl import URL

from unstall.core.api import APIS, Api
from unstall.core.outcome import Outcome
from unstall.core.policy import Mode
from unstall.core.turn import Reply
from unstall.proxy.failure import Failure

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"expect"}
# These describe one particular body.
_OF_THE_BODY = frozenset(b"content-encoding content-length content-md5 content-digest repr-digest digest etag".split())
_IDEMPOTENCY = (b"idempotency-key", b"x-idempotency-key")
# A cache would answer a retry with the stall that it has just stored.
_NO_CACHE = {
    b"cache-control": b"no-cache, no-store",
    b"x-openrouter-cache": b"false",
    b"x-portkey-cache-force-refresh": b"true",
    b"cf-aig-skip-cache": b"true",
    b"helicone-cache-enabled": b"false",
}
_OURS = (b"x-unstall-attempts", b"x-unstall-outcome")
_STATED_TIMEOUTS = (b"x-stainless-read-timeout", b"x-stainless-timeout")  # Sent by OpenAI's and Anthropic's SDKs.
_USUAL_PATIENCE = 300.0  # Of Node's fetch and of Claude Code, whatever time-out they state.
_MODES: tuple[Mode, ...] = ("off", "observe", "recover")
# Servers differ in what they take for a step up: some decode twice, some read `\` as `/`, some drop `;parameters`.
_STEP_UP = re.compile(r"[/\\]\.\.[\s\0]*(?:[/\\;?#]|$)")
_ORIGIN = re.compile(r"^https?://[^/]*", re.IGNORECASE)


class Routes:
    """Turns the path of a request into the upstream's URL."""

    def __init__(self, upstream: str) -> None:
        parts = urlsplit(upstream if upstream.isascii() else str(URL(upstream)))
        self._origin, self._base = f"{parts.scheme}://{parts.netloc}", parts.path
        self._query = parts.query.split("&") if parts.query else []

    def url(self, path: str, query: str) -> str:
        if not path.startswith("/"):  # A request may name a whole URL. Its host is of no account.
            path = _ORIGIN.sub("", path)
        check_path(path)
        if self._base:
            path = self._base + (path[3:] if path == "/v1" or path.startswith("/v1/") else path)
        if self._query:  # Azure's `api-version`, unless the client gives its own.
            given = {pair.partition("=")[0] for pair in query.split("&")}
            query = "&".join(filter(None, [query, *(q for q in self._query if q.partition("=")[0] not in given)]))
        return f"{self._origin}{path}?{query}" if query else self._origin + path


def check_path(path: str) -> None:
    decoded = unquote(unquote(unquote(path))) if "%" in path else path
    if not path.startswith("/") or (".." in decoded and _STEP_UP.search(decoded)):
        raise Failure(400, "invalid_path", "the path must start with / and have no .. segment")


def watched_api(method: str, path: str) -> Api | None:
    if method == "POST":
        path = path.rstrip("/")
        for api in APIS:
            if path.endswith(api.path):
                return api
    return None


def lowered(mode: Mode, asked: bytes | None) -> Mode:
    """The mode for a request that carries `x-unstall: asked`."""
    if asked is None:
        return mode
    words = asked.decode("latin-1").lower().replace(",", " ").split()
    return next(lower for lower in _MODES if lower == mode or lower in words)


def client_patience(headers: dict[bytes, bytes]) -> float:
    """How many seconds the client will wait for headers or bytes, before it gives up and sends its request again."""
    seconds = _USUAL_PATIENCE
    for name in _STATED_TIMEOUTS:
        if name in headers:
            with suppress(ValueError):  # An SDK without a time-out says `NOT_GIVEN` or `None`.
                if 0 < (stated := float(headers[name])) < seconds:
                    seconds = stated
    return seconds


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
    return replaced([pair for pair in headers if pair[0] not in _OF_THE_BODY], keys | _NO_CACHE)


def reply_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return _end_to_end([(name.lower(), value) for name, value in headers], _HOP_BY_HOP)


def describe(status: int, headers: Headers) -> Reply:
    given = dict(headers)
    kind = given.get(b"content-type", b"json").lower()
    streamed = kind.startswith(b"text/event-stream")
    plain = given.get(b"content-encoding", b"identity").lower() == b"identity"
    server = given.get(b"server", b"").decode("latin-1")
    return Reply(status, streamed, plain and (streamed or b"json" in kind), b"x-litellm-call-id" in given, server)


def turn_head(status: int, headers: Headers, outcome: Outcome, length: int | None) -> tuple[int, Headers]:
    """Attempt 1's status and headers, for a reply of `length` bytes if that is known."""
    if outcome.result is None or outcome.retried:
        # The body is, or may yet become, another than the upstream described.
        stale = _OF_THE_BODY if outcome.retried else (b"content-length",)
        headers = [pair for pair in headers if pair[0] not in stale and pair[0] not in _OURS]
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
    elif any(name == _OURS[0] for name, _ in headers):
        return status, headers  # An unstall further up knows more of this turn than we do.
    return status, headers + outcome_headers(outcome)


def outcome_headers(outcome: Outcome) -> Headers:
    return [(_OURS[0], b"%d" % outcome.attempts), (_OURS[1], outcome.result.encode())] if outcome.result else []


def replaced(headers: Headers, new: dict[bytes, bytes]) -> Headers:
    return [pair for pair in headers if pair[0] not in new] + list(new.items())


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection":
            dropped = dropped.union(value.lower().replace(b",", b" ").split())
    return [pair for pair in headers if pair[0] not in dropped]
