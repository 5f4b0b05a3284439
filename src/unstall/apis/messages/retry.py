"""A Messages request, and the retries built from it. They only append, which keeps the prompt cache and signatures."""

from copy import copy
from itertools import takewhile
from typing import Any, ClassVar, Self

from unstall.apis.messages import shapes
from unstall.apis.messages.blocks import is_signed
from unstall.apis.messages.read import MessagesReader
from unstall.core.reader import Call, Reader
from unstall.core.refusals import Subject
from unstall.core.request import Exchanges, Request, Summary
from unstall.core.servers import SERVERS
from unstall.wire.json import Json, dig, merge

# The upstream keeps something under the reply's id, or a token that is good for one reply.
_STATEFUL = ("thread", "resumption", "compaction", "fallback_credit_token")
_LOW: Json = {"output_config": {"effort": "low"}}


class MessagesSummary(Summary):
    thread: Any = None
    resumption: Any = None
    compaction: Any = None
    fallback_credit_token: Any = None

    @property
    def may_be_retried(self) -> bool:
        return not any(_is_on(getattr(self, field)) for field in _STATEFUL)


class MessagesRequest(Request):
    SHAPE = shapes.Request
    HISTORY = "messages"
    CAP_FIELDS = ("max_tokens",)
    NO_FORMAT: ClassVar[Json] = {"output_config": {"format": None}, "output_format": None}
    RESENDS_EMPTY = False  # Claude answers the same again. A new user message is what helps.

    # What attempt 1 has shown, from `after` on.
    _signed: tuple[Json, ...] = ()  # Its thinking, which is carried as it is.
    _signs = False
    _may_be_llama_cpp = False

    def _read(self, body: Json, history: Any) -> None:
        tools = [*(body.get("tools") or ()), *_added_tools(history)]
        choice = body.get("tool_choice") or {}
        self.has_tools = bool(tools or body.get("mcp_servers"))
        if choice.get("type") != "none":
            self.tool_names = [name for tool in tools if isinstance(name := tool.get("name"), str)]
        self.forced_tool = {"any": "", "tool": choice.get("name")}.get(choice.get("type") or "")
        wanted = dig(body, "output_config", "format") or body.get("output_format")
        self._set_format(dig(wanted, "type"), dig(wanted, "schema"))
        self.has_stop_strings = bool(body.get("stop_sequences"))

        messages = [message for message in history if message["role"] != "system"]
        job = takewhile(lambda each: each["role"] != "user" or _blocks(each, "tool_result"), reversed(messages))
        said = [message for message in messages if message["role"] == "assistant"]
        self.job_calls = [call for message in reversed([*job]) for call in _calls(message)]
        self.last_round = _calls(said[-1]) if said else []
        self.after_tool = bool(messages and _blocks(messages[-1], "tool_result"))
        self._history_is_signed = bool(said) and any(map(is_signed, _blocks(said[-1])))
        efforts = [effort for message in history if (effort := dig(message, "output_config", "effort"))]
        self._message_effort = efforts[-1] if efforts else None  # It outranks the top level.
        if messages and messages[-1]["role"] == "assistant":
            self.exemption = "prefill"
        self.exemption = next((field for field in _STATEFUL if _is_on(body.get(field))), self.exemption)

    def may_cut_short(self, first: Reader) -> bool:
        """A signature comes last. Without it, the block would fail every later turn of the conversation."""
        assert isinstance(first, MessagesReader)
        return not ((first.signs or self._history_is_signed) and first.is_in_mid_thought)

    def after(self, first: Reader, carries: bool) -> Self:
        assert isinstance(first, MessagesReader)
        request, thinking = copy(self), first.thinking.values()
        request._signs = first.signs
        request._may_be_llama_cpp = not (first.signs or any(block.signature for block in thinking))
        if carries and all(block.is_signed for block in thinking) and not first.loops():
            request._signed = tuple(block.whole() for block in thinking)
        return request

    def adapted(self, refusal: set[Subject]) -> Self | None:
        if not (self._signed and refusal & {"signature", "context"}):
            return None
        request = copy(self)
        request._signed = ()
        return request

    def thinking_off(self) -> list[Json]:
        off, low = self._switched("disabled"), self.thinking_low()
        if self._signs:  # The newer models refuse `disabled`, and Sonnet has another word for it.
            return [*low, off, self._switched("between_tools")]
        if self._may_be_llama_cpp:  # It ignores `disabled`.
            return [off | {"chat_template_kwargs": {"enable_thinking": False}}, off, *low]
        return [off, *low]

    def thinking_low(self) -> list[Json]:
        effort = self._message_effort or dig(self.body, "output_config", "effort")
        return [] if effort in ("none", "low") else [_LOW]

    def continued(self, exchanges: Exchanges) -> Json:
        messages = self._history()
        expiring = _expiring_instructions(messages)
        for number, (said, answer) in enumerate(exchanges):
            content = [*(() if number else self._signed), {"type": "text", "text": said}]
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": answer}]
        return {**self.body, "messages": messages + expiring if exchanges else messages}

    def thinking(self, exchanges: Exchanges, reasoning: str) -> Json:
        body = self.continued(exchanges)
        thought = {"type": "thinking", "thinking": reasoning, "signature": ""}
        body["messages"].append({"role": "assistant", "content": [thought]})
        return body

    def patched(self, retry: Json, patch: Json) -> Json:
        if patch == _LOW and self._message_effort:  # Set there again, it also keeps the prompt cache.
            messages = retry["messages"]
            nudge = max(place for place, message in enumerate(messages) if message["role"] == "user")
            effort = {"role": "system", "content": [], **_LOW}
            return {**retry, "messages": [*messages[:nudge], effort, *messages[nudge:]]}
        if any(patch in (server.resume, server.prefill) for server in SERVERS):
            patch = {"extra_params": patch}  # Where llama.cpp takes its own fields on this API.
        retry = merge(retry, patch)
        return merge(retry, {"output_config": None}) if retry.get("output_config") == {} else retry

    def _switched(self, kind: str) -> Json:
        """The patch to this kind of thinking, without the settings that Claude refuses beside it."""
        patch: Json = {"thinking": dict.fromkeys(self.body.get("thinking") or ()) | {"type": kind}}
        if dig(self.body, "output_config", "effort"):
            patch["output_config"] = {"effort": None}
        if isinstance(edits := dig(self.body, "context_management", "edits"), list):
            kept = [edit for edit in edits if not str(dig(edit, "type")).startswith("clear_thinking")]
            patch["context_management"] = {"edits": kept} if kept else None
        return patch


def _is_on(setting: Any) -> bool:
    return setting is not None and dig(setting, "type") != "disabled"


def _blocks(message: Json, kind: str | None = None) -> list[Json]:
    content = message.get("content", "")
    listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [block for block in listed if kind in (None, block.get("type"))]


def _calls(message: Json) -> list[Call]:
    return [Call.of(block.get("name"), block.get("input")) for block in _blocks(message, "tool_use")]


def _added_tools(history: list[Json]) -> list[Json]:
    """Those that a system message defines in mid-conversation."""
    added = (block for message in history if message["role"] == "system" for block in _blocks(message))
    return [tool for block in added if isinstance(tool := dig(block, "tool", "definition"), dict)]


def _expiring_instructions(history: list[Json]) -> list[Json]:
    """The closing system messages that the model stops seeing at the next user message, which the nudge is."""
    closing = [*takewhile(lambda message: message["role"] == "system", reversed(history))][::-1]
    return [
        {**message, "content": [merge(block, {"cache_control": None}) for block in _blocks(message, "text")]}
        for message in closing
        if message.get("clear_at") == "next_user_message" and _blocks(message, "text")
    ]
