"""Checks a peer as an ordinary client meets it: httpx, which streams, and sends back to back on a pooled connection."""

from dataclasses import replace

import httpx

from bench.speed.lanes import Lane, lanes
from bench.speed.load import TIME_LIMIT, Exchange
from bench.speed.peers import Hop
from bench.speed.upstream import Upstream
from bench.speed.verify import lane_faults
from bench.speed.workloads import Workload, shrunk

# Every request but the first finds a used connection, in the client's pool and in the peer's.
REQUESTS = 3


def check(workload: Workload, hop: Hop, upstream: Upstream, seed: int) -> list[str]:
    """What is wrong with the peer's replies to a few of the workload's requests."""
    (lane,) = lanes(replace(shrunk(workload), beside=None), seed)
    upstream.swap([lane.script])
    url = f"http://127.0.0.1:{hop.port}"
    with httpx.Client(base_url=url, headers=hop.headers[workload.api], timeout=TIME_LIMIT, trust_env=False) as client:
        asked = [ask(client, lane) for _ in range(REQUESTS)]
    served = upstream.swap([])[0]
    return [f"httpx: {problem}" for problem in lane_faults(lane, asked, len(served), hop.peer)]


def ask(client: httpx.Client, lane: Lane) -> Exchange:
    start, *fields = lane.head.splitlines()
    method, path, _ = start.split()
    headers = dict(field.split(": ", 1) for field in fields)
    try:
        with client.stream(method, path, headers=headers, content=lane.body) as response:
            return Exchange(0, response.status_code, response.read())
    except httpx.HTTPError as error:
        return Exchange(0, failure=repr(error))
