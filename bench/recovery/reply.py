"""A reply, whatever API it came by, and the stalls that can be made of one."""

import copy
import json
import re
from dataclasses import dataclass, field

from bench.recovery.tasks import Json

_THINK_BLOCK = re.compile(r"\A\s*<(think|thinking|thought)>(.*?)(</\1>|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    """Each has `name` and `arguments`, the latter as text."""
    finish: str = "stop"
    """`stop`, after calls too; `length`; `error`; or the upstream's own word."""
    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def is_stall(self) -> bool:
        thought = bool(self.reasoning or self.reasoning_tokens)
        return not (self.text or self.calls) and (self.finish == "length" or (self.finish == "stop" and thought))

    def tidied(self) -> Reply:
        """With a leading think block moved from the text to the reasoning."""
        if block := _THINK_BLOCK.match(self.text):
            return copy.replace(self, text=self.text[block.end() :].strip(), reasoning=self.reasoning + block[2])
        return copy.replace(self, text=self.text.strip())

    def cut_at(self, cap: int) -> Reply | None:
        """The stall that this generation would have been under a lower cap, if any."""
        if self.is_stall and self.output_tokens <= cap:
            return self
        thought = self._thought_tokens()
        return self.spent(cap, cap / thought) if thought >= cap else None

    def spent(self, cap: int, share: float) -> Reply:
        """A stall in which the cap ran out after this share of the reasoning."""
        kept = self.reasoning[: round(share * len(self.reasoning))].rsplit(" ", 1)[0]
        return Reply(reasoning=kept, finish="length", input_tokens=self.input_tokens, output_tokens=cap)

    def stopped(self, cap: int) -> Reply:
        """A stall in which the model stopped after all its reasoning. Its usage must not look like a spent cap."""
        tokens = min(self._thought_tokens(), cap - 10)
        return Reply(reasoning=self.reasoning, input_tokens=self.input_tokens, output_tokens=tokens)

    def with_hidden_reasoning(self) -> Reply:
        """As a hosted API sends it: the reasoning shows only in the usage."""
        return copy.replace(self, reasoning="", reasoning_tokens=self._thought_tokens())

    def with_clean_stop(self) -> Reply:
        """As a server with a cap of its own sends it: nothing says that the cap was spent."""
        return copy.replace(self, finish="stop") if self.finish == "length" else self

    def _thought_tokens(self) -> int:
        """As reported, or else estimated by the reasoning's share of the characters."""
        written = len(self.reasoning) + len(self.text) + sum(len(json.dumps(call)) for call in self.calls)
        return self.reasoning_tokens or self.output_tokens * len(self.reasoning) // max(written, 1)
