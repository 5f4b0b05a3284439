"""The client's request: the little that every turn needs of it, and what a recovery needs."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from unstall.core.reading import Call
from unstall.wire.json import MALFORMED, Json, loads

# A caller with a cap this small wants to know that the model is there, not what it has to say.
PROBE_TOKENS = 64


class _Skipped(msgspec.Struct):
    pass


class Head(msgspec.Struct):
    """The fields that a healthy turn needs. The rest of the body is skipped, not built."""

    model: str | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    background: bool | None = None
    conversation: str | _Skipped | None = None


_decode_head = msgspec.json.Decoder(Head, strict=False).decode


def read_head(body: bytes) -> Head | None:
    """None for a body that we cannot read: that is for the upstream to judge."""
    try:
        try:
            return _decode_head(body)
        except msgspec.DecodeError:
            # msgspec refuses a lone surrogate even where it only skips. Any other character will do there.
            return _decode_head(body.replace(b"\\ud", b"\\uf").replace(b"\\uD", b"\\uf"))
    except MALFORMED:
        return None


class Request(ABC):
    """A parsed request. Its body is never changed: every retry is a new object built from it."""

    HISTORY: ClassVar[str]
    CAP_FIELDS: ClassVar[tuple[str, ...]]
    NO_FORMAT: ClassVar[Json]  # The patch that takes the format away.

    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        body: Json = loads(raw)
        self._history: Any = body.pop(self.HISTORY, None)
        self.body = body  # All but the history.
        self.caps = {key: body[key] for key in self.CAP_FIELDS if isinstance(body.get(key), int) and body[key] >= 0}
        self.cap: int | None = next(iter(self.caps.values()), None)
        self.has_tools = False
        self.tool_names: list[str] = []  # Those that the model may call.
        self.forced_tool: str | None = None  # The tool that must be called; empty when any will do.
        self.schema: Json | None = None  # What structured output must follow; None when there is no format.
        self.used_tools: set[str] = set()  # Those that the history has a call to.
        self.after_tool = False  # The history ends in a tool result.
        self.last_round: list[Call] | None = []  # The model's latest calls; None when only the upstream has them.
        # Why an empty reply to this request is no stall.
        self.exemption = "probe" if self.cap is not None and self.cap <= PROBE_TOKENS else None

    @abstractmethod
    def effort(self, level: str) -> Json:
        """The patch that sets the reasoning effort."""

    @abstractmethod
    def continued(self, exchanges: list[tuple[str, str]]) -> Json:
        """The request, followed by pairs of what the assistant said and what the user answers."""

    @abstractmethod
    def thinking(self, exchanges: list[tuple[str, str]], reasoning: str) -> Json:
        """As `continued`, and then an assistant turn that has only `reasoning` so far."""

    def _take_history(self) -> Any:
        """Parsed, it can take eight times the memory of its bytes, so it is not kept while a retry runs."""
        history, self._history = self._history, None
        return loads(self._raw).get(self.HISTORY) if history is None else history

    def _set_format(self, kind: Any, schema: Any) -> None:
        if kind == "json_object":
            self.schema = {"type": "object"}
        elif kind == "json_schema":
            self.schema = schema if isinstance(schema, dict) else {}
