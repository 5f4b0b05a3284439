"""What a turn has for its client, until it is given out as commands."""

from collections.abc import Callable

from unstall.core.commands import Abort, Ask, Command, Fetch, Pause, Relay, Start, Write
from unstall.core.headers import COST_HEADER, OUTCOME_HEADERS, TURN_HEADER, Headers, ReplyHead, without_body_headers
from unstall.core.outcome import Outcome


class Outbox:
    """The status and the headers leave with the first bytes, so that they can tell of all that is known by then."""

    def __init__(self) -> None:
        self.crashes: list[Command] = []
        self.started = False  # The status and the headers have left.
        self.closed = False  # The turn is over.
        self.wrote = False  # The latest commands had something for the client.
        self._data = b""
        self._starts = self._ends = False
        self._own_head: tuple[int, Headers] | None = None
        self._then: Command | None = None

    def start(self) -> None:
        self._starts = True

    def write(self, data: bytes) -> None:
        self._data += data

    def use_own_head(self, status: int, *headers: tuple[bytes, bytes]) -> None:
        """The reply is an error of ours in JSON, so it has this status and these headers, and none of attempt 1's."""
        self._own_head = (status, [*headers])

    def then(self, command: Ask | Fetch | Pause) -> None:
        self._then = command

    def end(self, data: bytes, then: Relay | Abort | None = None) -> None:
        self._data += data
        self.closed, self._starts, self._ends, self._then = True, True, then is None, then

    def drain(self, head: ReplyHead, outcome: Callable[[], Outcome]) -> list[Command]:
        commands, data, self.crashes, self._data = self.crashes, self._data, [], b""
        self.wrote = bool(data)
        if not self.started and (data or self._starts):
            self.started = True
            length = len(data) if self._ends else None
            if self._own_head:
                commands.append(own_start(*self._own_head, outcome(), len(data)))
            else:
                commands.append(upstream_start(head, outcome(), length))
        if data or self._ends:
            commands.append(Write(data, self._ends))
        if self._then is not None:
            commands.append(self._then)
            self._then = None
        return commands


def own_start(status: int, headers: Headers, outcome: Outcome | None, length: int) -> Start:
    """The start of an error of ours."""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length), *headers]
    return Start(status, with_turn_id(headers + _describing(outcome), outcome) if outcome else headers)


def with_turn_id(headers: Headers, outcome: Outcome) -> Headers:
    """Ours takes the place of one from an unstall further up, since ours is the one in our log."""
    return [*(pair for pair in headers if pair[0] != TURN_HEADER), (TURN_HEADER, outcome.id.encode())]


def upstream_start(first: ReplyHead, outcome: Outcome, length: int | None) -> Start:
    """Attempt 1's status and headers, for a reply of `length` bytes if that is known."""
    headers, rewritten = first.headers, outcome.recovery_seconds is not None
    if rewritten or outcome.result == "undecided":  # The body is, or may yet become, another than they describe.
        headers = _with_total_cost(without_body_headers(headers), outcome) if rewritten else headers
        headers = [pair for pair in headers if pair[0] != b"content-length" and pair[0] not in OUTCOME_HEADERS]
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
    elif OUTCOME_HEADERS[0] in first.fields:  # An unstall further up knows more of this turn than we do.
        return Start(first.status, with_turn_id(headers, outcome))
    return Start(first.status, with_turn_id(headers + _describing(outcome), outcome))


def _with_total_cost(headers: Headers, outcome: Outcome) -> Headers:
    if not outcome.extra.header_cost:
        return headers
    total = b"%.12g" % outcome.billed.header_cost
    return [*(pair for pair in headers if pair[0] != COST_HEADER), (COST_HEADER, total)]


def _describing(outcome: Outcome) -> Headers:
    if outcome.result == "undecided":
        return []
    return [(OUTCOME_HEADERS[0], b"%d" % outcome.attempts), (OUTCOME_HEADERS[1], outcome.result.encode())]
