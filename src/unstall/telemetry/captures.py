"""Writes the tapes of stalled turns to a folder, in a thread, so that no turn waits for the disk."""

import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from unstall.telemetry import har
from unstall.telemetry.tape import Tape
from unstall.wire.json import Json

MAX_FILES = 100
MAX_FOLDER_BYTES = 2**30
_OURS = re.compile(r"unstall-[0-9a-f]{16}\.har")


class Captures:
    def __init__(self, log: Callable[[], FilteringBoundLogger], on_crash: Callable[[Exception], None]) -> None:
        self._log, self._on_crash = log, on_crash
        self._writer = ThreadPoolExecutor(1, "capture")  # Python waits for its queue at exit.

    def save(self, tape: Tape, folder: Path, line: Json) -> Path | None:
        """Where the file will be; None if there will be none."""
        if not tape.keep():
            self._log().warning("not_captured", turn=line["turn"], error="captures have used up their memory")
            return None
        path = folder / f"unstall-{line['turn']}.har"
        self._writer.submit(self._write, tape, path, dict(line))
        return path

    def _write(self, tape: Tape, path: Path, line: Json) -> None:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Only its owner can open such a file, and nobody finds half a capture under the real name.
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete_on_close=False) as file:
                file.write(har.write(tape.tracks, line))
                file.close()
                os.replace(file.name, path)
            _delete_oldest(path)
        except OSError as error:
            self._log().warning("not_captured", turn=line["turn"], error=f"{path.parent}: {error.strerror}")
        except Exception as error:
            self._on_crash(error)
        finally:
            tape.drop()


def _delete_oldest(newest: Path) -> None:
    found = []
    for path in newest.parent.iterdir():
        with suppress(FileNotFoundError):  # Replicas may share the folder.
            if _OURS.fullmatch(path.name):
                stat = path.stat()
                found.append((path == newest, stat.st_mtime_ns, stat.st_size, path))
    found.sort(reverse=True)
    totals = accumulate(size for _, _, size, _ in found)
    for count, (total, (*_, path)) in enumerate(zip(totals, found, strict=True), 1):
        if path != newest and (count > MAX_FILES or total > MAX_FOLDER_BYTES):
            path.unlink(missing_ok=True)
