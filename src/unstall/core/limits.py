"""The memory and the time that one turn may take."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from msgspec import Struct

from unstall.core.attempt import Attempt

# How long to wait for the end of a body that has said all that matters. Only then can the connection be used again.
LINGER_SECONDS = 1


class Limits(NamedTuple):
    held_bytes: int
    event_bytes: int
    keep_alive_seconds: float
    fetch_seconds: float


class Timers(Struct):
    """When each thing is due."""

    keep_alive: float = inf
    stop_reading: float = inf
    idle: float = inf  # Attempt 1 has been silent for too long.
    deadline: float = inf  # A retry must have committed.
    set_for: float = inf  # When the driver's one timer rings.


class Room(Struct):
    limits: Limits
    reserve: Callable[[int], bool]  # Notes so many bytes as held, and says whether all turns have room.
    kept_bytes: int = 0  # What a recovery holds beside the attempt that it is reading.

    def fits(self, attempt: Attempt, *, committed: bool) -> bool:
        size = attempt.size + self.kept_bytes
        # Other turns' use of memory is no reason to break a reply that the client is getting.
        shared = self.reserve(size) or committed
        return shared and size <= self.limits.held_bytes and attempt.unfinished_bytes <= self.limits.event_bytes
