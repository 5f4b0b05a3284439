"""The format of a capture: HAR 1.2, with the turn's log line in `log._unstall`.

Captures are kept, so every later release must read every version. `tests/samples` has one of each.
"""

from datetime import UTC, datetime
from http.client import responses
from importlib.metadata import version
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import msgspec

from unstall.core.headers import RETRY_HEADER
from unstall.telemetry.redaction import Redactor
from unstall.telemetry.tape import Track
from unstall.wire.json import UNREADABLE, Json, dig, dumps, loads

FORMAT = 1
_UNKNOWN = {"httpVersion": "HTTP/1.1", "cookies": [], "headersSize": -1, "bodySize": -1}


class NoCapture(ValueError):
    """Its message ends a sentence that begins with the file's name."""


class Stall(NamedTuple):
    """Attempt 1 of a captured turn."""

    api: str
    cause: str
    upstream: str  # Its name.
    url: str
    headers: dict[str, str]
    body: Json
    status: int
    reply_headers: list[tuple[str, str]]
    reply: bytes


def write(tracks: list[Track], line: Json) -> bytes:
    redactor = Redactor(tracks)
    log = {
        "version": "1.2",
        "creator": {"name": "unstall", "version": version("unstall")},
        "_unstall": {"format": FORMAT, "turn": loads(redactor.text(dumps(line)))},
        "pages": [],
        "entries": [_entry(track, redactor) for track in tracks],
    }
    return msgspec.json.format(dumps({"log": log}), indent=1) + b"\n"


def read(data: bytes) -> Stall:
    try:
        log = dig(loads(data.removeprefix(b"\xef\xbb\xbf")), "log")
    except UNREADABLE:
        raise NoCapture("is not JSON in UTF-8, so it is no capture, or only part of one") from None
    if not isinstance(number := dig(log, "_unstall", "format"), int):
        raise NoCapture("is not a file that `unstall serve --capture` wrote")
    if number > FORMAT:
        raise NoCapture(f"has format {number}, from a later unstall; this one reads up to {FORMAT}")
    try:
        # A request that was repaired is there twice, and the second is the one that stalled.
        *_, first = (each for each in log["entries"] if _is_first(each["request"]))
        turn, request, response = log["_unstall"]["turn"], first["request"], first["response"]
        stall = (
            *(turn[field] for field in ("api", "cause", "upstream")),
            *(request["url"], dict(_pairs(request)), loads(request["postData"]["text"])),
            *(response["status"], _pairs(response), response["content"]["text"].encode(errors="replace")),
        )
        return msgspec.convert(stall, Stall)
    except LookupError, TypeError, ValueError, AttributeError, RecursionError:
        raise NoCapture("is damaged: it lacks the request that stalled, or its reply") from None


def _is_first(request: Json) -> bool:
    return bool(request["method"] == "POST") and RETRY_HEADER.decode() not in dict(_pairs(request))


def _pairs(message: Json) -> list[tuple[str, str]]:
    return [(header["name"].lower(), header["value"]) for header in message["headers"]]


def _entry(track: Track, redactor: Redactor) -> Json:
    url, head = redactor.url(track.url), track.head
    request = _UNKNOWN | {
        "method": track.method,
        "url": url,
        "headers": _listed(redactor.headers([pair for pair in track.headers if pair[0] != b"content-length"])),
        "queryString": _listed(parse_qsl(urlsplit(url).query)),
    }
    if track.body:
        request["postData"] = {"mimeType": "application/json", "text": redactor.request_body(track.body)}
    headers, status = (redactor.headers(head.headers), head.status) if head else ([], 0)
    content = {"size": len(track.reply), "mimeType": dict(headers).get("content-type", "")}
    response = _UNKNOWN | {
        "status": status,
        "statusText": responses.get(status, ""),
        "headers": _listed(headers),
        "content": content | {"text": redactor.text(track.reply)},
        "redirectURL": "",
    }
    if not track.whole:
        response["comment"] = f"The reply failed: {track.error}." if track.error else "The rest was not read."
    wait = _milliseconds(track.began, track.head_at or track.last_at)
    receive = _milliseconds(track.head_at or track.last_at, track.last_at)
    return {
        "startedDateTime": datetime.fromtimestamp(track.began, UTC).isoformat(timespec="milliseconds"),
        "time": wait + receive,
        "request": request,
        "response": response,
        "cache": {},
        "timings": {"send": 0, "wait": wait, "receive": receive},
    }


def _listed(pairs: list[tuple[str, str]]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in pairs]


def _milliseconds(start: float, end: float) -> int:
    return max(round(1000 * (end - start)), 0)
