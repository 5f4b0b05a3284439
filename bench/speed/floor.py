"""The least that a relay on uvicorn and aiohttp can cost. It reads no reply, and has no guard, log or limit."""

import sys

import aiohttp
import uvicorn
from starlette.types import Receive, Scope, Send
from yarl import URL

_OF_ONE_HOP = (b"host", b"connection", b"keep-alive", b"transfer-encoding")


class Relay:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.session: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.session is None:
            connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
            self.session = aiohttp.ClientSession(connector=connector, cookie_jar=jar, auto_decompress=False)
        pieces = [(message := await receive())["body"]]
        while message.get("more_body"):
            pieces.append((message := await receive())["body"])
        fields = [(name.decode(), value.decode()) for name, value in scope["headers"] if name not in _OF_ONE_HOP]
        url = URL(self.origin + scope["path"], encoded=True)
        async with self.session.request(scope["method"], url, headers=fields, data=b"".join(pieces)) as reply:
            headers = [pair for pair in reply.raw_headers if pair[0].lower() not in _OF_ONE_HOP]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            while piece := await reply.content.readany():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})


if __name__ == "__main__":
    origin, port = sys.argv[1:]
    uvicorn.run(Relay(origin), port=int(port), http="zttp", ws="none", lifespan="off", access_log=False, backlog=8192)
