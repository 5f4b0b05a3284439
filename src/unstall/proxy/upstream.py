"""The upstream's side: one pool of connections, and failures in words that are safe to show."""

import contextlib
import errno
import functools
import os
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.proxy.failure import Failure
from unstall.proxy.forwarding import Headers, replaced
from unstall.proxy.response import BROKEN, Response, tappable

# aiohttp does not resend a POST on a connection that has gone stale, and many servers close theirs after 5 s.
_IDLE_SECONDS = 4
_HEADER_BYTES = 64 * 1024
_SLICE_BYTES = 512 * 1024
_known_url = functools.lru_cache(maxsize=64)(httpx.URL)  # Parsing one is a good part of a small request's cost.


class Upstream:
    def __init__(self, settings: Settings, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self._settings = settings
        self._origin = urlsplit(settings.upstream).netloc
        self._extensions = {"timeout": {"connect": settings.connect_timeout}}
        proxy = self._proxy()
        # Loading the usual certificates takes time and memory that a plain HTTP upstream has no use for.
        plain = settings.upstream.startswith("http:") and proxy is None
        try:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else httpx.create_ssl_context()
        except OSError as error:
            raise UsageError(f"cannot read the certificates that SSL_CERT_FILE names: {error.strerror}") from None
        if settings.ca_file:
            self._tls.load_verify_locations(settings.ca_file)
        # Not an `httpx.AsyncClient`: that would keep one tenant's cookies for the next, and log every URL.
        self._transport = transport or AiohttpTransport(verify=self._tls, proxy=proxy, client=self._session)

    async def send(self, method: str, url: str, headers: Headers, body: bytes | AsyncIterator[bytes]) -> Response:
        try:
            # A query can hold a key, which is not to be kept.
            target = httpx.URL(url) if "?" in url else _known_url(url)
        except httpx.InvalidURL:
            raise Failure(400, "invalid_path", "the path or the query is not valid in a URL") from None
        if isinstance(body, bytes) and len(body) > _SLICE_BYTES:
            headers, body = replaced(headers, {b"content-length": b"%d" % len(body)}), _slices(body)
        if isinstance(body, bytes):
            # As a stream, httpx leaves `Host` and the length to aiohttp, which sets them anyway.
            request = httpx.Request(method, target, stream=httpx.ByteStream(body), extensions=self._extensions)
            request.read()
        else:
            request = httpx.Request(method, target, content=body, extensions=self._extensions)
        request.headers = _RepeatedHeaders(headers)
        try:
            return Response(await self._transport.handle_async_request(request))
        except BROKEN as error:
            # aiohttp keeps the error on the connection, and through its traceback the request's body.
            for each in (error, error.__cause__):
                if each:
                    each.__traceback__ = None
            raise self._explain(error) from None

    async def close(self) -> None:
        await self._transport.aclose()

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=tappable(aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls)),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
            max_headers=1000,
        )

    def _proxy(self) -> httpx.Proxy | None:
        proxies = urllib.request.getproxies()
        url = proxies.get(urlsplit(self._settings.upstream).scheme) or proxies.get("all")
        if not url or urllib.request.proxy_bypass(self._origin):
            return None
        with contextlib.suppress(ValueError, httpx.InvalidURL):
            proxy = httpx.Proxy(url if "://" in url else f"http://{url}")
            if proxy.url.scheme in ("http", "https"):
                return proxy
        raise UsageError("HTTP_PROXY, HTTPS_PROXY or ALL_PROXY is no HTTP proxy; or list the upstream in NO_PROXY")

    def _explain(self, error: BaseException) -> Failure:
        # The libraries' own messages can quote the URL's query and the reply's bytes.
        cause = error.__cause__ if isinstance(error, httpx.TransportError) and error.__cause__ else error
        where = f"the upstream at {self._origin}"
        if isinstance(error, httpx.TimeoutException):
            return Failure(
                504, "upstream_timeout", f"no connection to {where} within {self._settings.connect_timeout:g} s"
            )
        if isinstance(error, httpx.ProxyError):
            why = "the proxy named in the environment failed"
        elif isinstance(cause, aiohttp.ClientConnectorCertificateError):
            why = (
                f"its TLS certificate is not trusted ({getattr(cause.certificate_error, 'verify_message', 'invalid')})"
            )
        elif isinstance(cause, aiohttp.ClientSSLError):
            why = "the TLS handshake failed"
        elif isinstance(cause, aiohttp.ClientConnectorError):
            unknown = isinstance(cause.os_error, socket.gaierror)
            why = "its name does not resolve" if unknown else os.strerror(cause.errno or errno.ECONNREFUSED).lower()
        elif isinstance(cause, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
            return Failure(502, "upstream_invalid", f"{where} did not answer in valid HTTP")
        else:
            return Failure(502, "upstream_cut", f"{where} closed the connection without a reply")
        return Failure(502, "upstream_unreachable", f"cannot reach {where}: {why}")


class Line:
    """One request to the upstream at a time. The next, or hanging up, cancels what is left of the last."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.response: Response | None = None

    async def send(self, method: str, url: str, headers: Headers, body: bytes | AsyncIterator[bytes]) -> Response:
        await self.hang_up()
        self.response = await self.upstream.send(method, url, headers, body)
        return self.response

    async def hang_up(self) -> None:
        response, self.response = self.response, None
        if response:
            await response.close()


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    """aiohttp would copy a large body whole, to join it to the headers."""
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]


class _RepeatedHeaders(httpx.Headers):
    """aiohttp reads headers through `items`, which would join those that repeat."""

    def items(self) -> Any:
        return self.multi_items()
