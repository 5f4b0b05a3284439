"""Paths, headers and bodies on their way through."""

import asyncio
import gzip
import json
import ssl
import subprocess
import zlib

import httpx
import pytest

from tests.harness.proxy import read_until
from tests.harness.upstream import Reply, Upstream, json_reply
from tests.harness.wires import CHAT, CHAT_JSON
from unstall.wire.compression import zstd


@pytest.fixture(autouse=True)
def _anything_goes(upstream):
    upstream.respond = lambda _: upstream.replies.pop(0) if upstream.replies else json_reply({})


async def raw(proxy, head, body=b""):
    """Send what no HTTP client would leave as it is, and return the reply's head."""
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    try:
        writer.write(head.replace("\n", "\r\n").encode() + b"\r\nHost: client.test\r\n\r\n" + body)
        return (await reader.readuntil(b"\r\n\r\n")).decode()
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        ("/v1", "/v1/models?a=1&a=%2F", "/v1/models?a=1&a=%2F"),
        ("/v1", "/models", "/v1/models"),
        ("/api/v4", "/v1/files/a%2Fb..c", "/api/v4/files/a%2Fb..c"),
        ("/api/v4", "/v1beta/x", "/api/v4/v1beta/x"),
        ("/api/v4", "//elsewhere.test/x", "/api/v4//elsewhere.test/x"),
        ("", "/v1/models", "/v1/models"),
        ("", "/@elsewhere.test/x", "/@elsewhere.test/x"),
        ("", "http://elsewhere.test/x", "/x"),
        ("/openai?api-version=1", "/v1/models?a=b", "/openai/models?a=b&api-version=1"),
        ("/openai?api-version=1", "/v1/models?api-version=2", "/openai/models?api-version=2"),
    ],
)
async def test_the_path_goes_under_the_upstreams_base(upstream, serve, base, asked, sent):
    await raw(await serve(upstream=upstream.origin + base), f"GET {asked} HTTP/1.1")
    assert [request.target for request in upstream.requests] == [sent]


@pytest.mark.parametrize(
    "path", ["/v1/../x", "/v1/%2e%2E/x", "/v1/..%2fx", "/v1/%252e%252e/x", "/v1/..\\x", "/..;/x", "/..", "*"]
)
async def test_no_path_leaves_the_base(upstream, proxy, path):
    assert " 400 " in await raw(proxy, f"OPTIONS {path} HTTP/1.1")
    assert not upstream.requests


async def test_azures_paths_are_watched(upstream, serve):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    target = "/openai/deployments/d/chat/completions?api-version=2025-01-01"
    response = await (await serve(upstream=upstream.origin)).http.post(target, json={"messages": [{"role": "user"}]})
    assert CHAT.read(response).text == "42"
    assert [request.target for request in upstream.requests] == [target] * 2


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/responses/resp_1"),
        ("GET", "/v1/chat/completions"),
        ("POST", "/v1/responses/compact"),
        ("DELETE", "/v1/f"),
    ],
)
async def test_anything_else_is_not_watched(upstream, proxy, method, path):
    upstream.script(stall := CHAT.reply("Hm."))
    response = await proxy.http.request(method, path, headers={"Accept-Encoding": "br"})
    (request,) = upstream.requests
    assert (request.method, response.content, proxy.lines()) == (method, stall.body, [])
    assert request.headers["accept-encoding"] == "br" and "x-unstall" not in request.headers


async def test_head_and_no_content_have_no_body(upstream, proxy):
    upstream.script(Reply([b"12345"]), Reply([b""], status=204))
    assert (await proxy.http.head("/v1/files/f")).headers["content-length"] == "5"
    assert (await proxy.http.delete("/v1/files/f")).status_code == 204


@pytest.mark.parametrize("sized", [True, False])
async def test_an_unwatched_upload_streams_and_has_no_limit(upstream, serve, sized):
    block = bytes(range(256)) * 4096

    async def upload():
        yield block
        while not upstream.connections:  # The upstream hears of it before it has ended.
            await asyncio.sleep(0.01)
        yield block

    proxy = await serve(max_request_bytes=1000)
    await proxy.http.post(
        "/v1/files", content=upload(), headers={"Content-Length": str(2 * len(block))} if sized else {}
    )
    assert upstream.requests[0].body == 2 * block


