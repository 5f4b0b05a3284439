"""Log output: readable on a terminal, one JSON object a line otherwise."""

import json
import logging
import os
from typing import Any, TextIO, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from unstall.config.settings import Settings
from unstall.telemetry.stderr import STDERR
from unstall.wire.json import dumps


def make_logger(settings: Settings, stream: TextIO | None = None) -> FilteringBoundLogger:
    """Writes to `stream`, or else to standard error through its queue."""
    terminal = stream.isatty() if stream else os.isatty(2)
    console = settings.log_format == "console" or (settings.log_format == "auto" and terminal)
    processors: list[Processor] = [structlog.processors.add_log_level]
    if console:
        # `repr` keeps a model name with a line break or an escape code in it on one harmless line.
        renderer = structlog.dev.ConsoleRenderer(colors=terminal, repr_native_str=True, sort_keys=False, pad_event_to=9)
        processors += [structlog.processors.TimeStamper("%H:%M:%SZ"), renderer]
    else:
        processors += [structlog.processors.TimeStamper("iso"), _as_json]
    wrapper: Any = structlog.make_filtering_bound_logger(settings.log_level)
    logger: FilteringBoundLogger = wrapper(structlog.WriteLogger(stream or cast(TextIO, STDERR)), processors, {})
    if not stream:
        STDERR.start(report=lambda lines: logger.error("dropped", lines=lines))
    return logger


def _as_json(logger: object, level: str, fields: EventDict) -> str:
    # Only the standard library escapes what is not ASCII, such as the line breaks of Unicode. It is the slower one.
    line = dumps(fields)
    return line.decode() if line.isascii() else json.dumps(fields, separators=(",", ":"))


class LibraryLogs(logging.Handler):
    """Logs the libraries' warnings without their arguments, which can quote requests."""

    # We break a connection on purpose when the upstream broke its own, and answer upgrades ourselves.
    _EXPECTED = ("ASGI callable returned without completing", "Unsupported upgrade", "No supported WebSocket")

    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        template = str(record.msg).partition("\n")[0]
        if not template.startswith(self._EXPECTED):
            error = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else None
            self._log.warning("library", source=record.name, message=template, error=error)
