"""Interrupts an exchange that has waited too long, or whose client has left.

A timer for every read would cost more than the read. This one wakes rarely, and looks at when the last progress was.
"""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Literal

from unstall.config.settings import Settings
from unstall.proxy.failure import ClientGone, Failure


class Watchdog:
    """Inside `with watchdog:`, an interruption is raised as its own exception. The blocks may nest."""

    def __init__(self, settings: Settings, keep_alive: float, on_quiet: Callable[[], None]) -> None:
        self._settings, self._keep_alive = settings, keep_alive
        self._on_quiet: Callable[[], None] | None = on_quiet
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self._task = asyncio.current_task()
        self._error: Exception | None = None
        self._deadline: asyncio.TimerHandle | None = None
        # A slow reader is the server's to cut off, so a write has no limit here.
        self.waiting_for: Literal["client", "upstream", "write"] = "client"
        self.progress_at = self.wrote_at = self.now()
        self._longest_sleep = min(settings.client_timeout, settings.upstream_timeout, self._keep_alive)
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

    def set_deadline(self, when: float, error: Exception) -> None:
        """Interrupt at `when`, unless there is an earlier deadline."""
        if self._deadline is None or when < self._deadline.when():
            self.clear_deadline()
            self._deadline = self._loop.call_later(max(when - self.now(), 0.001), self.interrupt, error)

    def clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def stop(self) -> None:
        self._task = self._on_quiet = None
        self._timer.cancel()
        self.clear_deadline()

    def _check(self) -> None:
        settings, now = self._settings, self.now()
        limit = settings.client_timeout if self.waiting_for == "client" else settings.upstream_timeout
        if self.waiting_for == "write":
            self.progress_at = self.wrote_at = now
        elif now >= self.progress_at + limit:
            self.progress_at = now
            if self.waiting_for == "client":
                self.interrupt(Failure(408, "client_timeout", f"the request body paused for {limit:g} s"))
            else:
                self.interrupt(Failure(504, "upstream_timeout", f"the upstream sent nothing for {limit:g} s"))
        quiet_in = self.wrote_at + self._keep_alive - now
        if quiet_in <= 0 and self._on_quiet:
            self._on_quiet()
            quiet_in = self._keep_alive / 4
        sleep = min(self._longest_sleep, quiet_in, self.progress_at + limit - now)
        self._timer = self._loop.call_later(max(sleep, 0.002), self._check)
