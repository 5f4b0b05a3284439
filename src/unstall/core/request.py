"""The client's request: the little that every turn needs of it, and what a recovery needs."""

from abc import ABC, abstractmethod
from itertools import takewhile
from typing import Any, ClassVar, Self

import msgspec

from unstall.core.reader import Call, Reader
from unstall.core.refusals import Subject
from unstall.wire.json import Json, checked, loads, merge

# A caller with a cap this small wants to know that the model is there, not what it has to say.
PROBE_TOKENS = 64
_MODEL_CHARS = 200

type Exchanges = list[tuple[str, str]]  # Pairs of what the assistant said and what the user answers.


class Summary(msgspec.Struct):
    """The fields that a healthy turn needs. The rest of the body is skipped, not built."""

    MAY_BE_STORED: ClassVar[bool] = False
    model: str | None = None

    @classmethod
    def of(cls, body: bytes) -> Self | None:
        """None for a body that we cannot read: that is for the upstream to judge."""
        try:
            try:
                return msgspec.json.decode(body, type=cls, strict=False)
            except msgspec.DecodeError:
                # msgspec refuses a lone surrogate even where it only skips. Any other character will do there.
                body = body.replace(b"\\ud", b"\\uf").replace(b"\\uD", b"\\uf")
                return msgspec.json.decode(body, type=cls, strict=False)
        except ValueError, RecursionError:
            return None

    @property
    def model_name(self) -> str:
        return (self.model or "")[:_MODEL_CHARS]

    @property
    def may_be_retried(self) -> bool:
        return True

    def is_stored(self, reply: Reader) -> bool:
        """Whether the upstream keeps this turn, so that the next one can name it in place of sending it again."""
        return False


def since_user(history: list[Json]) -> list[Json]:
    """What follows the user's last message."""
    return list(takewhile(lambda entry: entry.get("role") != "user", reversed(history)))[::-1]


class Request(ABC):
    """A parsed request. Its body is never changed: every retry is a new object built from it."""

    SHAPE: ClassVar[type[msgspec.Struct]]
    HISTORY: ClassVar[str]
    CAP_FIELDS: ClassVar[tuple[str, ...]]
    NO_FORMAT: ClassVar[Json]  # The patch that takes the format away.
    INLINE_PREFILL: ClassVar[Json | None] = None  # The patch that goes with `prefilled`, where the API has that.
    RESENDS_EMPTY: ClassVar[bool] = True  # Whether the same request again is worth a try after an empty reply.

    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        self.body = body = checked(loads(raw), self.SHAPE)  # All but the history.
        self.caps = {key: body[key] for key in self.CAP_FIELDS if isinstance(body.get(key), int) and body[key] >= 0}
        self.cap: int | None = next(iter(self.caps.values()), None)
        self.has_tools = False
        self.tool_names: list[str] = []  # Those that the model may call.
        self.job_calls: list[Call] = []  # The model's calls since the user's last message, in order.
        self.forced_tool: str | None = None  # The tool that must be called; empty when any will do.
        self.schema: Json | None = None  # What structured output must follow; None when there is no format.
        self.has_stop_strings = False
        self.usage_patch: Json = {}  # What makes the upstream report usage, if the client has not asked for it.
        self.after_tool = False  # The history ends in a tool result.
        self.last_round: list[Call] | None = []  # The model's latest calls; None when only the upstream has them.
        self.previous_id: str | None = None  # The stored reply that has them.
        # Why an empty reply to this request is no stall.
        self.exemption = "probe" if self.cap is not None and self.cap <= PROBE_TOKENS else None
        self._read(body, body.pop(self.HISTORY, None))

    @abstractmethod
    def _read(self, body: Json, history: Any) -> None:
        """Set the attributes above."""

    @abstractmethod
    def thinking_off(self) -> list[Json]:
        """Patches that turn thinking off or down, the likeliest first."""

    @abstractmethod
    def thinking_low(self) -> list[Json]:
        """The patch for effort `low`, unless the request thinks no more than that already."""

    @abstractmethod
    def continued(self, exchanges: Exchanges) -> Json:
        """The request, followed by `exchanges`."""

    @abstractmethod
    def thinking(self, exchanges: Exchanges, reasoning: str) -> Json:
        """As `continued`, and then an assistant turn that has only `reasoning` so far."""

    def prefilled(self, exchanges: Exchanges, reasoning: str, *, plain: bool) -> Json:
        """As `thinking`, with the reasoning as text. Only for an API with `INLINE_PREFILL`."""
        raise NotImplementedError

    def instructed(self, lines: list[str]) -> Json:
        """The request with `lines` where no later turn inherits them. Only for an API whose turns can be stored."""
        raise NotImplementedError

    def patched(self, retry: Json, patch: Json) -> Json:
        """A retry's body under a step's patch."""
        return merge(retry, patch)

    def may_cut_short(self, first: Reader) -> bool:
        """Whether the client can use attempt 1's reasoning in its next turn if we end it here."""
        return True

    def after(self, first: Reader, carries: bool) -> Self:
        """What retries are built from, where that depends on attempt 1. `carries` allows its reasoning in them."""
        return self

    def adapted(self, refusal: set[Subject]) -> Self | None:
        """A copy whose retries avoid what the upstream has refused, unless that would change nothing."""
        return None

    def _history(self) -> Any:
        """Parsed, it can take eight times the memory of its bytes, so it is not kept while a retry runs."""
        return loads(self._raw).get(self.HISTORY)

    def _set_format(self, kind: Any, schema: Any) -> None:
        if kind == "json_object":
            self.schema = {"type": "object"}
        elif kind == "json_schema":
            self.schema = schema if isinstance(schema, dict) else {}
