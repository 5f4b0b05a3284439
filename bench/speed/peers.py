"""The peers: how each is started, and what its processes cost."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import psutil

from bench.speed.history import MODEL
from bench.speed.lanes import PATHS, Lane

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache"
KEY = "sk-speed-benchmark-on-loopback"
START_LIMIT = 120


@dataclass(frozen=True)
class Peer:
    """`$name` in the command, the headers and the config file is filled in at the start."""

    command: tuple[str, ...]
    warm_up: float  # seconds of load after the start
    config: str = ""
    env: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    verbatim: bool = True
    drops: str = ""  # a channel of the reply that it does not pass on
    slow: bool = False


PEERS = {
    "direct": Peer((), warm_up=0.1),
    "nginx": Peer(("nginx", "-e", "stderr", "-p", "$folder", "-c", "$config"), warm_up=0.1, config="nginx.conf"),
    "floor": Peer((sys.executable, str(HERE / "floor.py"), "$origin", "$port"), 0.4, env={"PYTHONSAFEPATH": "1"}),
    "portkey": Peer(
        ("node", "$cache/portkey/node_modules/@portkey-ai/gateway/build/start-server.js", "--port=$port", "--headless"),
        # V8 optimises a function only after thousands of calls.
        warm_up=10,
        env={"NODE_ENV": "production"},
        headers={"x-portkey-provider": "$provider", "x-portkey-custom-host": "$upstream"},
        verbatim=False,
    ),
    "litellm": Peer(
        ("$cache/litellm/bin/litellm", "--config", "$config", "--host", "127.0.0.1", "--port", "$port"),
        warm_up=2,
        config="litellm.yaml",
        env={"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        verbatim=False,
        slow=True,
    ),
    "forge": Peer(
        (
            "$cache/forge/bin/python",
            "-m",
            "forge.proxy",
            "--backend-url",
            "$origin",
            "--port",
            "$port",
            "--no-serialize",
        ),
        warm_up=1,
        verbatim=False,
        drops="reasoning",
    ),
    # `Schedule` puts the Python in front. For a second after each kind of reply, it reuses no connection at once.
    "unstall": Peer(
        ("-m", "unstall", "serve", "--config=/dev/null", "--upstream", "$upstream", "--port", "$port"), warm_up=3
    ),
}


def isolated() -> bool:
    return [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"]


class Hop:
    """A running peer. The direct connection is a hop with no process."""

    def __init__(self, peer: Peer, upstream_port: int, log: Path, first: Lane | None = None) -> None:
        """A peer has started once it has relayed the turn `first`."""
        self.peer = peer
        self.port = free_port() if peer.command else upstream_port
        self.launcher: subprocess.Popen[bytes] | None = None
        self.processes: list[psutil.Process] = []
        self.start_seconds = self.idle_memory = 0.0
        values = {
            "cache": CACHE,
            "folder": log.parent,
            "config": log.parent / peer.config,
            "port": self.port,
            "upstream_port": upstream_port,
            "upstream": f"http://127.0.0.1:{upstream_port}/v1",
            "origin": f"http://127.0.0.1:{upstream_port}",
            "model": MODEL,
            "key": KEY,
        }

        def fill(text: str, api: str = "chat") -> str:
            return Template(text).safe_substitute(values, provider="anthropic" if api == "messages" else "openai")

        given = {"authorization": f"Bearer {KEY}"} | peer.headers
        self.headers = {api: {name: fill(text, api) for name, text in given.items()} for api in PATHS}
        if peer.config:
            (log.parent / peer.config).write_text(fill((HERE / peer.config).read_text()))
        if peer.command and first:
            try:
                self.start([fill(word) for word in peer.command], log, first)
            except BaseException:
                self.close()
                raise

    def start(self, command: list[str], log: Path, first: Lane) -> None:
        if not isolated():
            raise SystemExit("Portkey listens on every interface, so peers start only under scripts/bench-speed.")
        # The caller's own settings would make the run something other than the defaults.
        env = {k: v for k, v in os.environ.items() if not k.startswith("UNSTALL_") and not k.lower().endswith("_proxy")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        began = time.monotonic()
        with log.open("ab") as file:
            self.launcher = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env | self.peer.env
            )
        request = first.whole_head(self.port, self.headers[first.workload.api]) + first.body
        while not answers(self.port, request):
            if self.launcher.poll() is not None or time.monotonic() > began + START_LIMIT:
                raise SystemExit(f"{log.stem} did not start; see {log}")
            time.sleep(0.002)
        self.start_seconds = time.monotonic() - began
        # Count from the process that listens, which leaves out a profiler above it.
        server = next(p for p in tree(self.launcher.pid) if any(c.laddr.port == self.port for c in p.net_connections()))
        self.processes = tree(server.pid)

    def cpu_seconds(self) -> float:
        # The id that clock_getcpuclockid(3) gives on Linux: all threads, in nanoseconds, where /proc has 10 ms ticks.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self.processes)

    def reset_peak(self) -> None:
        for process in self.processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_memory(self) -> float:
        """Resident bytes, at their highest since the last reset."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.processes)
        return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)

    def close(self) -> None:
        if self.launcher is None or self.launcher.poll() is not None:
            return
        everyone = tree(self.launcher.pid)
        # Only the server is interrupted, so that a profiler sees it end and writes its output.
        with suppress(psutil.NoSuchProcess):
            (self.processes or everyone)[0].send_signal(signal.SIGINT)
        for process in psutil.wait_procs(everyone, timeout=15)[1]:
            process.kill()
        self.launcher.wait()


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def answers(port: int, request: bytes) -> bool:
    """An open port or a health check would not do: a server can put off loading what it needs for a turn."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=START_LIMIT) as probe:
        probe.sendall(request)
        with probe.makefile("rb") as reply:
            return reply.read(12) == b"HTTP/1.1 200"
    return False
