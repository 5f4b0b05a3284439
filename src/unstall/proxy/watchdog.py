"""Interrupts an exchange that has waited too long, or whose client has left.

A timer for every read would cost more than the read. This one wakes rarely, and looks at when the last progress was.
"""

import asyncio
from types import TracebackType
from typing import Literal

from unstall.config.settings import Settings
from unstall.core.commands import Failure


class ClientGone(Exception):
    """There is nobody left to tell."""


class Woken(Exception):
    """Ends a wait that can be taken up again."""


class Watchdog:
    """Inside `with watchdog:`, an interruption is raised as its own exception. The blocks may nest."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self._task = asyncio.current_task()
        self._error: Exception | None = None
        # A slow reader is the server's to cut off, so a write has no limit here.
        self.waiting_for: Literal["client", "upstream", "write"] = "client"
        self.progress_at = self.now()
        self._longest_sleep = min(settings.client_timeout, settings.upstream_timeout)
        self._timer = self._loop.call_later(self._longest_sleep, self._check)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        if kind is asyncio.CancelledError and self._task and not self._task.uncancel():
            # The only other cancellation is the server's, at the end of `shutdown_grace`.
            self._error = self._error or Failure(503, "shutting_down", "shutting down; send the request again")
            try:
                raise self._error from None
            finally:  # Through no local name: the traceback would make a cycle that keeps the request in memory.
                self._error = None

    def interrupt(self, error: Exception) -> None:
        if self._error is None and self._task:
            self._task.cancel()
        if not isinstance(self._error, ClientGone):
            self._error = error

    def wake(self) -> None:
        if self._error is None:
            self.interrupt(Woken())

    def stop(self) -> None:
        self._task = None
        self._timer.cancel()

    def _check(self) -> None:
        settings, now = self._settings, self.now()
        limit = settings.client_timeout if self.waiting_for == "client" else settings.upstream_timeout
        if self.waiting_for != "write" and now >= self.progress_at + limit:
            self.progress_at = now
            if self.waiting_for == "client":
                self.interrupt(Failure(408, "client_timeout", f"the request body paused for {limit:g} s"))
            else:
                self.interrupt(Failure(504, "upstream_timeout", f"the upstream sent nothing for {limit:g} s"))
        sleep = min(self._longest_sleep, limit if self.waiting_for == "write" else self.progress_at + limit - now)
        self._timer = self._loop.call_later(max(sleep, 0.002), self._check)
