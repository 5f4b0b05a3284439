"""Sending requests to the upstream, and its failures in words that are safe to show."""

import asyncio
import contextlib
import errno
import os
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import aiohttp
import certifi
from yarl import URL

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.core.commands import Failure
from unstall.core.headers import Headers
from unstall.proxy import pool
from unstall.proxy.forwarding import Routes, replaced
from unstall.proxy.response import BROKEN, SLICE_BYTES, Response

type Body = bytes | AsyncIterator[bytes]

_HEADER_BYTES = 64 * 1024
_READ_BYTES = 64 * 1024  # With about twice this unread, reading pauses, and other streams get their turn.


class _Unread(Exception):
    """The request is known not to have reached the upstream."""


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._origin = urlsplit(settings.upstream).netloc
        self._proxy = _proxy_for(settings.upstream)
        # Loading the usual certificates takes time and memory that a plain HTTP upstream has no use for.
        plain = settings.upstream.startswith("http:") and self._proxy is None
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else _tls_context(settings)
        self._session: aiohttp.ClientSession | None = None  # It can only be made in a running event loop.

    async def send(self, method: str, url: str, headers: Headers, body: Body) -> Response:
        session = self._session or self._open()
        if isinstance(body, bytes) and len(body) > SLICE_BYTES:
            headers = replaced(headers, {b"content-length": b"%d" % len(body)})
        fields = [(name.decode(), value.decode("latin-1")) for name, value in headers]
        while True:  # Only a pooled connection can leave a request unread, and each does so once.
            data = _slices(body) if isinstance(body, bytes) and len(body) > SLICE_BYTES else body or None
            try:
                reply = await session.request(
                    method, URL(url, encoded=True), headers=fields, data=data, allow_redirects=False
                )
            except _Unread:
                if isinstance(body, bytes):
                    continue
                raise self._explain(aiohttp.ServerDisconnectedError()) from None
            monitor = pool.current.get()
            assert monitor
            if method != "HEAD":  # The monitor cannot tell where the reply to a HEAD ends.
                monitor.reply_kind = (reply.status, "content-length" in reply.headers)
            return Response(reply, monitor)

    async def close(self) -> None:
        if self._session:
            self._pool.end_probations()
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        self._pool = pool.Pool(self._tls)
        self._session = aiohttp.ClientSession(
            connector=self._pool,
            proxy=self._proxy,
            middlewares=[self._send_once],
            timeout=aiohttp.ClientTimeout(connect=self._settings.connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
            auto_decompress=False,
            read_bufsize=_READ_BYTES,
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
            max_headers=1000,
        )
        return self._session

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Raises only errors of ours: on one of its own, aiohttp would repeat a GET, a PUT or a DELETE."""
        pool.current.set(None)
        try:
            return await send(request)
        except asyncio.CancelledError:
            if monitor := pool.current.get():
                monitor.abort()
            raise
        except BROKEN as error:
            # aiohttp keeps the error on the connection, and through its traceback the request's body.
            for each in (error, error.__cause__):
                if each:
                    each.__traceback__ = None
            monitor = pool.current.get()
            raise (_Unread() if monitor and monitor.request_unread else self._explain(error)) from None

    def _explain(self, error: BaseException) -> Failure:
        # The library's own messages can quote the URL's query and the reply's bytes.
        where = f"the upstream at {self._origin}"
        match error:
            case aiohttp.ConnectionTimeoutError():
                seconds = self._settings.connect_timeout
                return Failure(504, "upstream_timeout", f"no connection to {where} within {seconds:g} s")
            case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
                why = "the proxy named in the environment failed"
            case aiohttp.ClientConnectorCertificateError(certificate_error=cause):
                why = f"its TLS certificate is not trusted ({getattr(cause, 'verify_message', 'invalid')})"
            case aiohttp.ClientSSLError():
                why = "the TLS handshake failed"
            case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
                why = "its name does not resolve"
            case aiohttp.ClientConnectorError():
                why = os.strerror(error.errno or errno.ECONNREFUSED).lower()
            case aiohttp.ClientResponseError():
                return Failure(502, "upstream_invalid", f"{where} did not answer in valid HTTP")
            case _:
                return Failure(502, "upstream_cut", f"{where} closed the connection without a reply")
        return Failure(502, "upstream_unreachable", f"cannot reach {where}: {why}")


class Sender:
    """Sends one request at a time. The next request, or `close`, cancels what is left of the last."""

    def __init__(self) -> None:
        self.response: Response | None = None

    def aim(self, upstream: Upstream, routes: Routes) -> None:
        self._upstream, self._routes = upstream, routes

    async def send(self, method: str, url: str, headers: Headers, body: Body) -> Response:
        self.close()
        self.response = response = await self._upstream.send(method, url, headers, body)
        if 300 <= response.status < 400:
            response.headers = self._routes.redirected(response.headers)
        return response

    def close(self) -> None:
        if self.response:
            self.response.close()
        self.response = None


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    """aiohttp would copy a large body whole, to join it to the headers."""
    for start in range(0, len(body), SLICE_BYTES):
        yield body[start : start + SLICE_BYTES]
        await asyncio.sleep(0)  # An early refusal must be read before a write fails.


def _tls_context(settings: Settings) -> ssl.SSLContext:
    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    try:
        tls = ssl.create_default_context(cafile=file or (None if folder else certifi.where()), capath=folder or None)
    except OSError as error:
        raise UsageError(f"cannot read the certificates that SSL_CERT_FILE names: {error.strerror}") from None
    # Like curl and Node, accept a CA without the extensions that `openssl req -x509` leaves out.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if settings.ca_file:
        tls.load_verify_locations(settings.ca_file)
    return tls


def _proxy_for(upstream: str) -> URL | None:
    parts, proxies = urlsplit(upstream), urllib.request.getproxies()
    url = proxies.get(parts.scheme) or proxies.get("all")
    if not url or urllib.request.proxy_bypass(parts.netloc):
        return None
    with contextlib.suppress(ValueError):
        proxy = URL(url if "://" in url else f"http://{url}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise UsageError("HTTP_PROXY, HTTPS_PROXY or ALL_PROXY is no HTTP proxy; or list the upstream in NO_PROXY")
