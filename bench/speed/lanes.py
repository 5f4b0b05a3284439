"""A lane is one client connection: the request that it repeats, and what the upstream answers.

Each request carries its lane's mark. So the upstream finds its script without parsing JSON, and afterwards its notes
pair up with the client's, whatever the peer between them did with the connections.
"""

import gzip
import re
from compression import zstd
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from random import Random

from bench.speed.history import request_body
from bench.speed.replies import Writes, reply, speech
from bench.speed.workloads import Workload

CODECS = {"gzip": gzip, "zstd": zstd}
MARK = "lane-{:06}"
MARKED = re.compile(rb"lane-(\d{6})")
# Neighbouring lanes get different replies, so that bytes sent down the wrong connection show.
VARIANTS = 4
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
JSON = "application/json"


@dataclass(frozen=True)
class Attempt:
    body: bytes
    wire: list[bytes]  # the HTTP response, write by write
    ends: list[int]  # how much of the body has left after each write


@dataclass(frozen=True)
class Script:
    attempts: list[Attempt]  # played in a cycle; the last is the one that the client should get
    gap: float
    request_size: int


@dataclass(frozen=True)
class Lane:
    workload: Workload
    start: float
    head: str  # the request line and this lane's own headers
    body: bytes
    script: Script

    def whole_head(self, port: int, headers: dict[str, str]) -> bytes:
        fields = {"host": f"127.0.0.1:{port}", **headers}
        return (self.head + "".join(f"{name}: {value}\r\n" for name, value in fields.items()) + "\r\n").encode()


def lanes(workload: Workload, seed: int, first: int = 0) -> list[Lane]:
    result = []
    for index in range(workload.connections):
        head, body, script = template(workload, f"{seed}/{index % VARIANTS}")
        blank, mark = MARK.format(0), MARK.format(first + index)
        head, body = head.replace(blank, mark), body.replace(blank.encode(), mark.encode(), 1)
        if workload.encoding:
            head += f"content-encoding: {workload.encoding}\r\n"
            body = CODECS[workload.encoding].compress(body)
        if workload.api == "messages":
            head += "anthropic-version: 2023-06-01\r\n"
        if workload.own_keys:
            head += f"x-api-key: {seed}-{index}\r\n"
        if body:
            head += f"content-length: {len(body)}\r\n"
        result.append(Lane(workload, workload.ramp * index / workload.connections, head, body, script))
    return result + (lanes(workload.beside, seed, len(result)) if workload.beside else [])


@lru_cache(maxsize=4 * VARIANTS)
def template(workload: Workload, seed: str) -> tuple[str, bytes, Script]:
    rng, mark = Random(seed), MARK.format(0)
    if workload.kind == "page":
        return f"GET {workload.path} HTTP/1.1\r\n", b"", Script([], 0, 0)
    if workload.kind == "download":
        file = attempt(workload, [[rng.randbytes(workload.size)]], "application/octet-stream")
        return f"GET /v1/files/{mark}/content HTTP/1.1\r\n", b"", Script([file], 0, 0)
    if workload.kind == "upload":
        path, media = "/v1/files", f"multipart/form-data; boundary={(boundary := rng.randbytes(16).hex())}"
        part = f'--{boundary}\r\ncontent-disposition: form-data; name="file"; filename="{mark}"\r\n\r\n'
        body = part.encode() + rng.randbytes(workload.size) + f"\r\n--{boundary}--\r\n".encode()
        attempts = [attempt(workload, [[b'{"id":"file-1","object":"file"}']], JSON)]
    else:
        path, media, body = workload.prefix + PATHS[workload.api], JSON, request_body(workload, rng, mark)
        speeches = [speech(workload, rng, stalled) for stalled in ((True, False) if workload.stall else (False,))]
        reply_media = "text/event-stream" if workload.stream else JSON
        attempts = [attempt(workload, reply(workload, rng, said), reply_media) for said in speeches]
    return f"POST {path} HTTP/1.1\r\ncontent-type: {media}\r\n", body, Script(attempts, workload.gap, len(body))


def attempt(workload: Workload, writes: Writes, media: str) -> Attempt:
    body = b"".join(event for write in writes for event in write)
    head = f"HTTP/1.1 200 OK\r\ncontent-type: {media}\r\n".encode()
    if not workload.stream:
        return Attempt(body, [head + b"content-length: %d\r\n\r\n" % len(body) + body], [len(body)])
    if step := workload.split:
        writes = [[whole[at : at + step]] for whole in map(b"".join, writes) for at in range(0, len(whole), step)]
    if not workload.gap:
        writes = [[event for write in writes for event in write]]
    wire = [b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in write) for write in writes]
    wire[0] = head + b"transfer-encoding: chunked\r\n\r\n" + wire[0]
    wire[-1] += b"0\r\n\r\n"
    return Attempt(body, wire, list(accumulate(sum(map(len, write)) for write in writes)))
