"""Reading a compressed request body. The upstream still gets the bytes that the client sent."""

import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from typing import Any

_PIECE_BYTES = 4 * 2**20
_MAX_FRAMES = 16  # Clients send one. Millions of empty ones would keep a thread busy and never reach a limit.
# Not `gzip.GzipFile`, which reads a header of any length byte by byte.
_DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "x-gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": zlib.decompressobj,
    # HTTP allows a window of 8 MB (RFC 9659); the library would take 128 MB.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 23}),
}


def measure(body: bytes, encoding: str, limit: int) -> tuple[int, bytes | None] | None:
    """The size of the content, or any size over `limit`, and the content itself if it is only one piece.

    None for an encoding or a body that we cannot read.
    """
    size, piece = 0, b""
    try:
        for piece in _pieces(body, encoding):
            size += len(piece)
            if size > limit:
                break
    except KeyError, EOFError, zlib.error, zstd.ZstdError:
        return None
    return size, piece if size == len(piece) else None


def decompress(body: bytes, encoding: str) -> bytes:
    """The content of a body that has been measured."""
    return b"".join(_pieces(body, encoding))


def _pieces(body: bytes, encoding: str) -> Iterator[bytes]:
    for _ in range(_MAX_FRAMES):
        decoder = _DECODERS[encoding]()
        while not decoder.eof:
            piece = decoder.decompress(body, _PIECE_BYTES)
            if not (piece or decoder.eof):
                raise EOFError
            body = getattr(decoder, "unconsumed_tail", b"")  # zlib hands back what it has not used; zstd keeps it.
            yield piece
        if not (body := decoder.unused_data):
            return
    raise EOFError
