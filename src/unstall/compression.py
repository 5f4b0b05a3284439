"""Reading a compressed request body. The upstream still gets the bytes that the client sent."""

import gzip
import io
import sys
import zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def decompress(body: bytes, encoding: str, limit: int) -> bytes | None:
    """At most `limit` + 1 bytes of the content; None for an encoding or a body that we cannot read."""
    try:
        if encoding in ("gzip", "x-gzip"):
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        if encoding == "zstd":
            return zstd.ZstdFile(io.BytesIO(body)).read(limit + 1)
        if encoding == "deflate":
            return zlib.decompressobj().decompress(body, limit + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        pass
    return None
