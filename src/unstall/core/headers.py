"""What the headers of an upstream's reply say."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

type Headers = list[tuple[bytes, bytes]]  # With names in lower case.

OUTCOME_HEADERS = (b"x-unstall-attempts", b"x-unstall-outcome")
TURN_HEADER = b"x-unstall-turn"
RETRY_HEADER, STEP_HEADER = b"x-unstall-retry", b"x-unstall-step"
COST_HEADER = b"x-litellm-response-cost"
_OF_ONE_BODY = frozenset(
    b"content-encoding content-length content-md5 content-digest repr-digest digest etag x-amz-content-sha256".split()
)
_LONGEST_PAUSE = 3600.0


class ReplyHead:
    __slots__ = ("fields", "headers", "readable", "status", "streamed")

    def __init__(self, status: int, headers: Headers) -> None:
        self.status, self.headers, self.fields = status, headers, dict(headers)
        kind = self.fields.get(b"content-type", b"json").lower()
        plain = self.fields.get(b"content-encoding", b"identity").lower() == b"identity"
        self.streamed = kind.startswith(b"text/event-stream")
        self.readable = plain and (self.streamed or b"json" in kind)  # It is JSON or events, and not compressed.

    def retry_after(self) -> float | None:
        """The seconds for which a 429 or 503 asks us to wait."""
        if self.status not in (429, 503):
            return None
        given = self.fields.get(b"retry-after", b"").decode("latin-1")
        forms: tuple[Callable[[], float], ...] = (
            lambda: float(self.fields[b"retry-after-ms"]) / 1000,
            lambda: float(given),
            lambda: parsedate_to_datetime(given).timestamp() - time.time(),
        )
        for seconds in forms:
            with suppress(KeyError, ValueError, OverflowError):
                return min(max(0.0, seconds()), _LONGEST_PAUSE)
        return None


def without_body_headers(headers: Headers) -> Headers:
    """The headers for another body than the one that they came with."""
    return [pair for pair in headers if pair[0] not in _OF_ONE_BODY]
