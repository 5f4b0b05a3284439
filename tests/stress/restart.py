"""Two replicas behind a real nginx are restarted in turn, under load. No turn may be lost, or sent on twice."""

import asyncio
import contextlib
import socket
import tempfile
from pathlib import Path

import psutil

from tests.stress import Report
from tests.stress.process import eventually, serving
from tests.stress.stories import ORDERLY
from tests.stress.traffic import running_traffic

_SITE = Path(__file__).with_name("nginx.conf")
_TEMP_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


async def run(rounds=5, rate=100, seed=1, drain_delay=2.0, shutdown_grace=600.0, without=""):
    """`without` is a word to take out of nginx's configuration, to see whether it is needed."""
    settings = {"drain_delay": drain_delay, "shutdown_grace": shutdown_grace}
    front, *ports = _free_ports(3)
    async with running_traffic() as traffic, contextlib.AsyncExitStack() as stack:

        def start(port):
            return stack.enter_async_context(serving(traffic.url, port, **settings))

        replicas = [await start(port) for port in ports]
        errors = await stack.enter_async_context(_nginx(front, ports, without))
        with traffic.through(front):
            async with traffic.steadily(rate, seed, stories=ORDERLY, pause=4):  # Many turns outlast `drain_delay`.
                for number in range(2 * rounds):
                    await asyncio.sleep(2)
                    old = replicas[number]
                    old.child.terminate()
                    await old.child.wait()
                    replicas.append(await start(old.port))
        stopped, log = replicas[:-2], errors.read_text().splitlines()
        figures = {
            "restarts": len(stopped),
            "turns": traffic.endings.total(),
            "endings": dict(traffic.endings),
            "in flight at each SIGTERM": [each.lines("draining")[0]["requests"] for each in stopped],
            "requests that nginx found refused": sum("Connection refused" in line for line in log),
            "requests that nginx found cut": sum("prematurely" in line or "reset by peer" in line for line in log),
        }
        unclean = [f"a replica exited with {each.child.returncode}" for each in stopped if each.child.returncode]
        return Report(figures, traffic.problems + unclean + [line for each in replicas for line in each.complaints()])


@contextlib.asynccontextmanager
async def _nginx(front, ports, without):
    """Yields the path of its error log."""
    site = _SITE.read_text().replace(without, "")
    for documented, port in zip((8400, 8484, 8485), (front, *ports), strict=True):
        site = site.replace(f":{documented}", f":{port}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)  # Under root, the workers are another user.
        paths = "".join(f"{kind}_temp_path {kind}; " for kind in _TEMP_PATHS)
        main = "daemon off; pid pid; error_log errors; events { worker_connections 8192; }"
        (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{site}}}")
        child = await asyncio.create_subprocess_exec("nginx", "-p", name, "-c", "nginx.conf", "-e", "errors")
        try:
            await eventually(psutil.Process(child.pid).children, 60)
            yield folder / "errors"
        finally:
            child.terminate()
            await child.wait()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
