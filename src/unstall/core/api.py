"""What the core needs of an API. Each folder of `unstall.apis` provides one `Api`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unstall.core.commands import Failure
from unstall.core.glance import Answer
from unstall.core.reader import Reader
from unstall.core.request import Request, Summary
from unstall.core.splice import Splice
from unstall.wire import sse
from unstall.wire.json import Json


@dataclass(frozen=True)
class Api:
    name: str
    watches: Callable[[str], bool]  # Whether a POST to this path is one of its turns.
    summary: type[Summary]
    request: type[Request]
    reader: type[Reader]
    answer: type[Answer]
    splice: Callable[[Any, list[bytes], bool], Splice[Any]]  # From attempt 1's reader and unsent events, and `teed`.
    error: Callable[[Failure], Json]  # The body of an error of ours.
    exhausted_status: int = 400  # For `on_exhausted = "error"`: one that this API's clients show and do not retry.
    keep_alive: bytes = sse.KEEP_ALIVE
    # From a request and its 400: a request that mends what an earlier stall left in the history, or None.
    repair: Callable[[bytes, bytes], bytes | None] = lambda request, error: None
