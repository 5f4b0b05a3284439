"""Standard error behind a bounded queue, so that a slow, stuck or missing reader never holds up or breaks a turn."""

import atexit
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

MAX_QUEUED_BYTES = 2**20
_FD = 2
_ATOMIC_BYTES = 4096  # Linux does not mix a pipe write of up to this size with those of other processes.
_PAUSE_SECONDS = 0.02  # Lines gather for this long, so that a busy proxy does not wake the thread for each turn.
_EXIT_SECONDS = 2


class StderrQueue:
    """A file for the logger. A thread writes its lines; those that do not fit or cannot be written are counted."""

    def __init__(self) -> None:
        self.dropped = 0
        self._lines: deque[bytes] = deque()
        self._size = 0  # Includes the lines that are being written.
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)

    def start(self, report: Callable[[int], object]) -> None:
        """`report` gets the number of dropped lines, once lines are written again."""
        self._report = report
        if not self._thread.is_alive():
            # After `2>&-`, the next socket would become descriptor 2, and its peer would get our log.
            while (placeholder := os.open(os.devnull, os.O_RDONLY)) <= _FD:
                pass
            os.close(placeholder)
            self._thread.start()
            atexit.register(self._drain)

    def write(self, line: str) -> None:
        data = line.encode(errors="backslashreplace")
        with self._changed:
            if self._size + len(data) > MAX_QUEUED_BYTES:
                self.dropped += 1
            else:
                self._size += len(data)
                self._lines.append(data)
                self._changed.notify_all()

    def flush(self) -> None:
        """The logger calls this after each line, and must not wait."""

    def _drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._size, _EXIT_SECONDS)

    def _run(self) -> None:
        reported = 0
        while True:
            batch = self._take()
            unwritten = _write(batch)
            if not unwritten and (missed := self.dropped - reported) and self._size < MAX_QUEUED_BYTES / 2:
                reported += missed
                self._report(missed)
            with self._changed:
                self.dropped += unwritten.count(b"\n")
                self._size -= len(batch)
                self._changed.notify_all()
            if not self._lines:
                time.sleep(_PAUSE_SECONDS)

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            batch = self._lines.popleft()
            while self._lines and len(batch) + len(self._lines[0]) <= _ATOMIC_BYTES:
                batch += self._lines.popleft()
            return batch


def _write(data: bytes) -> bytes:
    """Returns what could not be written. `sys.stderr` is not used: a thread stuck in it would hold its lock at exit."""
    while data:
        try:
            data = data[os.write(_FD, data) :]
        except BlockingIOError:  # Another process that shares the pipe made it non-blocking.
            select.select([], [_FD], [])
        except OSError:
            break
    return data


STDERR = StderrQueue()
