"""The output items of one Responses attempt, put together from its events.

Bridges such as LiteLLM's reuse an `output_index`, change ids and send deltas for items that they never announced, so an
event's item is found by its id where that works, and by its type where it does not.
"""

from typing import Any

from unstall.wire.json import Json, Text

# By the middle of an event's type: the type of its item, the item's field that it fills, and the type of that part.
_FAMILIES = {
    "output_text": ("message", "content", "output_text"),
    "refusal": ("message", "content", "refusal"),
    "reasoning": ("reasoning", "content", "reasoning_text"),
    "reasoning_text": ("reasoning", "content", "reasoning_text"),
    "reasoning_summary": ("reasoning", "summary", "summary_text"),
    "reasoning_summary_text": ("reasoning", "summary", "summary_text"),
    "function_call_arguments": ("function_call", "arguments", ""),
    "custom_tool_call_input": ("custom_tool_call", "input", ""),
}
DELTAS = {f"response.{name}.delta": family for name, family in _FAMILIES.items()}
TEXT_DONE = {f"response.{name}.done": family for name, family in _FAMILIES.items()}
PART_EVENTS = frozenset(
    f"response.{part}.{stage}"
    for part in ("content_part", "reasoning_summary_part", "reasoning_part")
    for stage in ("added", "done")
)
ITEM_ADDED, ITEM_DONE = "response.output_item.added", "response.output_item.done"
OPENING = frozenset({"response.created", "response.queued", "response.in_progress"})
TERMINAL = frozenset({"response.completed", "response.incomplete", "response.failed"})


class Item:
    __slots__ = ("announced", "closed", "done", "index", "name", "position", "snapshot", "texts", "type")

    def __init__(self, snapshot: Json, index: Any, position: int) -> None:
        self.position = position  # In its `Items`.
        self.snapshot = snapshot  # The item as last seen whole.
        self.type: str = snapshot["type"]
        self.index = index  # The upstream's `output_index`, if it gave one.
        self.name = snapshot.get("id")
        self.announced = False  # Its `output_item.added` has come.
        self.closed = False  # Its `output_item.done` has come.
        self.done = False  # `snapshot` is final, by that event or by the terminal one.
        self.texts: dict[tuple[str, int, str], Text] = {}  # By field, position in it, and type of part.

    def text(self, field: str) -> str:
        return "\n\n".join(str(text) for key, text in self.texts.items() if key[0] == field and text)

    def whole(self) -> Json:
        """The finished item: as the upstream gave it, or else made of the deltas."""
        if self.done:
            return self.snapshot
        whole = {**self.snapshot, "status": "completed"}
        for field in {key[0] for key in self.texts}:
            parts = [part_of(kind, str(text)) for (name, _, kind), text in self.texts.items() if name == field and kind]
            whole[field] = parts or self.text(field)
        return whole


class Items(list[Item]):
    __slots__ = ("_by_id", "grew")

    def __init__(self) -> None:
        super().__init__()
        self._by_id: dict[tuple[Any, str], Item] = {}
        self.grew = False  # Set whenever more than text is kept, for the reader to count and reset.

    def text(self, item: Item, key: tuple[str, int, str]) -> Text:
        if (text := item.texts.get(key)) is None:
            text, self.grew = item.texts.setdefault(key, Text()), True
        return text

    def track(self, data: Json) -> Item | None:
        """Note an event, and return the item that it is about."""
        kind = data["type"]
        if family := DELTAS.get(kind):
            item = self.find(data, family[0])
            self.text(item, (family[1], position_of(data), family[2])).add(data["delta"])
            return item
        if kind == ITEM_ADDED:
            snapshot = data["item"]
            known = self._by_id.get((snapshot.get("id"), snapshot["type"]))
            item = known if known and not known.announced else self._add(snapshot, data.get("output_index"))
            item.snapshot, item.announced, self.grew = snapshot, True, True
            return item
        if found := self.about(data):
            if kind == ITEM_DONE:
                found.snapshot, found.done, found.closed, self.grew = data["item"], True, True, True
            return found
        return None

    def about(self, data: Json) -> Item | None:
        """The item that an event is about, which is added if it was never announced."""
        kind = data["type"]
        if kind in (ITEM_ADDED, ITEM_DONE):
            return self.find({**data, "item_id": data["item"].get("id")}, data["item"]["type"])
        if family := DELTAS.get(kind) or TEXT_DONE.get(kind):
            return self.find(data, family[0])
        if kind in PART_EVENTS:
            reasoning = "reasoning" in kind or data["part"]["type"] in ("reasoning_text", "summary_text")
            return self.find(data, "reasoning" if reasoning else "message")
        if "output_index" in data:
            return next((item for item in reversed(self[-_LOOK_BACK:]) if item.index == data["output_index"]), None)
        return None

    def find(self, data: Json, kind: str) -> Item:
        name, index = data.get("item_id"), data.get("output_index")
        if item := self._by_id.get((name, kind)):
            return item
        alike = [item for item in self[-_LOOK_BACK:] if item.type == kind]
        if known := [item for item in alike if item.index == index] or [item for item in alike if not item.done]:
            return known[-1]
        return self._add({**_BLANKS.get(kind, {}), "id": name, "type": kind}, index)

    def settle(self, output: list[Json]) -> list[tuple[Item, Json]]:
        """Pair the terminal `output` with the items that were streamed, and add those that were not."""
        named = [self._by_id.get((snapshot.get("id"), snapshot["type"])) for snapshot in output]
        matched = set(named)
        spare: dict[str, list[Item]] = {}
        for item in reversed(self[-len(output) - _LOOK_BACK :]):
            if item not in matched:
                spare.setdefault(item.type, []).append(item)
        pairs = []
        for found, snapshot in zip(named, output, strict=True):
            alike = spare.get(snapshot["type"])
            item = found or (alike.pop() if alike else self._add(snapshot, None))
            if not item.done:
                item.snapshot, item.done = snapshot, True
            pairs.append((item, snapshot))
        return pairs

    def _add(self, snapshot: Json, index: Any) -> Item:
        item, self.grew = Item(snapshot, index, len(self)), True
        self.append(item)
        if snapshot.get("id"):
            self._by_id[snapshot["id"], item.type] = item
        return item


_LOOK_BACK = 64  # Keeps a stream of endless nameless items from taking quadratic time.
_BLANKS: dict[str, Json] = {"message": {"role": "assistant", "content": []}, "reasoning": {"summary": []}}


def position_of(data: Json) -> int:
    return data.get("content_index") or data.get("summary_index") or 0


def part_of(kind: str, text: str) -> Json:
    if kind == "output_text":
        return {"type": kind, "text": text, "annotations": []}
    return {"type": kind, "refusal" if kind == "refusal" else "text": text}
