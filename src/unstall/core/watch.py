"""Attempt 1: passed to the client byte for byte, except for an ending that may turn out to be a stall's."""

from collections.abc import Callable

from unstall.core.attempt import Attempt
from unstall.core.client import ClientRequest
from unstall.core.reader import COMMIT, HOLD, NEUTRAL, START


class FirstAttempt(Attempt):
    def __init__(self, client: ClientRequest, clock: Callable[[], float]) -> None:
        super().__init__(client.api.reader(), clock)
        self._client = client
        self._recovers = client.mode == "recover"
        self.buffers = self._must_buffer()  # Reasoning is held back too.
        self.padded = False  # The white space before a JSON body has been sent on.
        self._unsent = 0  # In `observe` mode, which holds nothing back: the bytes of the piece being read.

    @property
    def is_live(self) -> bool:
        """Whether the headers can leave at once, because nothing that follows could change them."""
        client = self._client
        undecided = self._recovers and client.policy.stream_mode == "auto" and client.summary.MAY_BE_STORED
        return self.streamed and not (self.buffers or undecided)

    @property
    def may_be_repaired(self) -> bool:
        return self.head.status == 400 and self._recovers and self.head.readable and not self.streamed

    @property
    def is_flowing(self) -> bool:
        """Whether the client has had all that has come, and that ended in a plain reasoning delta."""
        return bool(self.skimmer.pattern) and not (
            self.held or self.unread or self.unfinished_bytes or self.reading_done
        )

    def watch(self, piece: bytes) -> bytes:
        """Read `piece` up to a commit, and return what the client can have, whatever follows."""
        added, flowing = self.feed(piece), 0  # How many of the held events the client can have.
        self._unsent = 0 if self._recovers else len(added)
        while self.unread:
            behind_held = len(self.held) > flowing
            kind = self.read_next()
            if kind == COMMIT:
                break
            if kind == START:
                self.buffers = self._must_buffer()
            if not (self.buffers or kind == HOLD or (behind_held and (kind == NEUTRAL or self.reader.done))):
                flowing = len(self.held)
        if self._unsent:
            self._unsent = 0
            self.take()
            return added
        return self.take(flowing) if flowing else b""

    def take_unsent(self) -> bytes:
        data = self.take_all()
        return data if self._recovers or not self.streamed else data[len(data) - self._unsent :]

    def keep_alive(self) -> bytes:
        """What to send to a client that has had nothing for a while. Empty when the silence is not of our making."""
        if self.head.status != 200:
            return b""
        if self.streamed:
            return self._client.api.keep_alive if self._recovers and (self.held or self.buffers) else b""
        # DeepSeek and OpenRouter keep a slow reply alive with white space before the JSON.
        if self.blank and self.held:
            self.padded = True
            return self.take()
        return b""

    def _must_buffer(self) -> bool:
        summary, mode = self._client.summary, self._client.policy.stream_mode
        if not (self._recovers and summary.may_be_retried):
            return False
        return mode == "buffer" or (mode == "auto" and summary.is_stored(self.reader))
