"""The `output` of a spliced Responses reply, as the client gets it event by event."""

import uuid
from collections.abc import Iterator

from unstall.apis.openai import is_anthropic
from unstall.apis.responses import items
from unstall.apis.responses.items import Item, Items
from unstall.core.think import InlineThought, without_thought
from unstall.wire.json import Json

_TEXT_DELTA, _TEXT_DONE = "response.output_text.delta", "response.output_text.done"
_PART_ADDED = "response.content_part.added"


class Output:
    """Puts the winner's items after `earlier` ones: each announced once, under an id of its own, and done once."""

    def __init__(
        self, earlier: list[Json], winner: Items, *, nudged: bool, drop_inline: bool, repeats_thought: bool
    ) -> None:
        self.sent = earlier  # By `output_index`, each item as the client last saw it whole.
        self._names = {item.get("id") for item in earlier}
        self._nudged = nudged
        self._inline = InlineThought() if drop_inline else None
        # Structured parsing throws on an empty message, and agents replay it.
        self._blank = {item.position for item in winner if item.done and is_blank(item.whole())}
        if repeats_thought:  # Its reasoning is our prefill, which llama.cpp sends back after the answer has begun.
            self._blank |= {item.position for item in winner if item.type == "reasoning"}
        self._items = Items()  # The winner again, only as far as the client has got.
        self._places: dict[Item, int] = {}
        self._parts: set[tuple[int, int]] = set()
        self._closed: set[Item] = set()

    def event(self, data: Json) -> Iterator[Json]:
        item = self._items.track(data)
        return iter([data]) if item is None else self._item_event(data, item)

    def close(self, terminal: list[Json]) -> Iterator[Json]:
        """Finish the items that the winner left open, or gave only in its terminal event."""
        self._items.settle(terminal)
        for item in self._items:
            yield from self._item_event({"type": items.ITEM_DONE}, item)

    def cleaned(self, item: Json) -> Json:
        if item["type"] == "message" and self._inline:
            return {**item, "content": [_without_thought(part) for part in item.get("content") or ()]}
        # LiteLLM wraps Anthropic's signed blocks, as JSON, in `encrypted_content`.
        wrapped = item.get("encrypted_content") or ""
        signed = is_anthropic(item) or '"signature"' in wrapped or '"redacted_thinking"' in wrapped
        if item["type"] == "reasoning" and self._nudged and signed:
            return {key: value for key, value in item.items() if key not in ("signature", "encrypted_content")}
        return item

    def _item_event(self, data: Json, item: Item) -> Iterator[Json]:
        if item in self._closed or item.position in self._blank:
            return
        if item not in self._places:
            yield self._announce(item)
        index = self._places[item]
        name = self.sent[index]["id"]
        if data["type"] == items.ITEM_DONE:
            self._closed.add(item)
            self.sent[index] = whole = {**self.cleaned(item.whole()), "id": name}
            if item.type == "message" and not item.announced:
                yield from self._spell_out(whole, index)
            yield {**data, "output_index": index, "item": whole}
        elif data["type"] != items.ITEM_ADDED:
            data = {**data, "output_index": index, "item_id": name}
            yield from self._message_event(data) if item.type == "message" else [data]

    def _announce(self, item: Item) -> Json:
        name = item.snapshot.get("id")
        if not name or name in self._names:
            name = f"{str(name or item.type).partition('_')[0]}_{uuid.uuid4().hex}"
        snapshot = {**self.cleaned(item.snapshot), "id": name}
        if item.type == "message" and not item.announced:
            snapshot.update(status="in_progress", content=[])
        self._places[item] = len(self.sent)
        self._names.add(name)
        self.sent.append(snapshot)
        return {"type": items.ITEM_ADDED, "output_index": self._places[item], "item": snapshot}

    def _spell_out(self, message: Json, index: int) -> Iterator[Json]:
        """Some clients show only deltas, so a message that came only whole gets them."""
        for position, part in enumerate(message.get("content") or ()):
            if part["type"] == "output_text" and (index, position) not in self._parts:
                place = {"item_id": message["id"], "output_index": index, "content_index": position}
                yield from self._open_part(place)
                yield {"type": _TEXT_DELTA, **place, "delta": part["text"], "logprobs": []}

    def _message_event(self, data: Json) -> Iterator[Json]:
        data["content_index"] = items.position_of(data)
        place = {key: data[key] for key in ("item_id", "output_index", "content_index")}
        if data["type"] == _PART_ADDED:
            self._parts.add((data["output_index"], data["content_index"]))
        elif data["type"].startswith("response.output_text."):
            yield from self._open_part(place)
        if not self._inline:
            yield data
        elif data["type"] != _TEXT_DELTA:
            if data["type"] == _TEXT_DONE and (rest := self._inline.flush()):
                yield {"type": _TEXT_DELTA, **place, "delta": rest, "logprobs": []}
            yield {**data, "part": _without_thought(data["part"])} if "part" in data else _without_thought(data)
        elif visible := self._inline.feed(data["delta"])[1]:
            yield {**data, "delta": visible}

    def _open_part(self, place: Json) -> Iterator[Json]:
        if (key := (place["output_index"], place["content_index"])) not in self._parts:
            self._parts.add(key)
            yield {"type": _PART_ADDED, **place, "part": items.part_of("output_text", "")}


def is_blank(item: Json) -> bool:
    parts = item.get("content") or ()
    return item["type"] == "message" and all(
        part.get("text") is not None and not part["text"].strip() for part in parts
    )


def _without_thought(holder: Json) -> Json:
    return {**holder, "text": without_thought(holder["text"])} if holder.get("text") else holder
