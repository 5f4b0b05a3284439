"""What the headers of an upstream's reply say."""

type Headers = list[tuple[bytes, bytes]]  # With names in lower case.

OUTCOME_HEADERS = (b"x-unstall-attempts", b"x-unstall-outcome")
_OF_ONE_BODY = frozenset(b"content-encoding content-length content-md5 content-digest repr-digest digest etag".split())


class ReplyHead:
    __slots__ = ("fields", "headers", "readable", "status", "streamed")

    def __init__(self, status: int, headers: Headers) -> None:
        self.status, self.headers, self.fields = status, headers, dict(headers)
        kind = self.fields.get(b"content-type", b"json").lower()
        plain = self.fields.get(b"content-encoding", b"identity").lower() == b"identity"
        self.streamed = kind.startswith(b"text/event-stream")
        self.readable = plain and (self.streamed or b"json" in kind)  # It is JSON or events, and not compressed.


def without_body_headers(headers: Headers) -> Headers:
    """The headers for another body than the one that they came with."""
    return [pair for pair in headers if pair[0] not in _OF_ONE_BODY]
