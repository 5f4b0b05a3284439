"""The command's process. The terminal and its signals belong to the command, and its ending becomes ours."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import NoReturn

# A terminal sends these to the command as well as to us.
_KEYBOARD = [getattr(signal, name) for name in ("SIGINT", "SIGQUIT", "SIGTSTP") if hasattr(signal, name)]
_OTHERS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Command:
    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []  # Signals that came before the process did.
        for number in (*_KEYBOARD, *_OTHERS):
            if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, the command must inherit that.
                signal.signal(number, self._pass_on)
        # Descriptors that we inherited, as from `<(...)`, are meant for the command. Our own close by themselves.
        self._process = subprocess.Popen(arguments, env=environment, close_fds=False)
        for number in self._early:
            self.send(number)

    def send(self, number: int) -> None:
        if not self._process:
            self._early.append(number)
        elif self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def wait(self) -> int:
        """The exit status, or the negative of the signal that ended the command."""
        assert self._process
        if sys.platform == "win32":
            return self._process.wait()
        while os.WIFSTOPPED(status := os.waitpid(self._process.pid, os.WUNTRACED)[1]):
            if _in_foreground():  # Ctrl-Z. The shell takes the terminal back only once we have stopped too.
                signal.raise_signal(signal.SIGSTOP)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def _pass_on(self, number: int, _: object) -> None:
        if not (self._process and number in _KEYBOARD and _in_foreground()):
            self.send(number)


def end_with(status: int, *, at_once: bool = True) -> NoReturn:
    """Python's own way out finishes what threads are writing, but it takes its time."""
    code = status if status >= 0 else 128 - status
    if not at_once:
        sys.exit(code)
    if -status in (signal.SIGINT, signal.SIGTERM):  # A shell's loop stops only if the signal ends us too.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(code)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
