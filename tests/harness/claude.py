"""The rules that Claude holds a Messages request to, and thinking that is signed over the conversation before it."""

import hashlib
import json

from tests.harness.upstream import json_reply
from tests.harness.wires import Messages

THINKING = ("thinking", "redacted_thinking")


def error(message, status=400, kind="invalid_request_error"):
    return json_reply({"type": "error", "error": {"type": kind, "message": message}}, status)


def signed_reply(body, reasoning="", text="", *, calls=(), cut=False, hidden=False, **options):
    """The reply to `body`. With `hidden`, the thinking is signed but empty."""
    wire, shown = Messages(bool(body.get("stream"))), "" if hidden else reasoning
    signature = _signature(body, body["messages"], [], shown)
    content = [{"type": "thinking", "thinking": shown, "signature": signature}] * bool(reasoning)
    content += [{"type": "text", "text": text}] * bool(text) + wire.calls(calls, signature[:12])
    reason = "max_tokens" if cut else "tool_use" if calls else "end_turn"
    return wire.reply_of(content, reason, **{"id": f"msg_{signature[:20]}", "model": body["model"], **options})


def complaint(body):
    """Why Claude would refuse this request, or None."""
    messages = body["messages"]
    if [message for message in messages if message["role"] != "system"][-1]["role"] == "assistant":
        return "This model does not support assistant message prefill."
    if unknown := {"cache", "chat_template_kwargs", "extra_params"} & set(body):
        return f"{unknown.pop()}: Extra inputs are not permitted"
    if json.dumps(body).count('"cache_control"') > 4:
        return "A maximum of 4 blocks with cache_control may be provided."
    if body.get("thinking", {}).get("type") == "disabled":
        if len(body["thinking"]) > 1:
            return "thinking.disabled: Extra inputs are not permitted"
        if "clear_thinking" in json.dumps(body.get("context_management")):
            return "clear_thinking requires thinking to be enabled"
    calls, results = (
        [block[key] for message in messages for block in _blocks(message) if block["type"] == kind]
        for kind, key in (("tool_use", "id"), ("tool_result", "tool_use_id"))
    )
    if calls != results:
        return f"The tool_use ids {calls} do not match the tool_result ids {results}."
    return next(filter(None, (_message_complaint(body, place) for place in range(len(messages)))), None)


def _message_complaint(body, place):
    messages = body["messages"]
    role, blocks = messages[place]["role"], _blocks(messages[place])
    if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
        return f"messages.{place}: text content blocks must contain non-whitespace text"
    if role == "system" and blocks and [each["role"] for each in messages[place + 1 : place + 2]] == ["user"]:
        return f"messages.{place}: a system message with text cannot come just before a user message"
    if role != "system" and not blocks:
        return f"messages.{place}: all messages must have non-empty content"
    if blocks and blocks[-1]["type"] in THINKING:
        return f"messages.{place}: The final block in an assistant message cannot be `thinking`."
    for at, block in enumerate(blocks):
        right = block["type"] == "thinking" and _signature(body, messages[:place], blocks[:at], block["thinking"])
        if right and block.get("signature") != right:
            return f"messages.{place}.content.{at}: Invalid `signature` in `thinking` block"
    return None


def _signature(body, messages, blocks, thinking):
    """It covers the system prompt, the tools and all earlier content, but not how a client marks or spells them."""
    system = [block for block in _blocks({"content": body.get("system") or []}) if "billing" not in block["text"][:30]]
    said = [(message["role"], _essence(block)) for message in messages for block in _blocks(message)]
    covered = [[*map(_essence, system)], [tool["name"] for tool in body.get("tools", ())], said]
    return hashlib.sha512(json.dumps([*covered, [*map(_essence, blocks)], thinking]).encode()).hexdigest() * 2


def _essence(block):
    return [block.get(key) for key in ("type", "text", "thinking", "signature", "id", "name", "tool_use_id")]


def _blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
