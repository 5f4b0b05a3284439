"""Reading a Responses reply. A whole body is read like a terminal event that nothing came before."""

from typing import Any

from unstall.apis.responses import items, shapes
from unstall.apis.responses.items import Item, Items
from unstall.core.reader import HOLD, NEUTRAL, START, THOUGHT, Call, Reader, text_under
from unstall.wire import sse
from unstall.wire.json import Json, checked, dig

# Events under `response.` that carry no output. Any other that we do not know is output.
_METADATA = frozenset({"response.metadata", "response.keep_alive", "response.debug"})
# Items that are bookkeeping. Any other that we do not know is output.
_BOOKKEEPING = frozenset({"mcp_list_tools", "reasoning_deadline", "current_time_reminder", "configuration_update"})
# Where the calls that a client runs keep their arguments, by the type of the item.
_ARGUMENTS = ("arguments", "action", "actions", "operation")
_SHAPES: dict[str, type[shapes.Event]] = {
    **dict.fromkeys(items.DELTAS, shapes.DeltaEvent),
    **dict.fromkeys(items.TEXT_DONE, shapes.TextEvent),
    **dict.fromkeys(items.PART_EVENTS, shapes.PartEvent),
    **dict.fromkeys((items.ITEM_ADDED, items.ITEM_DONE), shapes.ItemEvent),
    **dict.fromkeys(items.OPENING | items.TERMINAL, shapes.ResponseEvent),
}


