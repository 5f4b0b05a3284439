"""One Messages reply from two attempts.

The client sees attempt 1's `message_start` and thinking, unchanged and closed, then the winner's blocks, renumbered,
and the winner's `message_delta`. The winner's thinking and all blank text are left out, since either can make the
upstream refuse the next turn.
"""

import re

from unstall.apis.messages import blocks
from unstall.apis.messages.blocks import THINKING, encode
from unstall.apis.messages.read import INPUT_COUNTS, MessagesReader
from unstall.core.splice import ENDING_EVENTS, Splice
from unstall.core.think import InlineThought
from unstall.wire import sse
from unstall.wire.json import Json, dig

PING = encode({"type": "ping"})
# These refuse a call that comes back with no thinking before it, so an empty block stands in.
_WANT_THINKING = re.compile(r"deepseek|kimi", re.IGNORECASE)
_NO_THINKING: Json = {"type": "thinking", "thinking": "", "signature": ""}


class MessagesSplice(Splice[MessagesReader]):
    _winner: MessagesReader  # From `open` on.

    def __init__(self, first: MessagesReader, held: list[bytes], teed: bool) -> None:
        super().__init__(first, held, teed)
        self._sent = 0  # How many blocks the client has.
        self._has_thinking = False  # One of them is attempt 1's thinking.
        self._places: dict[int, int] = {}  # The client's index for each of the winner's blocks that is open.
        self._blank: dict[int, list[Json]] = {}  # The events of the winner's text blocks, until they have text.
        self._inline = InlineThought()
        self._ending: list[Json] = []

    @property
    def shows_first_thought(self) -> bool:
        return self.teed or self._has_thinking

    def keep_alive(self) -> bytes:
        return PING

    def open(self, winner: MessagesReader) -> bytes:
        self._winner = winner
        if self.first.is_whole:
            self._has_thinking = bool(self._kept_thinking())
            return b""
        events = self._rest_of_first() if self.teed else self._whole_first()
        if self._needs_stand_in():
            events += [blocks.start(self._sent, _NO_THINKING), blocks.stop(self._sent)]
            self._sent += 1
        return encode(*events)

    def event(self, data: Json) -> bytes:
        kind = data.get("type") or ""
        if kind.startswith("content_block_"):
            return encode(*self._block_event(data))
        if kind == "message_start":
            return encode(*(sent for event in _events_of(data["message"]) for sent in self._block_event(event)))
        if data is sse.DONE or kind in ("message_delta", "message_stop"):
            self._ending.append(data)
            return b""
        return encode(data)

    def finish(self, usage: Json | None, report: Json) -> bytes:
        deltas = [data for data in self._ending if data.get("type") == "message_delta"]
        if not deltas:
            return b""  # Without it, `message_stop` would pass a broken reply off as whole.
        last = {key: value for data in deltas for key, value in data.items()}
        delta = {key: value for data in deltas for key, value in data["delta"].items() if value is not None}
        last |= {
            "delta": self._ended(last["delta"] | delta),
            "usage": self._usage(usage) or last.get("usage"),
            "unstall": report,
        }
        trailer = [data for data in self._ending if data is sse.DONE]
        return encode(*map(blocks.stop, self._places.values()), last, {"type": "message_stop"}, *trailer)

    def body(self, data: Json) -> Json:
        content = [self.first.blocks[index].whole() for index in self._kept_thinking()]
        if self._needs_stand_in():
            content.append(_NO_THINKING)
        for block in data.get("content") or ():
            if block["type"] == "text":
                block = {**block, "text": self._visible(block.get("text") or "", last=True)}
            if self._is_shown(block) and (block["type"] != "text" or block["text"].strip()):
                content.append(block)
        identity = {key: self.first.message[key] for key in ("id", "model") if key in self.first.message}
        return self._ended(data) | identity | {"content": content}

    def give_up(self, report: Json) -> bytes:
        events = list(self.held)
        for position in range(max(len(events) - ENDING_EVENTS, 0), len(events)):
            if (data := sse.payload(events[position])) and dig(data, "delta", "stop_reason"):
                events[position] = encode({**data, "unstall": report})
        return b"".join(events)

    def fail(self, error: Json, report: Json) -> bytes:
        # Claude Code asks again after an error that no closed block came before.
        events = self._rest_of_first() if self.teed else self._whole_first()
        return encode(*events, {"type": "error", "error": error, "unstall": report})

    # Attempt 1

    def _rest_of_first(self) -> list[Json]:
        """What the client still needs of the blocks that it has seen begin."""
        first, inline = self.first, self.first.inline
        unseen = [data for raw in self.held if (data := sse.payload(raw))]
        hidden = {data["index"] for data in unseen if data.get("type") == "content_block_start"}
        shown = {index: block for index, block in first.blocks.items() if index not in hidden}
        events = [data for data in unseen if data.get("type") == "message_start"]
        still_open = {index for index, block in shown.items() if not block.closed}
        for data in unseen:
            if data.get("type") == "content_block_stop" and data["index"] in shown:
                still_open.add(data["index"])
            elif data.get("type") == "content_block_delta" and (block := shown.get(data["index"])):
                is_thought = block.type in THINKING or (inline.closer and not inline.leftover)
                events += [data] if is_thought else []
        texts = [index for index in still_open if shown[index].type == "text"]
        if inline.inside and texts:
            events.append(blocks.text_delta(max(texts), inline.closer))
        self._sent = max(shown, default=-1) + 1
        self._has_thinking = any(block.type in THINKING for block in shown.values())
        return events + [blocks.stop(index) for index in sorted(still_open)]

    def _whole_first(self) -> list[Json]:
        """`message_start` and the thinking, for a client that has seen nothing."""
        kept = self._kept_thinking()
        self._sent, self._has_thinking = len(kept), bool(kept)
        events: list[Json] = [{"type": "message_start", "message": {**self.first.message, "content": []}}]
        for place, index in enumerate(kept):
            block = self.first.blocks[index]
            if block.type != "thinking":
                events.append(blocks.start(place, block.start))
            else:
                deltas = [{"type": f"{key}_delta", key: block.whole()[key]} for key in ("thinking", "signature")]
                events.append(blocks.start(place, block.start | _NO_THINKING))
                events += [{"type": "content_block_delta", "index": place, "delta": delta} for delta in deltas]
            events.append(blocks.stop(place))
        return events

    def _kept_thinking(self) -> list[int]:
        """Where the upstream signs, a block that it broke off before the signature is of no use to the next turn."""
        first = self.first
        return [
            index for index, block in first.thinking.items() if block.is_signed or (block.closed and not first.signs)
        ]

    def _needs_stand_in(self) -> bool:
        wanted = _WANT_THINKING.search(str(self.first.message.get("model"))) and self._winner.calls()
        return bool(wanted) and not (self._has_thinking or (self._keeps_winners_thinking and self._winner.thinking))

    # The winner

    @property
    def _keeps_winners_thinking(self) -> bool:
        """Its signature holds only if it answered the client's own request, and follows no other thinking."""
        return not (self.nudged or self._has_thinking)

    def _is_shown(self, block: Json) -> bool:
        return block["type"] not in THINKING or self._keeps_winners_thinking

    def _block_event(self, data: Json) -> list[Json]:
        index, kind = data["index"], data["type"]
        holder = data.get("content_block") or data.get("delta") or {}
        events = [data]
        if holder.get("type") in ("text", "text_delta"):
            holder["text"] = self._visible(holder.get("text") or "")
        elif kind == "content_block_stop" and index in self._blank and (rest := self._visible("", last=True)):
            events.insert(0, blocks.text_delta(index, rest))
            holder = events[0]["delta"]
        if kind == "content_block_start" and self._is_shown(holder):
            self._blank[index] = []
        if index in self._blank:
            self._blank[index] += events
            if (
                holder.get("type") in (None, "text", "text_delta", "citations_delta")
                and not holder.get("text", "").strip()
            ):
                return []
            events, self._places[index], self._sent = self._blank.pop(index), self._sent, self._sent + 1
        if index not in self._places:
            return []
        place = self._places.pop(index) if kind == "content_block_stop" else self._places[index]
        return [{**event, "index": place} for event in events]

    def _visible(self, text: str, *, last: bool = False) -> str:
        """Without a thought in tags, or leftover markup."""
        return self._inline.feed(text)[1] + (self._inline.flush() if last else "")

    def _ended(self, ending: Json) -> Json:
        waits_for_call = ending.get("stop_reason") == "tool_use" and not self._winner.calls()
        return {**ending, "stop_reason": "end_turn"} if waits_for_call else ending

    def _usage(self, usage: Json | None) -> Json | None:
        """An attempt 1 that was cut off has only the input counts of its `message_start`."""
        started = {key: dig(self.first.message, "usage", key) or 0 for key in INPUT_COUNTS}
        return usage | started if usage and not self.first.usage and any(started.values()) else usage


def _events_of(message: Json) -> list[Json]:
    """The blocks that a `message_start` already has, as events."""
    listed = enumerate(message.get("content") or ())
    return [event for index, block in listed for event in (blocks.start(index, block), blocks.stop(index))]
