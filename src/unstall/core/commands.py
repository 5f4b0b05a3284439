"""What goes into a turn, and what comes out of it."""

from enum import Enum, auto

from msgspec import Struct

from unstall.core.headers import Headers, ReplyHead


class Failure(Exception):
    """Something that the client is told about. The message never quotes a request or a reply."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.message = message if "unstall" in message else f"unstall: {message}"


class Signal(Enum):
    END = auto()  # The upstream's reply has ended properly.
    TIMER = auto()  # The time of the latest `SetTimer` has come.
    RESUME = auto()  # The answer to `Pause`.


# The bytes are the next piece of the upstream's reply.
type Event = bytes | ReplyHead | Failure | Signal


class Start(Struct, frozen=True):
    """Send the client its status and headers."""

    status: int
    headers: Headers


class Write(Struct, frozen=True):
    data: bytes
    last: bool = False  # This ends the client's reply, and the turn.


class Ask(Struct, frozen=True):
    """Drop the current request to the upstream, and send this body in a new one."""

    body: bytes
    delay: float = 0  # Seconds to wait first.
    headers: dict[bytes, bytes] = {}  # Set beside those of the client.


class Fetch(Struct, frozen=True):
    """Drop the current request, and GET the stored reply with this id. It comes as events, like any other reply."""

    id: str


class SetTimer(Struct, frozen=True):
    at: float


class Pause(Struct, frozen=True):
    """Let other turns run, then resume this one: it has more work than should be done in one go."""


class Relay(Struct, frozen=True):
    """The turn is over. Pass the rest of the upstream's reply on unread."""


class Abort(Struct, frozen=True):
    """The turn is over. Break the client's connection, so that it does not take the reply for a whole one."""


class Crash(Struct, frozen=True):
    """Log a bug of ours. The turn goes on without the part that failed."""

    error: Exception


type Command = Start | Write | Ask | Fetch | SetTimer | Pause | Relay | Abort | Crash
