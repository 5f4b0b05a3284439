"""What an upstream's error is about, and so whether it is worth asking again."""

import re
from collections.abc import Iterator
from typing import Literal

from unstall.wire.json import UNREADABLE, Json, dig, loads

Subject = Literal["reasoning_content", "context", "patch", "prefill", "temperature", "instructions", "signature"]

_FINAL_LABEL = re.compile(
    r"filter|policy|safety|moderation|guardrail|inspection|invalid_prompt|budget|quota|billing", re.IGNORECASE
)
_FINAL_WORDS = (
    "ContentPolicyViolation",  # LiteLLM
    "Content Exists Risk",  # DeepSeek
    "contentFilter",  # Z.ai
)
_CONTEXT_FULL = re.compile(
    r"context.(length|window|size)|too (long|large|many tokens)"
    r"|input token count|too many input tokens",  # Gemini, Bedrock
    re.IGNORECASE,
)
_UNKNOWN_FIELD = re.compile(
    r"extra.(inputs|fields|forbidden)|additional.?propert"
    r"|(unknown|unrecognized|unsupported|unexpected).?(request )?(field|param|argument|key|name|value)",
    re.IGNORECASE,
)
_THINKING = re.compile(r"think|reasoning|effort", re.IGNORECASE)
# llama.cpp blames its samplers or grammar when it cannot apply a format after a prefill.
_PREFILL = re.compile(r"prefill|prefix|partial|assistant|(last|final).message|sampler|grammar", re.IGNORECASE)
_ABOUT_THE_REQUEST = re.compile(r"\b4\d\d\b|invalid|bad.?request|rate.?limit|auth|permission", re.IGNORECASE)
_SERVER_STATUS = re.compile(r"\b5\d\d\b")
_SERVER_FAULT = re.compile(
    r"overload|server.?error|internal.(server|error)|api_error|unavailable|timed?.?out", re.IGNORECASE
)


def subjects(body: bytes, patch: Json, model: str) -> set[Subject]:
    """What the error may be about, for a retry that had `patch`. Empty when it is nothing that we could change."""
    try:
        reply = loads(body)
    except UNREADABLE:
        reply = body.decode(errors="replace")
    error = reply["error"] if isinstance(dig(reply, "error"), dict) else reply
    if _is_final(error) or any(words in str(reply) for words in _FINAL_WORDS):
        return set()
    # Gateways quote the model's name, which can have "thinking" in it.
    said = re.sub(rf"(?<!\w){re.escape(model)}(?!\w)", "", str(error)) if model else str(error)
    fields = " ".join(_keys(patch))
    unknown = _UNKNOWN_FIELD.search(said)
    found: dict[Subject, object] = {
        "reasoning_content": "reasoning_content" in said,
        "context": _CONTEXT_FULL.search(said),
        "patch": unknown
        or any(key in said for key in fields.split())
        or (_THINKING.search(fields) and _THINKING.search(said)),
        "temperature": "temperature" in said and _THINKING.search(fields),  # Moonshot fixes it by whether it thinks.
        "instructions": "instructions" in said,  # xAI refuses them beside a `previous_response_id`.
        "signature": "signature" in said and "thinking" in said,
        "prefill": unknown or _PREFILL.search(said),
    }
    return {subject for subject, named in found.items() if named}


def is_transient(error: object) -> bool:
    """Whether an error in a stream is an overload or the server's own fault, and not about the request."""
    labels = str([dig(error, key) for key in ("type", "code", "status", "status_code")])
    said = str(error)  # Gateways label a filter or a quota as their own fault, so every word counts.
    final = _is_final(error) or _FINAL_LABEL.search(said) or any(words in said for words in _FINAL_WORDS)
    refused = final or _ABOUT_THE_REQUEST.search(labels) or _CONTEXT_FULL.search(said)
    return not refused and bool(_SERVER_STATUS.search(labels) or _SERVER_FAULT.search(said))


def _keys(patch: Json) -> Iterator[str]:
    """The fields that a patch sets. Every error has a `type` of its own."""
    for key, value in patch.items():
        if value is not None and key != "type":
            yield key
        if isinstance(value, dict):
            yield from _keys(value)


def _is_final(error: object) -> bool:
    """Whether a filter, a policy or a budget refused the retry, so that asking in another way would evade it."""
    # LiteLLM's own code is the status. It moves the upstream's code, or a guardrail's name.
    moved = dig(error, "provider_specific_fields")
    labels = (dig(error, "type"), *(dig(each, "code") for each in (error, dig(error, "innererror"), moved)))
    return bool(_FINAL_LABEL.search(str(labels)) or dig(moved, "guardrail_name"))