async def test_an_unwatched_download_streams_and_stays_compressed(upstream, proxy):
    packed, gate = gzip.compress(b"audio" * 1000), asyncio.Event()
    upstream.script(
        Reply([packed[:20], gate, packed[20:]], "audio/mpeg", headers=[("Content-Encoding", "gzip")], sized=True)
    )
    async with proxy.http.stream("POST", "/v1/audio/speech") as response:
        chunks = response.aiter_raw()
        seen = await read_until(chunks, packed[:20])
        gate.set()
        assert seen + b"".join([chunk async for chunk in chunks]) == packed
    assert (response.headers["content-encoding"], response.headers["content-length"]) == ("gzip", str(len(packed)))


async def test_a_watched_reply_that_is_compressed_all_the_same_is_relayed(upstream, proxy):
    upstream.script(Reply([gzip.compress(body := CHAT_JSON.reply("Hm.").body)], headers=[("Content-Encoding", "gzip")]))
    assert (await proxy.ask(CHAT_JSON)).content == body
    assert upstream.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize(
    ("name", "pack"), [("gzip", gzip.compress), ("zstd", zstd.compress), ("deflate", zlib.compress)]
)
async def test_a_compressed_request_goes_as_it_came_and_is_recovered(wire, upstream, proxy, name, pack):
    upstream.script(wire.reply("Hm."), wire.reply(text="42"))
    packed = pack(json.dumps(wire.request()).encode())
    assert wire.read(await proxy.http.post(wire.path, content=packed, headers={"Content-Encoding": name})).text == "42"
    first, retry = upstream.requests
    assert (first.body, first.headers["content-encoding"]) == (packed, name)
    assert retry.json["model"] == "m" and "content-encoding" not in retry.headers


@pytest.mark.parametrize(
    ("body", "encoding"),
    [
        (b"{oops", None),
        (b"[1]", None),
        (b"", None),
        (b"\xff", None),
        (b'{"a":' * 99_999, None),
        (b"x", "gzip"),
        (b"x", "br"),
    ],
    ids=range(7),
)
async def test_a_request_that_we_cannot_read_is_for_the_upstream_to_judge(upstream, proxy, body, encoding):
    upstream.script(verdict := json_reply({"error": "no"}, 400))
    response = await proxy.http.post(
        CHAT.path, content=body, headers={"Content-Encoding": encoding} if encoding else {}
    )
    assert (upstream.requests[0].body, response.status_code, response.content) == (body, 400, verdict.body)


@pytest.mark.parametrize("path", [CHAT.path, "/v1/embeddings"])
async def test_request_headers_go_on_as_they_came_but_for_those_of_the_hop(upstream, proxy, path):
    kept = [
        ("authorization", "Bearer k"),
        ("cookie", "a=1"),
        ("cookie", "b=2"),
        ("x-forwarded-for", "192.0.2.1"),
        ("x-request-id", "req_1"),
        ("traceparent", f"00-{'a' * 32}-{'b' * 16}-01"),
        ("x-long", "x" * 16_000),
    ]
    hop = "Connection: keep-alive, X-Hop\nX-Hop: 1\nKeep-Alive: 5\nTE: trailers\nProxy-Authorization: p"
    hop += "\nContent-Length: 2"
    await raw(proxy, "\n".join([f"POST {path} HTTP/1.1", hop, *(f"{name}: {value}" for name, value in kept)]), b"{}")
    ours = ("content-length", "accept-encoding", "x-unstall")
    got = [pair for pair in upstream.requests[0].pairs if pair[0] not in ours]
    assert got == [("host", f"127.0.0.1:{upstream.port}"), *kept]


async def test_the_clients_address_is_added_only_on_request(upstream, serve):
    await raw(
        await serve(add_forwarded=True), "GET /v1/models HTTP/1.1\nX-Forwarded-For: 192.0.2.1\nX-Forwarded-Proto: https"
    )
    added = [upstream.requests[0].headers[f"x-forwarded-{name}"] for name in ("for", "proto", "host")]
    assert added == ["192.0.2.1, 127.0.0.1", "https", "client.test"]


