"""Ties deploy/ and its docs to the code. scripts/check-deploy runs the slower checks, in deploy_checks.py."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from unstall.config.sources import load
from unstall.telemetry.metrics import Metrics

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
SAMPLES = [sample for family in Metrics().registry.collect() for sample in family.samples]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.asynccontextmanager
async def process(*command, **options):
    started = await asyncio.create_subprocess_exec(*command, **options)
    try:
        yield started
    finally:
        if started.returncode is None:
            started.kill()
        await started.communicate()


@contextlib.asynccontextmanager
async def server(*command, **options):
    """`unstall serve` in a process of its own, once it listens."""
    async with process(*command, stderr=subprocess.PIPE, **options) as started:
        assert b"listening" in await started.stderr.readline()
        yield started


async def eventually(ask, is_good):
    answer = None
    for _ in range(300):
        try:
            if is_good(answer := await ask()):
                return answer
        except httpx.ConnectError:
            pass
        await asyncio.sleep(0.2)
    pytest.fail(f"still {answer}")


def test_queries_use_real_metrics_labels_and_values():
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    text = "\n".join([*QUERIES, *variables, (DEPLOY / "monitoring/alerts.yaml").read_text()])
    selectors = re.findall(r"\b(unstall_\w+)(?:\{(.*?)\})?", text)
    assert len(selectors) > len(QUERIES)
    for name, matchers in selectors:
        series = [sample.labels for sample in SAMPLES if sample.name == name]
        assert series, name
        for label, pattern in re.findall(r'(\w+)=~?"([^$"]+)"', matchers):
            for choice in pattern.split("|"):
                assert any(re.fullmatch(choice, labels[label]) for labels in series), (name, label, choice)


def test_the_docs_list_every_metric_and_alert():
    docs = (ROOT / "docs/monitoring.md").read_text()
    names = {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in SAMPLES if "unstall" in sample.name}
    assert set(re.findall(r"^\| `(unstall_\w+)`", docs, re.M)) == names
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "monitoring/alerts.yaml").read_text())
    assert re.findall(r"^\| `(Unstall\w+)`", docs, re.M) == alerts


@pytest.mark.parametrize("folder", ["compose", "kubernetes/shared", "kubernetes/sidecar"])
def test_a_deployments_variables_are_valid_and_fit_its_ports_and_limits(folder, monkeypatch):
    text = "\n".join(path.read_text() for path in (DEPLOY / folder).glob("*.yaml"))
    text = re.sub(r"\$\{\w+:-(\w+)\}", r"\1", text)
    for name, value in re.findall(r'(UNSTALL_\w+)(?:=|: |, value: )"?([^"\s]+)', text):
        monkeypatch.setenv(name, value)
    settings = load({})

    ports = re.findall(r'(?:containerPort: |prometheus.io/port: "|127\.0\.0\.1:)(\d+)', text)
    assert set(map(int, ports)) == {settings.port, settings.admin_port}
    (seconds,) = re.findall(r"(?:terminationGracePeriodSeconds|stop_grace_period): (\d+)", text)
    assert int(seconds) > settings.drain_delay + settings.shutdown_grace
    (megabytes,) = re.findall(r"(?:mem_limit|limits:\s+memory): (\d+)(?:m|Mi)", text)
    assert int(megabytes) >= (2 * settings.max_held_total_bytes + 8 * settings.max_request_bytes) / 2**20 + 128


@pytest.mark.parametrize("given", ["variable", "file"])
async def test_the_health_check_finds_the_port_in_a_variable_or_the_file(given, upstream, tmp_path):
    port, file = free_port(), tmp_path / "unstall.toml"
    file.write_text(f"port = 0\nadmin_port = {port}")
    variables = {"UNSTALL_PORT": str(port)} if given == "variable" else {"UNSTALL_CONFIG": str(file)}
    env = os.environ | variables | {"http_proxy": upstream.origin, "no_proxy": ""}

    async def check():
        async with process(sys.executable, "-m", "unstall.commands.health", env=env, stderr=subprocess.PIPE) as checker:
            return await checker.wait(), await checker.stderr.read()

    assert await check() == (1, b"unhealthy: [Errno 111] Connection refused\n")
    async with server(sys.executable, "-m", "unstall", "serve", "--upstream", upstream.origin, env=env):
        assert await check() == (0, b"")
    assert upstream.requests == []
