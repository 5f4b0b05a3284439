"""Connections to the upstream: which are used again, what is sent again, and how a break shows."""

import asyncio
import contextlib
import select
import socket
import sys
import threading
import time

import httpx
import pytest

from tests.harness.proxy import until
from tests.harness.upstream import CUT, HANG, RESET, Reply, Upstream, json_reply, refusal
from tests.harness.wires import CHAT, chunk, event

SURPLUS = b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nprivate"


@pytest.fixture(params=["http", "https"])
def scheme(request):
    return request.param


@pytest.fixture
async def pair(scheme, authority, serve):
    """An upstream, with or without TLS, and a proxy before it."""
    upstream = await Upstream().start(authority[1] if scheme == "https" else None)
    yield upstream, await serve(upstream=f"{scheme}://127.0.0.1:{upstream.port}/v1", ca_file=authority[0])
    await upstream.stop()


@pytest.fixture
def no_probation(monkeypatch):
    """As with an upstream that is known to keep its connections open."""
    monkeypatch.setattr("unstall.proxy.pool.PROBATION_SECONDS", 0)


def raw(*pieces):
    return Reply([], before=[*pieces, HANG])


def in_chunks(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


def connections(upstream):
    return len({request.dropped for request in upstream.requests})


async def received(proxy, method, path, **options):
    """What came of a reply's body, and whether it ended properly."""
    seen = b""
    with contextlib.suppress(httpx.RemoteProtocolError):
        async with asyncio.timeout(10), proxy.http.stream(method, path, **options) as response:
            async for piece in response.aiter_raw():
                seen += piece
            return seen, True
    return seen, False


@pytest.mark.parametrize("delay", [0, 0.005, 0.3])
async def test_no_turn_fails_on_an_upstream_that_closes_soon_after_each_reply(wire, upstream, proxy, delay):
    def respond(request):
        if sum(each.dropped is request.dropped for each in upstream.requests) > 1:
            return raw()  # It is about to close this connection.
        reply = wire.reply("Hm.", "42" * (b"Hm." in request.body))
        head = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nKeep-Alive: timeout=5\r\n" % reply.kind.encode()
        return raw(head + b"Transfer-Encoding: chunked\r\n\r\n" + in_chunks(reply.body, b""), delay, CUT)

    upstream.respond = respond
    assert [wire.read(await proxy.ask(wire)).text for _ in range(10)] == ["42"] * 10
    assert len(upstream.requests) == 20


async def test_an_upstream_that_keeps_connections_open_gets_them_used_again(upstream, proxy, monkeypatch):
    monkeypatch.setattr("unstall.proxy.pool.PROBATION_SECONDS", 0.5)
    upstream.respond = lambda request: CHAT.reply(text="42") if request.body else json_reply({})
    async with asyncio.timeout(20):
        while len(upstream.requests) - connections(upstream) < 10:
            await proxy.http.get("/v1/models")
    upstream.requests.clear()
    for _ in range(2):
        await proxy.ask(CHAT)
    assert connections(upstream) == 2, "that says nothing of what it does after a stream"


async def test_an_upstream_that_begins_to_close_early_loses_that_trust(pair):
    upstream, proxy = pair
    upstream.respond = lambda _: json_reply({})
    async with asyncio.timeout(20):
        while len(upstream.requests) == connections(upstream):
            await proxy.http.get("/v1/models")
    upstream.respond = lambda _: raw(SURPLUS, 0.05, CUT)
    await proxy.http.get("/v1/models")
    await upstream.requests[-1].dropped.wait()
    await asyncio.sleep(0.05)
    upstream.requests.clear()
    statuses = [(await proxy.http.get("/v1/models")).status_code for _ in range(5)]
    assert (statuses, connections(upstream)) == ([200] * 5, 5)


@pytest.mark.parametrize("ending", [CUT, RESET])
@pytest.mark.parametrize("method", ["POST", "DELETE"])
async def test_a_request_that_the_upstream_read_is_not_sent_again(no_probation, pair, method, ending):
    upstream, proxy = pair
    upstream.script(json_reply({}), raw(ending), json_reply({}))
    statuses = [(await proxy.http.request(method, CHAT.path, json={})).status_code for _ in range(2)]
    assert (statuses, len(upstream.requests), connections(upstream)) == ([200, 502], 2, 1)


@contextlib.contextmanager
def threaded(handle, tls):
    """A server outside the event loop, which can act while the proxy is busy. Yields its port."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                peer = listener.accept()[0]
                with tls.wrap_socket(peer, server_side=True) if tls else peer as peer:
                    handle(peer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what was acknowledged")
async def test_a_request_that_crosses_the_upstreams_close_is_sent_again(
    no_probation, scheme, authority, serve, monkeypatch
):
    from unstall.proxy.pool import Monitor

    seen, close, begin = [], threading.Event(), Monitor.begin_request

    def handle(peer):
        seen.append(peer.recv(9999))
        peer.sendall(SURPLUS)
        close.wait(20)

    def begin_as_it_closes(monitor):
        begin(monitor)
        if monitor.idle_since:
            close.set()
            select.select([monitor._socket.fileno()], [], [], 20)

    monkeypatch.setattr(Monitor, "begin_request", begin_as_it_closes)
    with threaded(handle, authority[1] if scheme == "https" else None) as port:
        proxy = await serve(upstream=f"{scheme}://127.0.0.1:{port}", ca_file=authority[0])
        assert [(await proxy.http.post(CHAT.path, json={})).status_code for _ in range(2)] == [200, 200]
    assert (len(seen), close.is_set()) == (2, True)


@pytest.mark.parametrize("surplus", [SURPLUS, SURPLUS[:20], b"?"], ids=["reply", "half", "junk"])
@pytest.mark.parametrize("when", ["with the head", "with the end", "later"])
@pytest.mark.parametrize("sized", [True, False])
async def test_a_connection_with_surplus_bytes_is_not_used_again(no_probation, pair, sized, when, surplus):
    upstream, proxy = pair
    head = b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % (b"Content-Length: 2" if sized else b"Transfer-Encoding: chunked")
    body, idle, sent = b"{}" if sized else in_chunks(b"{}", b""), asyncio.Event(), asyncio.Event()
    plays = {
        "with the head": [head + body + surplus],
        "with the end": [head, 0.02, body + surplus],
        "later": [head + body, idle, surplus, sent.set],
    }
    upstream.script(raw(*plays[when]), json_reply("mine"))
    first = await proxy.http.get("/v1/models")
    if when == "later":
        idle.set()
        await sent.wait()
    assert ((await proxy.http.get("/v1/models")).text, connections(upstream)) == ('"mine"', 2)
    assert first.text == "{}" or (when, surplus, first.status_code) == ("with the head", b"?", 502)


@pytest.mark.parametrize(("path", "events"), [(CHAT.path, 0), (CHAT.path, 1), ("/v1/audio/speech", 2000)])
@pytest.mark.parametrize("bad", [b"zz\r\n", b"-1\r\n", b"f" * 20 + b"\r\n", b"1\r\nlong\r\n", b"0\r\nno trailer\r\n"])
async def test_broken_chunking_breaks_the_reply_at_once(pair, path, events, bad):
    upstream, proxy = pair
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    thoughts = [event(chunk(reasoning_content="Hm."))] * events
    upstream.script(raw(head + in_chunks(*thoughts), 0.05, bad))
    seen, whole = await received(proxy, "POST", path, json=CHAT.request())
    assert (seen.startswith(b"".join(thoughts[:1])), whole) == (True, False)


@pytest.mark.parametrize("pause", [0, 0.02])
@pytest.mark.parametrize("ending", [CUT, RESET])
async def test_a_reply_without_a_length_ends_with_a_close_but_not_with_a_reset(pair, ending, pause):
    upstream, proxy = pair
    upstream.script(raw(b"HTTP/1.1 200 OK\r\n\r\none", 0.05, b"two", pause, ending))
    seen, whole = await received(proxy, "GET", "/v1/files/f/content")
    assert whole == (ending == CUT)
    assert seen == b"onetwo" or (seen, ending, pause) == (b"one", RESET, 0)  # A reset can overtake the last write.


async def test_tls_that_ends_without_its_closing_alert_still_ends_a_reply_without_a_length(authority, serve):
    def handle(peer):
        peer.recv(9999)
        peer.sendall(b"HTTP/1.1 200 OK\r\n\r\nall")
        time.sleep(0.05)

    with threaded(handle, authority[1]) as port:
        proxy = await serve(upstream=f"https://127.0.0.1:{port}", ca_file=authority[0])
        assert await received(proxy, "GET", "/v1/files/f/content") == (b"all", True)


@pytest.mark.parametrize("path", [CHAT.path, "/v1/files"])
async def test_a_refusal_that_comes_during_an_upload_reaches_the_client(scheme, authority, serve, path):
    body = refusal("Wrong key").body

    def handle(peer):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        peer.recv(9999)
        if scheme == "https":  # Under TLS, what is unread when a write fails is lost. So let the writes pause first.
            time.sleep(0.3)
        peer.sendall(b"HTTP/1.1 401 No\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    with threaded(handle, authority[1] if scheme == "https" else None) as port:
        proxy = await serve(upstream=f"{scheme}://127.0.0.1:{port}", ca_file=authority[0])
        replies = [await proxy.http.post(path, content=b'{"a": "%b"}' % (b"x" * 16_000_000)) for _ in range(4)]
    assert [(reply.status_code, reply.content) for reply in replies] == [(401, body)] * 4


@pytest.mark.parametrize("size", [0, 5, 500_000])
@pytest.mark.parametrize("value", ["Café à 東京".encode(), "Café".encode("latin-1")], ids=["utf-8", "latin-1"])
async def test_a_header_keeps_its_bytes_in_both_directions(no_probation, pair, value, size):
    upstream, proxy = pair
    upstream.respond = lambda _: json_reply({}, headers=[("x-title", value.decode("latin-1"))])
    for _ in range(2):
        response = await proxy.http.post(CHAT.path, headers={b"x-title": value}, content=(body := "é".encode() * size))
        request = upstream.requests[-1]
        assert (request.headers["x-title"].encode("latin-1"), request.body) == (value, body)
        assert dict(response.headers.raw)[b"x-title"] == value
    assert connections(upstream) == 1


async def test_a_ca_made_with_plain_openssl_is_trusted_for_its_own_names_only(authority, serve):
    certificate, tls = authority
    upstream = await Upstream().start(tls)
    upstream.script(json_reply({}))
    statuses = []
    for host, trusted in (("127.0.0.1", certificate), ("localhost", certificate), ("127.0.0.1", None)):
        proxy = await serve(upstream=f"https://{host}:{upstream.port}", ca_file=trusted)
        statuses.append((await proxy.http.get("/v1/models")).status_code)
    await upstream.stop()
    assert (statuses, len(upstream.requests)) == ([200, 502, 502], 1)


async def test_a_connection_that_is_never_answered_times_out(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = await serve(upstream=f"https://127.0.0.1:{silent.getsockname()[1]}", connect_timeout=0.1)
        response = await proxy.http.get("/v1/models?key=k")
    assert (response.status_code, "within 0.1 s" in response.text, "key=k" in response.text) == (504, True, False)


async def test_a_proxy_that_refuses_the_tunnel_is_named(upstream, serve, monkeypatch):
    monkeypatch.setenv("https_proxy", upstream.origin.replace("//", "//user:secret@"))
    monkeypatch.setenv("no_proxy", "example.test")
    response = await (await serve(upstream="https://upstream.test")).http.get("/v1/models")
    assert (response.status_code, "proxy" in response.text, "secret" in response.text) == (502, True, False)
    assert upstream.requests[0].headers["proxy-authorization"] == "Basic dXNlcjpzZWNyZXQ="
    await until(lambda: not upstream.connections)