@pytest.mark.parametrize("path", [CHAT.path, "/v1/embeddings"])
async def test_redirects_and_cookies_are_passed_on_and_never_followed_or_kept(upstream, proxy, path):
    kept = [("location", f"{upstream.origin}/moved"), ("set-cookie", "a=1"), ("set-cookie", "b=2"), ("server", "up")]
    kept += [("date", "Sat, 02 Jan 2027 00:00:00 GMT"), ("x-long", "x" * 20_000)]
    upstream.script(json_reply({}, 307, headers=[*kept, ("Connection", "X-Hop"), ("X-Hop", "1")]))

    response = await proxy.http.post(path, json={})
    proxy.http.cookies.clear()
    await proxy.http.post(path, json={})

    ours = ("content-", "x-unstall")
    assert (response.status_code, [p for p in response.headers.multi_items() if not p[0].startswith(ours)]) == (
        307,
        kept,
    )
    assert [(request.target, "cookie" in request.headers) for request in upstream.requests] == [(path, False)] * 2


async def test_a_websocket_upgrade_gets_426(upstream, proxy):
    assert " 426 " in await raw(proxy, "GET /v1/responses HTTP/1.1\nConnection: Upgrade\nUpgrade: websocket")
    assert not upstream.requests


async def test_a_request_that_offers_http2_keeps_its_body(upstream, proxy):
    offer = "Connection: Upgrade, HTTP2-Settings\nUpgrade: h2c\nHTTP2-Settings: AAA"
    assert " 200 " in await raw(proxy, f"POST {CHAT.path} HTTP/1.1\n{offer}\nContent-Length: 8", b'{"a": 1}')
    assert (upstream.requests[0].body, "http2-settings" in upstream.requests[0].headers) == (b'{"a": 1}', False)


async def test_our_endpoints_move_to_the_admin_port(upstream, serve):
    proxy = await serve(admin_port=0, admin_host="127.0.0.2")
    admin = proxy.server.urls[1]
    assert admin.startswith("http://127.0.0.2:") and proxy.url.startswith("http://127.0.0.1:")
    assert (await proxy.http.get(f"{admin}/healthz")).json() == {"status": "ok"}
    assert (await proxy.http.get(f"{admin}/v1/models")).status_code == 404
    assert (await proxy.http.get("/healthz")).json() == {}
    assert [request.target for request in upstream.requests] == ["/v1/healthz"]


@pytest.fixture
async def secure(tmp_path):
    """An upstream behind TLS, and its self-signed certificate."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=test -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    upstream = await Upstream().start(tls)
    upstream.script(json_reply({"over": "tls"}))
    yield upstream, certificate
    await upstream.stop()


async def test_tls_is_verified_and_a_custom_ca_is_trusted(secure, serve):
    upstream, certificate = secure
    for host, trusted in (("127.0.0.1", None), ("localhost", certificate)):
        proxy = await serve(upstream=f"https://{host}:{upstream.port}", ca_file=trusted)
        assert "certificate is not trusted" in (await proxy.http.get("/v1/models")).json()["error"]["message"]
    proxy = await serve(upstream=f"https://127.0.0.1:{upstream.port}", ca_file=certificate)
    assert (await proxy.http.get("/v1/models")).json() == {"over": "tls"}


@pytest.mark.parametrize("bypassed", [False, True])
async def test_the_proxy_variables_are_followed(upstream, serve, monkeypatch, bypassed):
    middleman = await Upstream().start()
    middleman.script(json_reply({}))
    monkeypatch.setenv("http_proxy", middleman.origin)
    monkeypatch.setenv("no_proxy", "example.test,127.0.0.1" if bypassed else "example.test")
    try:
        assert (await (await serve()).http.get("/v1/models")).status_code == httpx.codes.OK
    finally:
        await middleman.stop()
    assert [request.target for request in middleman.requests] == ([] if bypassed else [f"{upstream.origin}/v1/models"])


@pytest.mark.parametrize("value", ["of", "disabled", "observe, please"])
async def test_an_unknown_value_of_our_header_is_refused(upstream, proxy, value):
    response = await proxy.ask(CHAT, headers={"x-unstall": value})
    assert (response.status_code, response.json()["error"]["code"], upstream.requests) == (400, "invalid_header", [])
