"""One Responses reply from two attempts.

The client sees one `response.created`, a contiguous `output_index`, a rising `sequence_number` and unique item ids.
Every item of attempt 1 is done before the winner's begin, and the terminal `output` lists what was sent. A teed reply
keeps attempt 1's id; any other takes the winner's, so that `previous_response_id` names the attempt with the answer.
"""

from collections.abc import Iterable, Iterator

from unstall.apis.responses import items
from unstall.apis.responses.items import Item
from unstall.apis.responses.output import Output, is_blank
from unstall.apis.responses.read import ResponsesReader
from unstall.core.splice import Splice
from unstall.wire import sse
from unstall.wire.json import Json

# What a response repeats of its request, and a retry may have changed.
_ECHOED = ("instructions", "reasoning", "max_output_tokens", "text")


class ResponsesSplice(Splice[ResponsesReader]):
    _output: Output  # From `open` on.

    def __init__(self, first: ResponsesReader, held: list[bytes], teed: bool) -> None:
        super().__init__(first, held, teed)
        self._unseen = [data for raw in held if (data := sse.payload(raw)) and "type" in data] if teed else []
        announced = [item for item in first.items if item.announced] if teed else []
        self._shown = announced[: len(announced) - sum(data["type"] == items.ITEM_ADDED for data in self._unseen)]
        after_shown = first.sequence if teed else 0
        number = self._unseen[0].get("sequence_number") if self._unseen else after_shown
        self._sequence = number if isinstance(number, int) else first.sequence
        self._ending_number = number
        self._terminal: Json | None = None
        self._trailer = b""

    def keep_alive(self) -> bytes:
        if not (self.teed and self.first.opening):
            return sse.KEEP_ALIVE
        # Codex's idle timer ignores comments, and Node's helper takes this `output` for everything so far.
        response = {**self.first.opening, "status": "in_progress", "output": [item.whole() for item in self._shown]}
        return self._emit([{"type": "response.in_progress", "response": response}])

    def open(self, winner: ResponsesReader) -> bytes:
        earlier = [item.whole() for item in self._shown]
        inline = bool(self.first.inline.closer) and any(item.type == "message" for item in self._shown)
        self._output = Output(
            earlier,
            winner.items,
            nudged=self.nudged,
            drop_inline=inline or winner.inline.leftover,
            repeats_thought=self.repeats_thought,
        )
        return self._emit(self._close_first(earlier, inline))

    def event(self, data: Json) -> bytes:
        kind = data.get("type") or ""
        if data is sse.DONE:
            self._trailer = sse.encode(data)
        elif kind in items.TERMINAL:
            self._terminal = data
        elif kind not in items.OPENING:
            return self._emit(self._output.event(data) if kind.startswith("response.") else [data])
        elif not self.teed:
            return self._emit([{**data, "response": self._restored(data["response"])}])
        return b""

    def finish(self, usage: Json | None, report: Json) -> bytes:
        if self._terminal is None:
            return b""
        response = self._terminal["response"]
        closing = self._emit(self._output.close(response.get("output") or []))
        response = {**self._restored(response), "output": self._output.sent, "unstall": report}
        if usage:
            response["usage"] = usage
        return closing + self._emit([{**self._terminal, "response": response}]) + self._trailer

    def body(self, data: Json) -> Json:
        output = [self._output.cleaned(item) for item in data["output"] if not is_blank(item)]
        return {**self._restored(data), "output": output}

    def give_up(self, report: Json) -> bytes:
        # Our keep-alives may have taken the numbers of these events.
        renumber = self._ending_number is not None and self._sequence != self._ending_number
        events = list(self.held)
        for position, raw in enumerate(events):
            data = sse.payload(raw)
            if data and data.get("type") in items.TERMINAL:
                data["response"]["unstall"] = report
                events[position] = sse.encode(data, data["type"])
            if data and renumber and "type" in data:
                events[position] = self._emit([data])
        return b"".join(events)

    def fail(self, error: Json, report: Json) -> bytes:
        # Of all codes, this is the one that every client shows and none retries.
        error = error if error["code"] == "rate_limit_exceeded" else {**error, "code": "invalid_prompt"}
        response = {
            **self._restored(self.first.response),
            "status": "failed",
            "error": {"code": error["code"], "message": error["message"]},
            "incomplete_details": None,
            "output": [item.whole() for item in self._shown],
            "unstall": report,
        }
        events = [] if self.teed else [{"type": "response.created", "response": self.first.opening}]
        events += [{**error, "type": "error", "error": error}, {"type": "response.failed", "response": response}]
        return self._emit(events)

    def _emit(self, events: Iterable[Json]) -> bytes:
        out = []
        for data in events:
            out.append(sse.encode({**data, "sequence_number": self._sequence}, data.get("type") or ""))
            self._sequence += 1
        return b"".join(out)

    def _restored(self, response: Json) -> Json:
        first = {**self.first.response, **self.first.opening}
        kept = (*_ECHOED, "id", "created_at") if self.teed else _ECHOED
        own = {key: value for key, value in response.items() if key not in _ECHOED}
        return own | {key: first[key] for key in kept if key in first}

    def _close_first(self, output: list[Json], inline: bool) -> Iterator[Json]:
        shown, still_open = set(self._shown), {item for item in self._shown if not item.closed}
        for data in self._unseen:
            item = self.first.items.about(data)
            if item is None or item not in shown:
                continue
            if data["type"] == items.ITEM_DONE:
                still_open.add(item)
            elif item.type == "reasoning" or (inline and data["type"] in items.DELTAS):
                yield data
        for index, item in enumerate(self._shown):
            whole = output[index] = {**output[index], "id": item.name}
            if item.type == "message" and not item.text("content").strip():
                whole["content"] = []  # Structured parsing would throw on an empty part.
            elif item.type == "message" and item in still_open:
                yield from self._close_inline(item, whole, index)
            if item in still_open:
                yield {"type": items.ITEM_DONE, "output_index": index, "item": whole}

    def _close_inline(self, item: Item, whole: Json, index: int) -> Iterator[Json]:
        closer = self.first.inline.closer if self.first.inline.inside else ""
        part = items.part_of("output_text", item.text("content") + closer)
        whole.update(status="completed", content=[part])
        place = {"item_id": item.name, "output_index": index, "content_index": 0}
        if closer:
            yield {"type": "response.output_text.delta", **place, "delta": closer, "logprobs": []}
        yield {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []}
        yield {"type": "response.content_part.done", **place, "part": part}
