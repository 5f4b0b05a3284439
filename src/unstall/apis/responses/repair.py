"""The replay repair: a stall leaves a reasoning item that nothing follows, and OpenAI refuses to take that back."""

import re

from unstall.apis.responses import shapes
from unstall.wire.json import Json, checked, dig, dumps, loads

_COMPLAINT = re.compile(r"reasoning\W* was provided without its required following item")


def repaired(request: bytes, error: bytes) -> bytes | None:
    """The request without the reasoning items that `error` is about; None when it is about something else."""
    message = dig(loads(error), "error", "message")
    if not isinstance(message, str) or not _COMPLAINT.search(message):
        return None
    body = checked(loads(request), shapes.Request)
    items: list[Json] = body["input"] if isinstance(body.get("input"), list) else []
    named = set(re.findall(r"[\w-]+", message))
    thoughts = {at for at, item in enumerate(items) if item.get("type") == "reasoning" or _refers_to_reasoning(item)}
    orphans = {at for at in thoughts if at + 1 in thoughts or at + 1 == len(items) or not _is_output(items[at + 1])}
    if any(items[at].get("id") in named for at in thoughts - orphans):
        # What follows it is another attempt's output. The upstream names only the first such item, so all go, which
        # also makes this repair the last. With them go the ids of what followed, which would demand them back.
        orphans = thoughts
        items = [_without_id(item) if _is_output(item) else item for item in items]
    kept = [item for at, item in enumerate(items) if at not in orphans]
    return dumps({**body, "input": kept}) if orphans else None


def _refers_to_reasoning(item: Json) -> bool:
    return item.get("type") == "item_reference" and str(item.get("id")).startswith("rs_")


def _is_output(item: Json) -> bool:
    return item.get("role") == "assistant" or str(item.get("type")).endswith(("_call", "item_reference"))


def _without_id(item: Json) -> Json:
    if item.get("role") == "assistant" or item.get("type") in ("function_call", "custom_tool_call"):
        return {key: value for key, value in item.items() if key != "id"}
    return item
