"""What one attempt has shown so far, in terms that all APIs share, and whether that is a stall."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Final, Literal, NamedTuple

from unstall.core import loops, refusals
from unstall.core.policy import Cause
from unstall.core.think import InlineThought
from unstall.wire import sse
from unstall.wire.json import UNREADABLE, Json, Text, dig, dumps, loads, overhead

Ending = Literal["stop", "cap", "missing_call", "broken_call"]  # The last two tell of a call that is not there.

# What an event means to a client that is waiting for it. An event of several kinds has the highest.
NEUTRAL: Final = 0  # Says nothing, so it goes wherever the event before it went.
HOLD: Final = 1  # Might have to be withdrawn: blank content, an empty message item, the ending.
THOUGHT: Final = 2  # Reasoning.
START: Final = 3  # Opens the reply, and may say whether the turn is stored.
COMMIT: Final = 4  # Output, or anything else after which there is no stall to look for.


class Call(NamedTuple):
    name: str
    arguments: str
    is_json: bool = True

    @classmethod
    def of(cls, name: Any, arguments: Any) -> Call:
        """A function call. Some upstreams and clients give its arguments as an object, not as JSON text."""
        if arguments is not None and not isinstance(arguments, str):
            arguments = dumps(arguments).decode()
        return cls(str(name or ""), arguments or "")


class Reader(ABC):
    INPUT_TOKENS: ClassVar[str]
    OUTPUT_TOKENS: ClassVar[str]
    THOUGHT_TEXT: ClassVar[re.Pattern[bytes]]  # From `text_under`: finds the text in a reasoning delta.

    def __init__(self) -> None:
        self.output: Literal["text", "tool_call", "other_output"] | None = None
        self.problem: str | None = None  # Why this is neither an answer nor a stall: a refusal, an error, ...
        self.ending: Ending | None = None
        self.broke_off = False  # The problem is the upstream's own passing fault.
        self.withholds = False  # Something has come that must not be sent on, so nothing after it can be.
        self.done = False  # The last event that means anything has come.
        self.thought = False  # There was a sign of reasoning.
        self.stored: bool | None = None
        self.usage: Json | None = None
        self.fingerprint: object = None
        self.size = 0  # About how many bytes are kept here.
        self._keeps = False  # Set while reading an event whose objects are kept, so that `size` counts them.
        self.text = Text()
        self.inline = InlineThought()
        self._reasoning = Text()

    @abstractmethod
    def _event(self, data: Json) -> int:
        """Read an event and return its kind. Like `_body`, it first checks the shape of what it is given."""

    @abstractmethod
    def _body(self, data: Any) -> None: ...

    @abstractmethod
    def calls(self) -> list[Call]: ...

    @abstractmethod
    def cap_ending(self) -> bytes:
        """The events with which the upstream would end the stream here, had it reached its cap."""

    def event(self, raw: bytes) -> int:
        """Read one event of a stream, and return its kind."""
        try:
            data = sse.payload(raw)
            if data is None:
                return NEUTRAL
            if data is sse.DONE:
                self._on_done()
            kind = HOLD if data is sse.DONE else self._event(data)
            if self._keeps or self.ending:  # A splice keeps whatever follows the ending.
                self._keeps = False
                self.size += len(raw) + overhead(raw)
        except UNREADABLE:
            self.problem = "unreadable"
        if self.output or self.problem:
            return COMMIT if self.commits else HOLD
        return HOLD if self.ending or self.withholds else kind

    def body(self, raw: bytes) -> None:
        """Read a reply that is not streamed."""
        try:
            self._body(loads(raw))
        except UNREADABLE:
            self.problem = "unreadable"

    def error_body(self, raw: bytes) -> None:  # noqa: B027
        """Read a 400. It sets `ending` only if it tells of a generation."""

    @property
    def commits(self) -> bool:
        """Whether it has shown something after which there is no stall to look for."""
        return bool(self.output or (self.problem and not (self.broke_off and self.thought)))

    @property
    def thinks_aloud(self) -> bool:
        """Whether reasoning text is flowing. Thinking that is hidden, or only summed up, has long silences."""
        return bool(self._reasoning)

    @property
    def is_blank(self) -> bool:
        """Whether it has ended properly with nothing visible."""
        return bool(self.ending) and not (self.output or self.problem)

    def reasoning(self) -> str:
        return str(self._reasoning)

    def loops(self) -> bool:
        return loops.ends_in_loop(self._latest_thought()[-loops.TAIL_BYTES :].decode(errors="ignore"))

    def tokens(self) -> tuple[int, int]:
        """Input and output tokens, as far as the upstream reported them."""
        return count(dig(self.usage, self.INPUT_TOKENS)), count(dig(self.usage, self.OUTPUT_TOKENS))

    def unlisted_tokens(self) -> int:
        """Gemini counts its thinking only in the total."""
        read, written = self.tokens()
        return count(count(dig(self.usage, "total_tokens")) - read - written) if read else 0

    def spent(self, cap: int | None) -> bool:
        # llama.cpp reports a clean ending when a Responses cap is spent.
        return self.ending == "cap" or (cap is not None and self.tokens()[1] >= cap)

    def has_cap_length(self) -> bool:
        """Whether the output tokens came to a number that someone would choose for a server's own cap."""
        written = self.tokens()[1]
        return written >= 256 and (written.bit_count() == 1 or written % 1000 == 0)

    def cut_short(self, cap: int | None) -> bool:
        """Whether the request's cap ended it, or what looks like the server's own."""
        return self.spent(cap) or self.has_cap_length()

    def cause(self, cap: int | None) -> Cause | None:
        """Why an attempt that ended with nothing visible stalled; None when it shows no sign of a stall."""
        if self.spent(cap):
            return "cap"
        hidden = (
            dig(self.usage, f"{self.OUTPUT_TOKENS}_details", "reasoning_tokens"),
            dig(self.usage, "output_tokens_details", "thinking_tokens"),
            dig(self.usage, "reasoning_tokens"),
            self.unlisted_tokens(),
        )
        signs = self.thought or self.inline.leftover or self.ending in ("missing_call", "broken_call")
        return "stop" if signs or any(map(count, hidden)) else None

    def _latest_thought(self) -> bytearray:
        return self._reasoning

    def _on_done(self) -> None:
        self.done = True

    def _fail(self, error: object) -> None:
        self.problem, self.broke_off, self.done = "error", refusals.is_transient(error), True

    def _note_server_tools(self) -> None:
        """OpenRouter and Anthropic count the tools that they ran in the usage. A retry would run them again."""
        counts = dig(self.usage, "server_tool_use_details") or dig(self.usage, "server_tool_use")
        if isinstance(counts, dict) and any(map(count, counts.values())):
            self.output = "other_output"

    def _think(self, piece: str) -> int:
        self.thought = True
        self._reasoning.add(piece)
        self.size += len(piece)
        return THOUGHT

    def _content(self, piece: str) -> int:
        inline = self.inline
        was_inside, blocks = inline.inside, inline.blocks
        thought, visible = inline.feed(piece)
        self._say(visible)
        self.withholds |= inline.leftover
        return self._think(thought) if was_inside or inline.blocks > blocks else HOLD

    def _say(self, visible: str) -> None:
        if visible:
            self.output = self.output or "text"
            self.text.add(visible)
            self.size += len(visible)

    def _end(self, ending: Ending) -> None:
        self._say(self.inline.flush())
        self.ending = self.ending or ending


def text_under(*keys: str) -> re.Pattern[bytes]:
    """Finds a JSON string that is not empty. Group 1 has it with its quotes, and group 2 without."""
    return re.compile(rb'"(?:%b)": ?("((?:[^"\\\r\n]++|\\.)++)")' % "|".join(keys).encode())


def count(value: object) -> int:
    """A number of tokens, or 0 for anything else."""
    return value if isinstance(value, int) and 0 < value < 2**53 else 0
