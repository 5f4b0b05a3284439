"""The image's steps without an engine, and a real Prometheus. Run by scripts/check-deploy, not by the default suite."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.harness.upstream import refusal
from tests.harness.wires import CHAT, MESSAGES
from tests.test_deploy import DASHBOARD, DEPLOY, QUERIES, ROOT, eventually, free_port, process, server
from unstall.core.outcome import Outcome

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
# What Kubernetes sets in every pod of a namespace with a Service named unstall.
SERVICE_LINKS = {
    "UNSTALL_SERVICE_HOST": "127.0.0.1",
    "UNSTALL_SERVICE_PORT": "8484",
    "UNSTALL_SERVICE_PORT_HTTP": "8484",
    "UNSTALL_PORT": "tcp://127.0.0.1:8484",
    "UNSTALL_PORT_8484_TCP": "tcp://127.0.0.1:8484",
    "UNSTALL_PORT_8484_TCP_PROTO": "tcp",
    "UNSTALL_PORT_8484_TCP_PORT": "8484",
    "UNSTALL_PORT_8484_TCP_ADDR": "127.0.0.1",
}


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.M)


@pytest.fixture
def image():
    """Follows the Dockerfile's COPY and RUN lines in a folder, and yields where /opt/unstall is."""
    with tempfile.TemporaryDirectory() as folder:
        top, source = Path(folder), Path(folder, "src")
        top.chmod(0o755)  # pytest's own folders are closed to other users.
        source.mkdir()
        admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
        for *names, target in (line.split() for line in instructions("COPY") if "--from" not in line):
            assert set(names) <= set(admitted)
            subprocess.run(["cp", "-R", *names, source / target], cwd=ROOT, check=True)
        python = os.environ.get("PYTHON") or sys.executable
        subprocess.run([python, "-m", "venv", "--without-pip", top / "base"], check=True)
        subprocess.run([sys.executable, "-m", "pip", "--python", top / "base", "install", "-q", "pip"], check=True)
        env = os.environ | {"PATH": f"{top}/base/bin:{os.defpath}"}
        for line in instructions("RUN"):
            subprocess.run(line.replace("/opt/", f"{top}/"), shell=True, cwd=source, env=env, check=True)
        shutil.rmtree(source)
        shutil.rmtree(top / "base")
        yield top / "unstall"


async def test_the_images_command_serves_without_root_in_a_clean_environment(image, upstream):
    port, admin = free_port(), free_port()
    env = dict(pair.split("=") for pair in instructions("ENV")[0].split())
    env["PATH"] = env["PATH"].replace("/opt/unstall", str(image)).replace("$PATH", os.defpath)
    assert env["UNSTALL_HOST"] == "0.0.0.0"
    env |= SERVICE_LINKS | {"UNSTALL_UPSTREAM": upstream.origin, "UNSTALL_ADMIN_PORT": str(admin)}
    user, group = map(int, instructions("USER")[0].split(":"))
    switch = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"] * (os.geteuid() == 0)
    command = json.loads(instructions("ENTRYPOINT")[0]) + json.loads(instructions("CMD")[0])
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]  # With no network of its own, it must not take 0.0.0.0:8484.
    check = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])

    async with (
        server(*switch, *command, env=env, cwd="/") as serving,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{admin}", trust_env=False) as http,
    ):
        assert not re.search(r"Uid:\s+0\s", Path(f"/proc/{serving.pid}/status").read_text())
        upstream.script(CHAT.reply("hm"), CHAT.reply(text="42"))
        assert CHAT.read(await http.post(f"http://127.0.0.1:{port}{CHAT.path}", json=CHAT.request())).text == "42"
        async with process(*switch, *check, env=env, cwd="/") as checker:
            assert await checker.wait() == 0
        page = (await http.get("/unstall/")).text
        assert "1 of 1 turn stalled" in page and "prefers-color-scheme" in page
        serving.terminate()
        await eventually(lambda: http.get("/readyz"), lambda reply: reply.status_code == 503)
        assert await serving.wait() == 0


async def send_every_kind_of_turn(proxy, upstream):
    for wire in (CHAT, MESSAGES):
        for replies in (
            [wire.reply(text="hi")],
            [wire.reply("hm"), wire.reply(text="42")],
            [wire.reply("hm", cut=True), wire.reply(text="42", usage=None)],
            [wire.reply("hm")] * 3,
            [wire.reply("hm")] * 3,
            [wire.reply("hm"), refusal(status=429)],
            [wire.reply("long" * 50_000)],
            [refusal(status=503)],
        ):
            upstream.script(*replies)
            await proxy.ask(wire, wire.request(model='odd "name"\\\n'))
    # No request is known to cause one.
    proxy.app.proxy.telemetry.record(Outcome("chat", result="error", reason="internal_error"), {})


async def test_every_query_has_data_in_a_real_prometheus(serve, upstream, tmp_path):
    proxy, port = await serve(admin_port=0, max_held_bytes="100KB", max_event_bytes="100KB"), free_port()
    target = {"job_name": "any", "static_configs": [{"targets": [proxy.server.urls[1].removeprefix("http://")]}]}
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [f"{DEPLOY}/monitoring/alerts.yaml"]}))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]

    async with (
        process("prometheus", *flags, "--log.level=warn", cwd=tmp_path),
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False) as http,
    ):

        async def values(query):
            query = re.sub(r"\$(job|upstream|api|model)", ".+", re.sub(r"\$__(range|rate_interval)", "5m", query))
            reply = await http.get("/query", params={"query": query})
            assert reply.status_code in (200, 503), reply.text  # 503 while it starts.
            results = reply.json()["data"]["result"] if reply.is_success else []
            return [value for result in results if not math.isnan(value := float(result["value"][1]))]

        async def alerts():
            (group,) = (await http.get("/rules")).json()["data"]["groups"]
            return {rule["name"]: rule["state"] != "inactive" for rule in group["rules"]}

        await eventually(lambda: values("up"), any)
        upstream.script(CHAT.reply(text="hi"), MESSAGES.reply(text="hi"))
        for wire in (CHAT, MESSAGES):
            await proxy.ask(wire, wire.request(model='odd "name"\\\n'))
        await eventually(lambda: values("sum(unstall_turns_total) == 2"), any)
        assert not any((await alerts()).values())

        for _ in range(3):
            await send_every_kind_of_turn(proxy, upstream)
        await eventually(lambda: values("sum(unstall_turns_total) == 53"), any)
        # Each stall was in a series that had never counted one, and none is lost to that.
        assert await values("sum(unstall_stalls_total - min_over_time(unstall_stalls_total[5m]))") == [30]
        for query in QUERIES:
            found = await values(query)
            assert found if query.startswith("unstall_held_bytes") else any(found), query
        for variable in DASHBOARD["templating"]["list"][1:]:
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert await values(f'{metric}{{{label}!=""}}')
        await eventually(alerts, lambda active: [name for name in active if not active[name]] == ["UnstallDown"])

        scraped = (await proxy.http.get(f"{proxy.server.urls[1]}/metrics")).content
        subprocess.run(["promtool", "check", "metrics"], input=scraped, check=True)
        proxy.server.should_exit = True
        await eventually(alerts, lambda active: active["UnstallDown"])
