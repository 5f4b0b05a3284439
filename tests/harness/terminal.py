"""A shell on a terminal of its own, with job control, as a user has it."""

import asyncio
import contextlib
import os
import re
import shlex
import signal
import sys

from tests.harness.proxy import until

UNSTALL = f"{shlex.quote(sys.executable)} -m unstall"
_LOGIN = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '-i'])"


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._read = descriptor, 0
        self.screen = ""
        asyncio.get_running_loop().add_reader(descriptor, self._receive)

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    async def shows(self, pattern):
        """Wait for what comes after the last thing that was waited for."""
        try:
            await until(lambda: re.compile(pattern).search(self.screen, self._read))
        except TimeoutError:
            raise AssertionError(f"no {pattern!r} in {self.screen[self._read :]!r}") from None
        found = re.compile(pattern).search(self.screen, self._read)
        self._read = found.end()
        return found

    def close(self):
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = None

    def _receive(self):
        try:
            self.screen += os.read(self._descriptor, 2**16).decode(errors="replace")
        except OSError:
            self.close()


@contextlib.asynccontextmanager
async def shell(folder, **variables):
    ours, its = os.openpty()
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment = inherited | {"HOME": str(folder), "PS1": "ready> ", "TERM": "dumb"} | variables
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", _LOGIN, stdin=its, cwd=folder, env=environment)
    os.close(its)
    terminal = Terminal(ours)
    try:
        await terminal.shows("ready> ")
        yield terminal
    finally:
        terminal.close()
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(signal.SIGHUP)
        await process.wait()
