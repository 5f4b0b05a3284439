"""JSON as it occurs on the wire.

msgspec is fast but refuses lone surrogates, which JavaScript clients and token-wise streams send. The standard library
takes over for those.
"""

import json
from typing import Any

import msgspec

Json = dict[str, Any]


class Malformed(ValueError):
    """Bytes that are not the JSON that they should be. Whoever catches it steps aside and lets them pass."""


# Nesting that can just be decoded can still be too deep to walk or to encode.
UNREADABLE = (Malformed, RecursionError)

# `[[],[],...]` takes twenty times its size once it is parsed, and seconds in which no other turn moves.
MAX_VALUES = 2_000_000
_VALUE_BYTES = 64

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def loads(data: bytes | str) -> Any:
    # A container takes at least three bytes, so less than that needs no counting.
    if len(data) > 3 * MAX_VALUES and _values(data) > MAX_VALUES:
        raise Malformed("too many values")
    try:
        return _decode(data)
    except ValueError:
        try:
            return json.loads(data)
        except ValueError:
            raise Malformed("not JSON") from None


def checked(value: Any, shape: type[msgspec.Struct]) -> Json:
    """`value` itself, once its fields are known to have the types that `shape` gives them."""
    try:
        msgspec.convert(value, shape)
    except ValueError:
        raise Malformed("an unexpected shape") from None
    return value  # type: ignore[no-any-return]


def overhead(data: bytes) -> int:
    """About how much more memory than its own length `data` takes once it is parsed."""
    return _VALUE_BYTES * _values(data)


def _values(data: bytes | str) -> int:
    """No fewer than the values in `data`: punctuation inside strings counts too."""
    return sum(map(data.count, ",[{")) if isinstance(data, str) else sum(map(data.count, b",[{"))


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def dig(value: Any, *path: str) -> Any:
    """The value at `path` in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def merge(target: Any, patch: Json) -> Json:
    """A copy of `target` under a JSON merge patch (RFC 7396)."""
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value) if isinstance(value, dict) else value
    return merged


class Text(bytearray):
    """Text that arrives token by token, in a tenth of the memory that a list of strings would take."""

    __slots__ = ()

    def add(self, piece: str) -> None:
        self.extend(piece.encode("utf-8", "surrogatepass"))

    def __str__(self) -> str:
        # Through UTF-16, the halves of a character that was split over two events find each other.
        return self.decode("utf-8", "surrogatepass").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