class ResponsesReader(Reader):
    INPUT_TOKENS = "input_tokens"
    OUTPUT_TOKENS = "output_tokens"
    THOUGHT_TEXT = text_under("delta")

    def __init__(self) -> None:
        super().__init__()
        self.items = Items()
        self._nameless_call = False
        self.sequence = 0  # The number of the next event.
        self.opening: Json = {}  # The response as `response.created` gave it.
        self.response: Json = {}  # The response as it ended.

    def calls(self) -> list[Call]:
        return [call for item in self.items if (call := call_of(item.whole()))]

    def reasoning(self) -> str:
        thoughts = [item.text("content") or item.text("summary") for item in self.items if item.type == "reasoning"]
        return "\n\n".join(filter(None, [*thoughts, super().reasoning()]))

    @property
    def thinks_aloud(self) -> bool:
        last = self.items[-1] if self.items else None
        return bool(last and not last.closed and any(key[0] == "content" and text for key, text in last.texts.items()))

    def cap_ending(self) -> bytes:
        events: list[Json] = [
            {"type": items.ITEM_DONE, "output_index": item.position, "item": item.whole() | {"status": "incomplete"}}
            for item in self.items
            if not item.closed
        ]
        closing = {event["output_index"]: event["item"] for event in events}
        output = [closing.get(item.position) or item.whole() for item in self.items]
        ended = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "output": output}
        events.append({"type": "response.incomplete", "response": self.opening | ended})
        numbered = enumerate(events, self.sequence)
        return b"".join(sse.encode({**event, "sequence_number": number}, event["type"]) for number, event in numbered)

    def _latest_thought(self) -> bytearray:
        last = next((item for item in reversed(self.items[-4:]) if item.type == "reasoning" and item.texts), None)
        return next(reversed(last.texts.values())) if last else super()._latest_thought()

    def _body(self, data: Any) -> None:
        self._terminal(checked(data, shapes.Response), None)

    def _event(self, data: Json) -> int:
        kind = data.get("type") or ""
        checked(data, _SHAPES.get(str(kind), shapes.Event))
        number = data.get("sequence_number")
        self.sequence = (number if isinstance(number, int) else self.sequence) + 1
        if kind == "error" or data.get("error"):
            self._fail(data.get("error") or data)
        elif kind in items.OPENING:
            if not self.opening:
                self.opening, self.stored = data["response"], data["response"].get("store")
                self._keeps = True
                return START
        elif kind in items.TERMINAL:
            self._terminal(data["response"], kind.removeprefix("response."))
        elif kind.startswith("response.") and kind not in _METADATA:
            meaning = self._item_event(kind, data, self.items.track(data))
            self._keeps, self.items.grew = self.items.grew, False
            return meaning
        return NEUTRAL

    def _item_event(self, kind: str, data: Json, item: Item | None) -> int:
        if item is None:
            self.output = self.output or "other_output"
        elif item.type in _BOOKKEEPING:
            return THOUGHT
        elif family := items.DELTAS.get(kind):
            self.size += len(data["delta"])
            return self._delta(item, family[2], data["delta"])
        elif kind in (items.ITEM_ADDED, items.ITEM_DONE):
            shown = self._whole(item, data["item"])
            return THOUGHT if item.type == "reasoning" and kind == items.ITEM_ADDED else shown
        elif kind in items.PART_EVENTS:
            return self._part(
                item, "summary" if "summary" in kind else "content", items.position_of(data), data["part"]
            )
        elif (family := items.TEXT_DONE.get(kind)) and family[2]:
            part = {"type": family[2], "text": data.get("text")}
            return self._part(item, family[1], items.position_of(data), part)
        elif item.type != "reasoning" and not _is_nameless(item.snapshot):
            self.output = self.output or "other_output"
        return NEUTRAL

    def _delta(self, item: Item, part: str, piece: str) -> int:
        if item.type == "reasoning":
            self.thought = True
            return THOUGHT if piece else NEUTRAL
        if part == "output_text":
            return self._content(piece)
        if part == "refusal":
            self.problem = "refusal"
        elif not _is_nameless(item.snapshot):
            self.output = self.output or ("other_output" if part else "tool_call")
        return HOLD

    def _part(self, item: Item, field: str, position: int, part: Json) -> int:
        """A part that is given whole. Whatever of its text no delta has brought counts as one."""
        kind = "output_text" if part["type"] == "text" and item.type == "message" else part["type"]
        text, whole = self.items.text(item, (field, position, kind)), part.get("text") or ""
        # Decoding a long text for every short event would take quadratic time, and only its being blank then matters.
        limit = 6 * len(whole) + 256  # More bytes than `whole` can take, so a longer text is not its start.
        seen = str(text) if len(text) <= limit else text[:limit].decode("latin-1")
        # Where it differs from the deltas, they count, unless they were blank.
        added = whole[len(seen) :] if whole.startswith(seen) else "" if seen.strip() else whole
        text.add(added)
        self.size += len(added)
        shown = self._delta(item, kind, added)
        # The events that close a part must not release an empty message item that came before them.
        return shown if added else HOLD if item.type == "message" else NEUTRAL

    def _whole(self, item: Item, snapshot: Json) -> int:
        if item.type in _BOOKKEEPING:
            return NEUTRAL
        if _is_nameless(snapshot):
            self.withholds = self._nameless_call = True
            return HOLD
        if item.type not in ("message", "reasoning"):
            hosted = call_of(snapshot) is None
            self.output = "other_output" if hosted else self.output or "tool_call"
            return HOLD
        self.thought = self.thought or item.type == "reasoning"
        for field in ("summary", "content"):
            for position, part in enumerate(snapshot.get(field) or ()):
                self._part(item, field, position, part)
        return HOLD if item.type == "message" else NEUTRAL

    def _terminal(self, response: Json, status: str | None) -> None:
        self.response, self.done, self._keeps = response, True, True
        self.usage = dict(response["usage"]) if response.get("usage") else None
        self._note_server_tools()
        if self.stored is None:
            self.stored = response.get("store")
        for item, snapshot in self.items.settle(response.get("output") or []):
            self._whole(item, snapshot)
        status = response.get("status") or status
        reason = dig(response, "incomplete_details", "reason")
        if status == "failed" or response.get("error"):
            self._fail(response.get("error"))
        elif status == "completed":
            self._end("broken_call" if self._nameless_call else "stop")
            if response.get("end_turn") is False and not self.output:
                self.problem = "end_turn"
        elif status == "incomplete" and reason == "max_output_tokens":
            self._end("cap")
        elif status in ("queued", "in_progress"):
            self.problem = "background"
        else:
            self.problem = "filter" if reason == "content_filter" else "unknown_finish"


def _is_nameless(item: Json) -> bool:
    return item["type"] == "function_call" and item.get("name") == ""


def call_of(item: Any) -> Call | None:
    """The call that an item asks the client to run. A hosted tool's has no `call_id`."""
    kind = str(item.get("type"))
    if kind == "custom_tool_call":
        return Call(str(item.get("name") or ""), str(item.get("input") or ""), is_json=False)
    if kind == "function_call" or (kind.endswith("_call") and item.get("call_id")):
        name = item.get("name") if kind == "function_call" else kind.removesuffix("_call")
        return Call.of(name, next((item[key] for key in _ARGUMENTS if key in item), None))
    return None
