"""What came of one request to the upstream, and what it cost. None of it quotes a prompt or a reply."""

import re
from contextlib import suppress
from copy import replace
from itertools import islice

from msgspec import Struct

from unstall.core.attempt import Attempt
from unstall.core.headers import COST_HEADER
from unstall.core.policy import Step
from unstall.core.reader import Reader, count
from unstall.wire import sse
from unstall.wire.json import UNREADABLE, dig, loads

REQUEST_ID_HEADERS = (
    b"x-request-id",  # OpenAI, vLLM, and most others
    b"request-id",  # Anthropic
    b"x-litellm-call-id",
    b"apim-request-id",  # Azure
    b"x-amzn-requestid",
    b"x-generation-id",  # OpenRouter
)
_CACHED = (
    ("prompt_tokens_details", "cached_tokens"),
    ("input_tokens_details", "cached_tokens"),
    ("cache_read_input_tokens",),  # Anthropic
    ("prompt_cache_hit_tokens",),  # DeepSeek
    ("cached_tokens",),  # Moonshot
)
_CODE = re.compile(r"[\w.:-]{1,64}", re.ASCII)  # Anything else may be a sentence, which can quote the request.
_LAST_EVENTS = 3


class Bill(Struct, frozen=True):
    """What an attempt cost, or several together."""

    input: int = 0
    output: int = 0
    cached: int = 0  # The part of the input that came from the upstream's prompt cache.
    cost: float = 0  # From the usage, as OpenRouter gives it.
    header_cost: float = 0  # From LiteLLM's header.
    unmetered: int = 0  # Attempts that reported no usage, such as a retry that was dropped early.

    @classmethod
    def of(cls, attempt: Attempt) -> Bill:
        reader = attempt.reader
        taken, made = reader.tokens()
        cached = next(filter(None, (count(dig(reader.usage, *path)) for path in _CACHED)), 0)
        costs = _money(dig(reader.usage, "cost")), _money(attempt.head.fields.get(COST_HEADER))
        is_free = 400 <= attempt.head.status < 500 and not reader.ending  # It was refused before any work.
        return cls(taken, made + reader.unlisted_tokens(), cached, *costs, int(reader.usage is None and not is_free))


class Sent(Struct, frozen=True):
    step: Step | None = None  # None for attempt 1.
    bill: Bill | None = Bill()  # None when the upstream refused it, which makes it no attempt.
    model: str = ""
    status: int = 0
    ending: str | None = None  # None when the reply did not come to one.
    reason: str | None = None  # The guard that it failed, or whatever else kept it from the client.
    request_id: str | None = None
    error_code: str | None = None

    @classmethod
    def of(cls, attempt: Attempt, step: Step | None, model: str, cap: int | None, reason: str | None = None) -> Sent:
        head = attempt.head
        id = next(
            (head.fields[name][:128].decode("latin-1") for name in REQUEST_ID_HEADERS if name in head.fields), None
        )
        ending = _ending(attempt.reader, cap)
        return cls(step, Bill.of(attempt), model, head.status, ending, reason, id, _error_code(attempt))

    def refused(self) -> Sent:
        return replace(self, bill=None)


def _ending(reader: Reader, cap: int | None) -> str | None:
    if reader.problem:
        return reader.problem
    if not reader.output and reader.loops():
        return "loop"
    if reader.spent(cap):
        return "cap"
    return "tool_call" if reader.ending and reader.output and reader.calls() else reader.ending


def _error_code(attempt: Attempt) -> str | None:
    if attempt.head.status < 400 and attempt.reader.problem != "error":
        return None
    with suppress(*UNREADABLE):
        if attempt.streamed:
            bodies = [*map(sse.payload, islice(reversed(attempt.held), _LAST_EVENTS))]
        else:
            bodies = [loads(b"".join(attempt.held))]
        for body in bodies:
            error = dig(body, "error") or dig(body, "response", "error") or body
            # LiteLLM's own code is the status, and it moves the upstream's.
            codes = dig(error, "provider_specific_fields", "code"), dig(error, "code"), dig(error, "type")
            named = [str(code) for code in codes if isinstance(code, str | int) and _CODE.fullmatch(str(code))]
            if named:
                return min(named, key=lambda code: code == str(attempt.head.status))
    return None


def _money(value: object) -> float:
    with suppress(ValueError, OverflowError):
        if isinstance(value, float | int | bytes) and 0 < (amount := float(value)) < 1e12:
            return amount
    return 0
