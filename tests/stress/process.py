"""A real `unstall serve` process, seen from outside."""

import asyncio
import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import psutil

from tests.stress import MB
from tests.stress.stories import MODELS


class Served:
    def __init__(self, child, log):
        self.child, self._log = child, log
        self.process = psutil.Process(child.pid)
        self.port = None

    def lines(self, event):
        lines = self._log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"event":"{event}"' in line]

    def complaints(self):
        """Whatever it has written besides its ordinary lines."""
        # The last is the server's word on a request that it refuses, such as one with an endless header.
        ordinary = re.compile('"event":"(listening|turn|draining)"|"Invalid HTTP request received')
        return [f"the proxy logged {line}" for line in self._log.read_text().splitlines() if not ordinary.search(line)]

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return round(int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / MB, 1)

    def sockets(self):
        """Its open connections, to clients and to the upstream."""
        return sum(each.status != psutil.CONN_LISTEN for each in self.process.net_connections("tcp"))

    async def leftovers(self):
        await eventually(lambda: not self.sockets(), 60)
        count = self.sockets()
        return [f"{count} sockets are left"] if count else []


@contextlib.asynccontextmanager
async def serving(upstream, port=0, **settings):
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "unstall.toml"), Path(folder, "log")
        values = {"upstream": upstream, "port": port, **settings}
        values |= {f"models.{name}.{key}": value for name, table in MODELS.items() for key, value in table.items()}
        config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
        with log.open("w") as stderr:
            command = [sys.executable, "-m", "unstall", "serve", "--config", config]
            child = await asyncio.create_subprocess_exec(*command, stderr=stderr, env={})
        try:
            served = Served(child, log)
            await eventually(lambda: served.lines("listening") or child.returncode is not None, 120)
            assert served.lines("listening"), log.read_text()
            served.port = int(served.lines("listening")[0]["url"].rpartition(":")[2])
            yield served
        finally:
            if child.returncode is None:
                child.kill()
            await child.wait()


async def eventually(condition, seconds):
    """Wait until `condition` holds, but no longer than `seconds`. The caller looks at which it was."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.1)
