"""A Chat Completions request, and the retries built from it."""

from copy import copy
from typing import Any, ClassVar, Self

from unstall.apis.chat import shapes
from unstall.apis.chat.read import call_of
from unstall.apis.switches import NO_OWN_FORMAT, SwitchedRequest
from unstall.core.refusals import Subject
from unstall.core.request import Exchanges, since_user
from unstall.wire.json import Json, dig


class ChatRequest(SwitchedRequest):
    SHAPE = shapes.Request
    HISTORY = "messages"
    CAP_FIELDS = ("max_completion_tokens", "max_tokens")
    NO_FORMAT: ClassVar[Json] = {"response_format": None, **NO_OWN_FORMAT}
    # How vLLM and SGLang are told to continue the last message.
    INLINE_PREFILL: ClassVar[Json] = {"continue_final_message": True, "add_generation_prompt": False}

    def _read(self, body: Json, history: Any) -> None:
        messages: list[Json] = history
        tools = body.get("tools") or [{"function": function} for function in body.get("functions") or ()]
        choice = body.get("tool_choice") or body.get("function_call")
        self.has_tools = bool(tools)
        if choice != "none":
            self.tool_names = [name for tool in tools if (name := _name(tool))]
        if choice in ("required", "any") or dig(choice, "allowed_tools", "mode") == "required":
            self.forced_tool = ""
        else:
            self.forced_tool = _name(choice) or dig(choice, "name")
        wanted = body.get("response_format")
        self._set_format(dig(wanted, "type"), dig(wanted, "json_schema", "schema"))
        self._read_own_formats()
        self.has_stop_strings = bool(body.get("stop"))
        if body.get("stream") and not dig(body, "stream_options", "include_usage"):
            self.usage_patch = {"stream_options": {"include_usage": True}}

        said = [message for message in messages if message.get("role") == "assistant"]
        last = said[-1] if said else {}
        calls = last.get("tool_calls") or ([{"function": last["function_call"]}] if last.get("function_call") else [])
        self.last_round = [call_of(call) for call in calls]
        self.job_calls = [call_of(call) for each in since_user(messages) for call in each.get("tool_calls") or ()]
        self.after_tool = messages[-1].get("role") in ("tool", "function")
        # DeepSeek and Moonshot demand the field on every assistant message; Groq and Mistral refuse it.
        self._wants_reasoning_content = any("reasoning_content" in message for message in said)
        if body.get("n") not in (None, 1):
            self.exemption = "several_choices"
        elif messages[-1].get("role") == "assistant":
            self.exemption = "prefill"

    def effort(self, level: str) -> Json:
        # OpenRouter's form, when the client uses it: a request with both is refused.
        if isinstance(self.body.get("reasoning"), dict):
            return {"reasoning": {"effort": level, "enabled": None, "max_tokens": None}, "reasoning_effort": None}
        return {"reasoning_effort": level}

    def continued(self, exchanges: Exchanges) -> Json:
        messages = self._history()
        for said, answer in exchanges:
            messages += [self._assistant(said), {"role": "user", "content": answer}]
        return {**self.body, "messages": messages}

    def thinking(self, exchanges: Exchanges, reasoning: str) -> Json:
        body = self.continued(exchanges)
        body["messages"].append({"role": "assistant", "content": "", "reasoning_content": reasoning})
        return body

    def prefilled(self, exchanges: Exchanges, reasoning: str, *, plain: bool) -> Json:
        body = self.continued(exchanges)
        # DeepSeek and Mistral know `prefix`; Moonshot and DashScope know `partial`, which a strict upstream refuses.
        flags = {"prefix": True} if plain else {"prefix": True, "partial": True}
        body["messages"].append(self._assistant(f"<think>\n{reasoning}\n</think>\n\n") | flags)
        return body

    def adapted(self, refusal: set[Subject]) -> Self | None:
        if self._wants_reasoning_content or "reasoning_content" not in refusal:
            return None
        adapted = copy(self)
        adapted._wants_reasoning_content = True
        return adapted

    def _assistant(self, text: str) -> Json:
        message = {"role": "assistant", "content": text}
        return {**message, "reasoning_content": ""} if self._wants_reasoning_content else message


def _name(tool: object) -> str | None:
    name: str | None = dig(tool, "function", "name") or dig(tool, "custom", "name")
    return name
