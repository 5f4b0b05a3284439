"""From the doctor's flags to a visit or a replay."""

import asyncio
import logging
import os
from urllib.parse import urlsplit

from unstall.commands.doctor.link import key_variable, one_line
from unstall.commands.doctor.replay import Replay, read_capture
from unstall.commands.doctor.visit import Visit
from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.sources import Sources, load_one
from unstall.core.request import PROBE_TOKENS
from unstall.core.values import bare
from unstall.telemetry.har import Stall

_USUAL_CAP = 256
_LEAST_CAP = PROBE_TOKENS + 1


def doctor(model: str | None, api_key: str | None, cap: int | None, replay: str | None, **flags: str | None) -> None:
    if cap is not None and cap < _LEAST_CAP:
        raise UsageError(f"--cap: should be at least {_LEAST_CAP}; unstall takes a smaller cap for a probe")
    if replay is not None and (model or cap):
        raise UsageError("--replay uses the captured request's own model and cap; leave --model and --cap out")
    stall = None if replay is None else read_capture(bare(replay))
    flags = {**flags, "port": "0"}
    settings = _where_it_was_captured(stall, flags) if stall and not flags.get("upstream") else load_one(flags)
    key = bare(api_key or os.environ.get(key_variable(settings.upstream), "")).removeprefix("Bearer ")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the key has a character that no key has; copy it again")
    logging.getLogger().addHandler(logging.NullHandler())  # uvicorn would log each stream that the upstream cuts.
    asyncio.run(
        Replay(settings, key, stall).run() if stall else Visit(settings, key, cap or _USUAL_CAP).run(bare(model))
    )


def _where_it_was_captured(stall: Stall, flags: dict[str, str | None]) -> Settings:
    """A prompt must not go to another of the user's upstreams, nor a key to a host that only the file names."""
    for settings in Sources(flags).settings().by_upstream().values():
        parts = urlsplit(settings.upstream)
        if stall.url.startswith(f"{parts.scheme}://{parts.netloc}{parts.path}/"):
            return settings
    raise UsageError(f"give --upstream; the captured request went to {one_line(stall.url, 200)}")
