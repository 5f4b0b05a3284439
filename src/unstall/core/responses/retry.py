"""A Responses request, and the retries built from it."""

from unstall.core.codec import Json, dig
from unstall.core.reading import Call
from unstall.core.request import Request
from unstall.core.responses.items import part_of
from unstall.core.responses.read import call_of


class ResponsesRequest(Request):
    CAP_FIELDS = ("max_output_tokens",)

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        given = body.get("input") or []
        self._input: list[Json] = [_user(given)] if isinstance(given, str) else given
        # Codex declares some tools in input items.
        tools = [tool for holder in (body, *self._input) for tool in holder.get("tools") or ()]
        choice = body.get("tool_choice")
        self.has_tools = bool(tools) or bool(body.get("prompt"))  # A stored prompt can bring tools of its own.
        if choice != "none":
            self.tool_names = [
                name for tool in tools for each in tool.get("tools") or [tool] if (name := each.get("name"))
            ]
        if choice == "required" or (isinstance(choice, dict) and choice.get("mode") != "auto"):
            self.forced_tool = dig(choice, "name") if dig(choice, "type") in ("function", "custom") else ""
        self._set_format(dig(body, "text", "format", "type"), dig(body, "text", "format", "schema"))
        self.after_tool = bool(self._input) and _is_result(self._input[-1])
        self.last_round = self._last_round()

    def exemption(self) -> str | None:
        for field in ("background", "conversation"):
            if self.body.get(field):
                return field
        if self.body.get("generate") is False or dig(self.body, "prompt_cache_options", "prewarm"):
            return "prewarm"
        if any(item.get("type") == "compaction_trigger" for item in self._input):
            return "compaction"
        if self._input and self._input[-1].get("role") == "assistant":
            return "prefill"
        return super().exemption()

    def effort(self, level: str) -> Json:
        return {"reasoning": {"effort": level, "enabled": None, "max_tokens": None}}

    def continued(self, exchanges: list[tuple[str, str]]) -> Json:
        items = list(self._input)
        for said, answer in exchanges:
            items += [
                {"type": "message", "role": "assistant", "content": [part_of("output_text", said)]},
                _user(answer),
            ]
        return {**self.body, "input": items} if exchanges else dict(self.body)

    def instructed(self, lines: list[str]) -> Json:
        """The request with `lines` at the end of its instructions, which no later turn inherits."""
        return {**self.body, "instructions": "\n\n".join(filter(None, [self.body.get("instructions"), *lines]))}

    def _last_round(self) -> list[Call] | None:
        calls: list[Call] = []
        answered = False
        for item in reversed(self._input):
            if call := call_of(item):
                calls.append(call)
            elif calls and (_is_result(item) or item.get("role") == "user"):
                break
            elif _is_result(item):
                answered = True
            elif item.get("role") == "assistant" and not answered:
                break
        return None if answered and not calls else calls


def _user(text: str) -> Json:
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def _is_result(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")
