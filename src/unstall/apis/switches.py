"""What upstreams add to OpenAI's APIs: switches for thinking, and fields for a format.

Each upstream has its own switch. The request shows which one the client knows.
"""

from abc import abstractmethod
from typing import NamedTuple

from unstall.core.request import Request
from unstall.core.schema import NOT_JSON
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

# Servers' own fields for a format, and whether that is JSON.
_OWN_FORMATS: dict[tuple[str, ...], bool] = {
    **{("structured_outputs", kind): "json" in kind for kind in ("json", "json_object", "regex", "choice", "grammar")},
    **{(f"guided_{kind}",): kind == "json" for kind in ("json", "regex", "choice", "grammar")},  # vLLM, as above
    **{(field,): field == "json_schema" for field in ("json_schema", "regex", "ebnf", "grammar")},  # SGLang, llama.cpp
}
NO_OWN_FORMAT: Json = {path[0]: None for path in _OWN_FORMATS}

# Gemini refuses an effort beside its own switch.
_NO_THINKING_CONFIG: Json = {"extra_body": {"google": {"thinking_config": None}}}


class SwitchedRequest(Request):
    """A request to Chat Completions or Responses, which upstreams extend in the same ways."""

    updated_effort: str | None = None  # Set in the history, where it outranks the top level.

    @abstractmethod
    def effort(self, level: str) -> Json:
        """The patch that sets the reasoning effort."""

    def thinking_off(self) -> list[Json]:
        used = [switch.off for switch in SWITCHES if dig(self.body, *switch.path) is not None]
        efforts = [self._effort("none"), *self.thinking_low()]
        if not used:
            return efforts
        # An effort left in the request would turn thinking back on in vLLM, and DeepSeek would refuse the pair.
        own: Json = {"reasoning_effort": None}
        if dig(self.body, "reasoning", "effort"):
            own["reasoning"] = {"effort": None}
        for patch in used:
            own |= {key: {**own[key], **value} if key in own else value for key, value in patch.items()}
        return [own, *efforts]

    def thinking_low(self) -> list[Json]:
        patch = self._effort("low")
        if self.updated_effort:
            return [] if self.updated_effort in ("none", "minimal", "low") else [patch]
        effort = self.body.get("reasoning_effort") or dig(self.body, "reasoning", "effort")
        return [] if effort in ("none", "minimal") or merge(self.body, patch) == self.body else [patch]

    def _effort(self, level: str) -> Json:
        conflict = _NO_THINKING_CONFIG if dig(self.body, "extra_body", "google", "thinking_config") else {}
        return self.effort(level) | conflict

    def _read_own_formats(self) -> None:
        for path, is_json in _OWN_FORMATS.items():
            if wanted := dig(self.body, *path):
                self.schema = (wanted if isinstance(wanted, dict) else {}) if is_json else NOT_JSON
