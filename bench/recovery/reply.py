"""Reading a chat completion, and making it look like another upstream's.

None of this uses the proxy's own reader: a fault there must not hide itself by also grading the result.
"""

import copy
import re

from bench.recovery.tasks import Json

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "reasoning_items")
_THINK_BLOCK = re.compile(r"\A\s*<(think|thinking|thought)>.*?(</\1>|\Z)", re.DOTALL)


def text_of(reply: Json) -> str:
    """What a user would see."""
    content = reply["choices"][0]["message"].get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
    return _THINK_BLOCK.sub("", content).strip()


def calls_of(reply: Json) -> list[Json]:
    return [call.get("function") or {} for call in reply["choices"][0]["message"].get("tool_calls") or []]


def output_tokens(reply: Json) -> int:
    return int((reply.get("usage") or {}).get("completion_tokens") or 0)


def input_tokens(reply: Json) -> int:
    return int((reply.get("usage") or {}).get("prompt_tokens") or 0)


def finish_of(reply: Json) -> str | None:
    finish: str | None = reply["choices"][0].get("finish_reason")
    return finish


def is_stall(reply: Json) -> bool:
    """Nothing visible, and either a spent cap or a clean stop after some output that must have been thought."""
    message = reply["choices"][0]["message"]
    if text_of(reply) or calls_of(reply) or message.get("refusal"):
        return False
    details = (reply.get("usage") or {}).get("completion_tokens_details") or {}
    thought = (
        any(message.get(field) for field in _REASONING_FIELDS)
        or details.get("reasoning_tokens")
        or str(message.get("content") or "").strip()
    )
    return finish_of(reply) == "length" or (finish_of(reply) == "stop" and bool(thought))


def with_hidden_reasoning(reply: Json) -> Json:
    """As a hosted API sends it: the reasoning shows only in the usage."""
    hidden = copy.deepcopy(reply)
    message = hidden["choices"][0]["message"]
    for field in _REASONING_FIELDS:
        message.pop(field, None)
    message["content"] = text_of(reply)
    if is_stall(reply) and hidden.get("usage"):
        hidden["usage"]["completion_tokens_details"] = {"reasoning_tokens": output_tokens(reply)}
    return hidden


def with_clean_stop(reply: Json) -> Json:
    """As a server with a cap of its own sends it: nothing says that the cap was spent."""
    clean = copy.deepcopy(reply)
    if finish_of(clean) == "length":
        clean["choices"][0]["finish_reason"] = "stop"
    return clean
