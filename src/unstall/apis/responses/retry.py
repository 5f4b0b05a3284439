"""A Responses request, and the retries built from it."""

from typing import Any, ClassVar

from unstall.apis.responses import shapes
from unstall.apis.responses.items import part_of
from unstall.apis.responses.read import call_of
from unstall.apis.switches import NO_OWN_FORMAT, SwitchedRequest
from unstall.core.reader import Call, Reader
from unstall.core.request import Exchanges, Summary, since_user
from unstall.wire.json import Json, dig, merge


class ResponsesSummary(Summary):
    MAY_BE_STORED: ClassVar[bool] = True
    store: bool | None = None
    previous_response_id: str | None = None
    background: bool | None = None
    conversation: Any = None

    @property
    def may_be_retried(self) -> bool:
        return not (self.background or self.conversation)

    def is_stored(self, reply: Reader) -> bool:
        if self.store is False or reply.stored is False:
            return False
        return bool(reply.stored or self.store or self.previous_response_id)


class ResponsesRequest(SwitchedRequest):
    SHAPE = shapes.Request
    HISTORY = "input"
    CAP_FIELDS = ("max_output_tokens",)
    NO_FORMAT: ClassVar[Json] = {"text": {"format": None}, **NO_OWN_FORMAT}

    def _read(self, body: Json, history: Any) -> None:
        items = _items(history)
        # Codex declares some tools in input items.
        tools = [tool for holder in (body, *items) for tool in _tools_of(holder)]
        updates = [item for item in items if item.get("type") == "configuration_update"]
        efforts = [effort for update in updates if (effort := dig(update, "reasoning", "effort"))]
        formats = [wanted for holder in (body, *updates) if (wanted := dig(holder, "text", "format"))]
        self.updated_effort = str(efforts[-1]) if efforts else None
        self._updates_format = any(dig(update, "text", "format") for update in updates)
        items = [item for item in items if item.get("type") != "configuration_update"]
        choice = body.get("tool_choice")
        self.has_tools = bool(tools) or bool(body.get("prompt"))  # A stored prompt can bring tools of its own.
        if choice != "none":
            self.tool_names = [
                name for tool in tools for each in tool.get("tools") or [tool] if (name := each.get("name"))
            ]
        if choice == "required" or (isinstance(choice, dict) and choice.get("mode") != "auto"):
            self.forced_tool = dig(choice, "name") if dig(choice, "type") in ("function", "custom") else ""
        for wanted in formats[-1:]:
            self._set_format(dig(wanted, "type"), dig(wanted, "schema"))
        self._read_own_formats()
        self.has_stop_strings = bool(body.get("stop"))
        self.job_calls = [call for item in since_user(items) if (call := call_of(item))]
        self.after_tool = bool(items) and _is_result(items[-1])
        self.last_round, self.previous_id = _last_round(items), body.get("previous_response_id")
        self.exemption = _exemption(body, items) or self.exemption

    def effort(self, level: str) -> Json:
        return {"reasoning": {"effort": level, "enabled": None, "max_tokens": None}}

    def continued(self, exchanges: Exchanges) -> Json:
        history = self._history()
        for said, answer in exchanges:
            assistant = {"type": "message", "role": "assistant", "content": [part_of("output_text", said)]}
            history = [*_items(history), assistant, _user(answer)]
        return dict(self.body) if history is None else {**self.body, "input": history}

    def thinking(self, exchanges: Exchanges, reasoning: str) -> Json:
        body = self.continued(exchanges)
        thought = {"type": "reasoning", "summary": [], "content": [part_of("reasoning_text", reasoning)]}
        return {**body, "input": [*_items(body.get("input")), thought]}

    def patched(self, retry: Json, patch: Json) -> Json:
        """What the history has set, only a later `configuration_update` changes."""
        update: Json = {}
        if self.updated_effort and (effort := dig(patch, "reasoning", "effort")):
            update, patch = {"reasoning": {"effort": effort}}, {**patch, "reasoning": retry.get("reasoning")}
        if self._updates_format and patch is self.NO_FORMAT:
            update["text"] = {"format": {"type": "text"}}
        if update:
            *earlier, last = items = _items(retry["input"])
            if last.get("type") == "configuration_update":  # Two in a row are refused.
                items, update = earlier, merge(last, update)
            retry = {**retry, "input": [*items, {"type": "configuration_update", **update}]}
        return merge(retry, patch)

    def instructed(self, lines: list[str]) -> Json:
        """The request with `lines` at the end of its instructions, which no later turn inherits."""
        instructions = "\n\n".join(filter(None, [self.body.get("instructions"), *lines]))
        return {**self.continued([]), "instructions": instructions}


def _items(given: str | list[Json] | None) -> list[Json]:
    return [_user(given)] if isinstance(given, str) else given or []


def _tools_of(holder: Json) -> list[Json]:
    tools: Json | list[Json] = holder.get("tools") or []
    return tools if isinstance(tools, list) else [*(tools.get("add") or ()), *(tools.get("replace") or ())]


def _exemption(body: Json, items: list[Json]) -> str | None:
    for field in ("background", "conversation"):
        if body.get(field):
            return field
    if body.get("generate") is False or dig(body, "prompt_cache_options", "prewarm"):
        return "prewarm"
    if any(item.get("type") == "compaction_trigger" for item in items):
        return "compaction"
    return "prefill" if items and items[-1].get("role") == "assistant" else None


def _last_round(items: list[Json]) -> list[Call] | None:
    calls: list[Call] = []
    answered: set[str | None] = set()  # The ids of the round's results, as long as their calls are not found.
    for item in reversed(items):
        if call := call_of(item):
            calls.append(call)
            answered -= {item.get("call_id"), None}
        elif calls and (_is_result(item) or item.get("role") == "user"):
            break
        elif _is_result(item):
            answered.add(item.get("call_id"))
        elif item.get("role") == "assistant" and not answered:
            break
    return None if answered else calls


def _user(text: str) -> Json:
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def _is_result(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")
