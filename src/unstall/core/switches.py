"""How to ask for less thinking. Each upstream has its own switch; the request shows which one the client knows."""

from typing import NamedTuple

from unstall.core.request import Request
from unstall.wire.json import Json, dig, merge


class Switch(NamedTuple):
    name: str
    path: tuple[str, ...]  # A request that has a value here uses this switch.
    off: Json


SWITCHES = (
    # llama.cpp, vLLM and SGLang hand these to the chat template.
    Switch(
        "chat_template_kwargs.enable_thinking",
        ("chat_template_kwargs", "enable_thinking"),
        {"chat_template_kwargs": {"enable_thinking": False}},
    ),
    Switch(
        "chat_template_kwargs.thinking",
        ("chat_template_kwargs", "thinking"),
        {"chat_template_kwargs": {"thinking": False}},
    ),
    # DashScope
    Switch("enable_thinking", ("enable_thinking",), {"enable_thinking": False, "thinking_budget": None}),
    # DeepSeek, Moonshot, and Anthropic behind a gateway, which refuses any other key beside `disabled`
    Switch(
        "thinking.type",
        ("thinking", "type"),
        {"thinking": {"type": "disabled", "budget_tokens": None, "display": None}},
    ),
    # OpenRouter
    Switch(
        "reasoning.enabled",
        ("reasoning", "enabled"),
        {"reasoning": {"enabled": False, "effort": None, "max_tokens": None}},
    ),
    # Gemini
    Switch(
        "google.thinking_config",
        ("extra_body", "google", "thinking_config"),
        {"extra_body": {"google": {"thinking_config": {"thinking_budget": 0, "thinking_level": None}}}},
    ),
)

# Gemini refuses an effort beside its own switch.
_NO_THINKING_CONFIG: Json = {"extra_body": {"google": {"thinking_config": None}}}


def thinking_off(request: Request) -> list[Json]:
    """Patches that turn thinking off or down, the likeliest first."""
    used = [switch.off for switch in SWITCHES if dig(request.body, *switch.path) is not None]
    efforts = [_effort(request, "none"), *thinking_low(request)]
    if not used:
        return efforts
    # An effort left in the request would turn thinking back on in vLLM, and DeepSeek would refuse the pair.
    own: Json = {"reasoning_effort": None}
    if dig(request.body, "reasoning", "effort"):
        own["reasoning"] = {"effort": None}
    for patch in used:
        own |= {key: {**own[key], **value} if key in own else value for key, value in patch.items()}
    return [own, *efforts]


def thinking_low(request: Request) -> list[Json]:
    """The patch for effort `low`, unless the request thinks no more than that already."""
    patch = _effort(request, "low")
    effort = request.body.get("reasoning_effort") or dig(request.body, "reasoning", "effort")
    return [] if effort in ("none", "minimal") or merge(request.body, patch) == request.body else [patch]


def _effort(request: Request, level: str) -> Json:
    conflict = _NO_THINKING_CONFIG if dig(request.body, "extra_body", "google", "thinking_config") else {}
    return request.effort(level) | conflict
