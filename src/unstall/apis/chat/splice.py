"""One Chat Completions reply from two attempts.

The client sees attempt 1's id, one role, one finish and one usage. A blank line separates the attempts' reasoning.
Inline thinking stays one leading, closed block: the winner's own is dropped when attempt 1's was shown.
"""

from unstall.apis.chat.read import REASONING_FIELDS, REASONING_TEXT, ChatReader
from unstall.apis.openai import is_anthropic
from unstall.core.splice import ENDING_EVENTS, Splice
from unstall.core.think import InlineThought
from unstall.wire import sse
from unstall.wire.json import Json, dig


class ChatSplice(Splice[ChatReader]):
    _winner: ChatReader  # From `open` on.

    def __init__(self, first: ChatReader, held: list[bytes], teed: bool) -> None:
        super().__init__(first, held, teed)
        self._identity = {key: value for key in ("id", "created") if (value := first.envelope.get(key))}
        self._has_role = False
        # The reasoning fields in which the winner's first text is still to get its blank line.
        self._needs_separator = set(REASONING_TEXT) if teed and first.reasoning() else set()
        self._inline = InlineThought()
        self._ending: list[Json] = []

    def keep_alive(self) -> bytes:
        return sse.KEEP_ALIVE

    def open(self, winner: ChatReader) -> bytes:
        """Send what the held chunks have of attempt 1's reasoning, and close its think block."""
        self._winner = winner
        if not self.teed:
            return b""
        chunks = [data for raw in self.held if (data := sse.payload(raw)) and data.get("choices")]
        deltas = [chunk["choices"][0].get("delta") or {} for chunk in chunks]
        inline = self.first.inline
        # The last of the reasoning may have shared a chunk with the finish.
        kept = {*REASONING_FIELDS, "content"} if inline.closer and not inline.leftover else REASONING_FIELDS
        unsent = [{key: value for key, value in delta.items() if value and key in kept} for delta in deltas]
        if inline.inside:
            unsent.append({"content": inline.closer})
        if self.first.roles > sum(bool(delta.get("role")) for delta in deltas):
            self._has_role = True
        elif any(unsent):
            unsent.insert(0, {"role": "assistant"})
            self._has_role = True
        envelope = self.first.envelope
        return b"".join(
            sse.encode({**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
            for delta in unsent
            if delta
        )

    def event(self, data: Json) -> bytes:
        if data is sse.DONE:
            self._ending.append(data)
            return b""
        # Clients that did not ask for usage take `choices[0]` of every chunk.
        if self.hides_usage and data.pop("usage", None) and (self._ending or not data.get("choices")):
            return b""
        self._rewrite(data, "delta")
        if self._ending or _finishes(data):
            self._ending.append(data)
            return b""
        for holder in _usage_holders(data):
            del holder["usage"]  # A running count, which the final one replaces.
        return sse.encode(data)

    def finish(self, usage: Json | None, report: Json) -> bytes:
        chunks = [data for data in self._ending if data is not sse.DONE]
        if not chunks and not self._winner.ending:
            return b""  # Without a finish, `[DONE]` would pass a broken reply off as whole.
        if not chunks:  # Snowflake sends none.
            choice = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if self._winner.calls() else "stop"}
            self._ending.insert(0, {**self._winner.envelope, **self._identity, "choices": [choice]})
            chunks = self._ending[:1]
        chunks[0]["unstall"] = report
        for chunk in chunks[1:]:
            for choice in chunk.get("choices") or ():
                choice["finish_reason"] = None  # OpenRouter repeats it with the usage.
        counted = [holder for chunk in chunks for holder in _usage_holders(chunk)]
        for holder in counted:
            del holder["usage"]
        if usage and not self.hides_usage:
            (counted or chunks)[-1]["usage"] = usage
        return b"".join(map(sse.encode, self._ending))

    def body(self, data: Json) -> Json:
        self._rewrite(data, "message")
        return data

    def give_up(self, report: Json) -> bytes:
        events = list(self.held)
        for position in range(max(len(events) - ENDING_EVENTS, 0), len(events)):
            if (data := sse.payload(events[position])) and _finishes(data):
                events[position] = sse.encode({**data, "unstall": report})
                break
        return b"".join(events)

    def fail(self, error: Json, report: Json) -> bytes:
        return sse.encode({"error": error, "unstall": report})

    def _rewrite(self, data: Json, field: str) -> None:
        if "choices" in data:
            data.update(self._identity)
        for choice in data.get("choices") or ():
            delta = choice.get(field) or {}
            if self._has_role:
                delta.pop("role", None)
            self._has_role = self._has_role or bool(delta.get("role"))
            if choice.get("finish_reason") in ("tool_calls", "function_call") and not self._winner.calls():
                choice["finish_reason"] = "stop"  # A client would wait for the call.
            self._rewrite_reasoning(delta)
            if self.repeats_thought or self._winner.inline.leftover or (self.teed and self.first.inline.closer):
                self._drop_inline(delta, last=bool(choice.get("finish_reason")))
                if delta:  # It may have been empty, and so not the choice's own.
                    choice[field] = delta

    def _rewrite_reasoning(self, delta: Json) -> None:
        if self.repeats_thought:
            for field in REASONING_FIELDS:
                delta.pop(field, None)
        for field in [field for field in self._needs_separator if delta.get(field) and isinstance(delta[field], str)]:
            delta[field] = "\n\n" + delta[field]
            self._needs_separator.remove(field)
        if self.nudged:
            delta.pop("thinking_blocks", None)
            if dig(delta, "provider_specific_fields", "thinking_blocks"):
                del delta["provider_specific_fields"]["thinking_blocks"]
        if details := delta.get("reasoning_details"):
            details[:] = [block for block in details if not (self.nudged and is_anthropic(block))]
            for block in details:
                if self.teed and block.get("index") is not None:  # Clients join the blocks of one index.
                    block["index"] += self.first.details
            if not details:
                del delta["reasoning_details"]

    def _drop_inline(self, delta: Json, last: bool) -> None:
        content = delta.get("content") or ""
        if isinstance(content, str):
            visible = self._inline.feed(content)[1] + (self._inline.flush() if last else "")
            if content or visible:
                delta["content"] = visible


def _usage_holders(data: Json) -> list[Json]:
    return [holder for holder in (*(data.get("choices") or ()), data) if holder.get("usage")]


def _finishes(data: Json) -> bool:
    return any(choice.get("finish_reason") for choice in data.get("choices") or ())
