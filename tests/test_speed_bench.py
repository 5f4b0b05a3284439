"""The speed benchmark scores a wrong reply as an error, and so a peer cannot win by doing less."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

import pytest

from bench.speed import measure as measuring
from bench.speed.check import REQUESTS, check
from bench.speed.lanes import lanes
from bench.speed.load import Exchange
from bench.speed.measure import Sample, measure
from bench.speed.peers import PEERS, Hop
from bench.speed.report import report
from bench.speed.upstream import Upstream
from bench.speed.verify import fault
from bench.speed.workloads import KB, SUITES, Workload, on_each_api
from tests.harness.proxy import running_proxy
from unstall.config.settings import Settings

TINY = Workload("", thoughts=4, answers=4, connections=2, seconds=0)
PLAIN = on_each_api(*(replace(TINY, name=shape, shape=shape) for shape in ("text", "inline", "call")))
STREAMED = [replace(workload, name=f"{workload.name}-stream", stream=True, gap=0.001) for workload in PLAIN]


def each(workloads):
    return pytest.mark.parametrize("workload", workloads, ids=lambda workload: workload.name)


def scripted(workload):
    lane = lanes(workload, seed=1)[0]
    return lane, lane.script.attempts[-1].body


def judged(lane, body, verbatim=False):
    return fault(lane, Exchange(0, 200, body), verbatim)


@pytest.fixture(scope="module")
def upstream():
    with closing(Upstream()) as running:
        yield running


@pytest.fixture
def direct(upstream, tmp_path):
    return Hop(PEERS["direct"], upstream.port, tmp_path / "direct.log")


@each(PLAIN + STREAMED)
def test_only_a_gateway_may_write_the_json_anew(workload):
    lane, body = scripted(workload)
    respaced = body.replace(b'"id":', b'"id": ')
    assert not judged(lane, body, verbatim=True)
    assert not judged(lane, respaced)
    assert judged(lane, respaced, verbatim=True)


@each(PLAIN + STREAMED)
def test_altered_cut_doubled_or_swapped_output_is_an_error(workload):
    lane, body = scripted(workload)
    neighbours = lanes(workload, seed=1)[1].script.attempts[0].body
    for wrong in (body.replace(b"Well", b"Will"), body[:-3], body * 2, neighbours, b""):
        assert judged(lane, wrong)


@each(STREAMED)
def test_a_dropped_delta_or_ending_is_an_error(workload):
    lane, body = scripted(workload)
    events = body.split(b"\n\n")[:-1]
    framing = (b'"role"', b"response.created", b"response.in_progress", b".added", b".done", b"_start", b"block_stop")
    needed = [i for i, event in enumerate(events) if b"completed\n" in event or not any(f in event for f in framing)]
    assert len(needed) > workload.units
    for index in needed:
        assert judged(lane, b"\n\n".join([*events[:index], *events[index + 1 :], b""]))


@each([*PLAIN[:3], *STREAMED[:3]])
def test_a_stall_that_reaches_the_client_is_an_error(workload):
    lane, answer = scripted(replace(workload, stall=True))
    assert not judged(lane, answer)
    assert judged(lane, lane.script.attempts[0].body)
    assert judged(lane, lane.script.attempts[0].body + answer)


def test_a_failure_is_an_error_even_with_the_right_body():
    lane, body = scripted(PLAIN[0])
    assert fault(lane, Exchange(0, 502, body), verbatim=False)
    assert fault(lane, Exchange(0, 200, body, failure="connection lost"), verbatim=False)


@each([*STREAMED[:2], replace(PLAIN[0], encoding="zstd"), replace(STREAMED[0], name="split", split=50)])
def test_a_direct_connection_passes(workload, direct, upstream):
    sample = measure(workload, direct, upstream, seed=1)
    assert (sample.requests, sample.faults) == (2, [])
    assert ("event_p50_ms" in sample.figures) == workload.stream


@each([*STREAMED[:2], replace(PLAIN[0], encoding="zstd")])
def test_the_httpx_check_passes_right_replies_and_fails_a_stall(workload, direct, upstream):
    assert check(workload, direct, upstream, seed=1) == []
    # With no proxy in between, the client gets the stall and the answer in turn.
    assert len(check(replace(workload, stall=True), direct, upstream, seed=1)) == (REQUESTS + 1) // 2


def test_lost_input_is_an_error_and_earns_no_throughput(direct, upstream, monkeypatch):
    def expecting_more(workload, seed):
        return [replace(lane, script=replace(lane.script, request_size=9 * KB)) for lane in lanes(workload, seed)]

    monkeypatch.setattr(measuring, "lanes", expecting_more)
    sample = measure(PLAIN[0], direct, upstream, seed=1)
    assert len(sample.faults) == 2
    assert sample.figures == {"per_second": 0}


@pytest.mark.parametrize(("cpu", "faults", "result"), [(18, [], "met"), (19, [], "missed"), (1, ["cut"], "void")])
def test_a_target_is_met_only_by_right_replies(cpu, faults, result):
    samples = {"portkey": [Sample(1, 1, {"cpu_us": 90})], "unstall": [Sample(1, 1, {"cpu_us": cpu}, faults)]}
    assert f"| at least 5 | {result}" in report(SUITES["targets"], {"chat-1kb": samples})


@each(on_each_api(replace(TINY, name="1kb", size=KB), replace(TINY, name="400kb", size=400 * KB)))
def test_a_request_has_its_size_and_depends_on_the_seed_alone(workload):
    first, again, other = (lanes(replace(workload, name=str(n)), seed)[0].body for n, seed in enumerate((1, 1, 2)))
    assert len(first) == pytest.approx(workload.size, rel=0.1)
    assert first == again != other
    assert len(json.loads(first)["input" if workload.api == "responses" else "messages"]) > workload.size / (2 * KB)


@each([w for w in SUITES["wide"] if w.stall and w.name.endswith("small") and not w.flags])
async def test_unstall_recovers_the_benchmarks_stalls(workload, upstream, tmp_path):
    async with running_proxy(Settings(upstream=f"http://127.0.0.1:{upstream.port}/v1", port=0)) as proxy:
        hop = Hop(PEERS["direct"], proxy.port, tmp_path / "log")
        assert await asyncio.to_thread(check, workload, hop, upstream, seed=1) == []
