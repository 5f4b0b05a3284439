"""A real LiteLLM proxy. It is slow to start, so all tests share one, and its upstream has a fixed port."""

import contextlib
import socket
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from tests.clients.clients import CACHE, SECONDS

KEY = "sk-only-for-these-tests"
# What it would otherwise fetch when it starts.
_LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


class Gateway(NamedTuple):
    origin: str
    upstream_port: int


@contextlib.contextmanager
def running_litellm(home, env):
    port, upstream_port = _free_ports()
    env = env | {f"LITELLM_LOCAL_{name}": "True" for name in _LOCAL}
    env |= {"LITELLM_MODE": "PRODUCTION", "UPSTREAM": f"http://127.0.0.1:{upstream_port}/v1"}
    config = Path(__file__).with_name("litellm.yaml")
    command = [CACHE / "litellm/bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", str(port)]
    log = home / "litellm.log"
    with log.open("w") as out, subprocess.Popen(command, cwd=home, env=env, stdout=out, stderr=out) as process:
        try:
            deadline = time.monotonic() + SECONDS
            while not _listens(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield Gateway(f"http://127.0.0.1:{port}", upstream_port)
        finally:
            process.kill()


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
