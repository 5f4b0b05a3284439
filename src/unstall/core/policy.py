"""The recovery settings: those that a `[models."glob"]` table can override."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from unstall.core.values import Count, Globs, Patch, Prose, Seconds, Word, listed, word

Step = Literal["resend", "nudge", "think_less", "draft", "prefill", "resume", "raise_cap", "fallback"]
Steps = Annotated[tuple[Annotated[Step, BeforeValidator(word)], ...], BeforeValidator(listed)]
Cause = Literal["stop", "cap", "loop", "cut", "empty"]
Mode = Literal["recover", "observe", "off"]

_CODEX_POLLING = ("write_stdin", "wait", "wait_agent", "wait_for_environment", "list_agents", "sleep", "curr_time")
_CODEX_READING = ("read_file", "list_dir", "grep_files", "view_image", "get_goal", "get_context_remaining")
_CODEX_MCP = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")
_PI_AND_OPENCODE = ("read", "grep", "find", "ls", "glob", "list", "todoread", "lsp", "skill", "websearch")


def _auto_or_boolean(value: object) -> object:
    try:
        return "auto" if word(value) == "auto" else TypeAdapter(bool).validate_python(word(value))
    except ValueError:
        raise ValueError("should be true, false or auto") from None


class Policy(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    mode: Annotated[Mode, BeforeValidator(word)] = Field(
        "recover", description="recover; observe, which counts stalls and changes nothing; or off, which only relays"
    )
    stream_mode: Annotated[Literal["auto", "tee", "buffer"], BeforeValidator(word)] = Field(
        "auto", description="tee streams reasoning live; buffer holds it back; auto tees all but stored turns"
    )
    max_retries: Count = Field(2, ge=0, le=5, description="further generations for one request, 0 to 5")
    recovery_timeout: Seconds = Field(300, gt=0, description="seconds from the stall until a retry must commit")
    steps_after_stop: Steps | None = Field(None, description="the ladder after a silent stop")
    steps_after_cap: Steps | None = Field(None, description="the ladder after a spent cap")
    steps_after_loop: Steps | None = Field(None, description="the ladder after reasoning that repeats itself")
    steps_after_cut: Steps | None = Field(None, description="the ladder after the upstream broke off in mid-thought")
    steps_after_empty: Steps | None = Field(None, description="the ladder after a reply with nothing at all")
    idle_timeout: Seconds = Field(120, gt=0, description="seconds of silence in mid-thought that count as a cut")
    retry_budget: Count = Field(20, ge=0, description="failed retries that a key may run up on a model; 0 is no limit")
    nudge: Prose | None = Field(None, description="the text of the nudge")
    carry_chars: Count = Field(32_000, ge=0, description="the most reasoning to carry into a retry; 0 carries none")
    carry_in: Annotated[Literal["assistant", "user"], BeforeValidator(word)] = Field(
        "assistant", description="which added message holds the reasoning: assistant or user"
    )
    stored_nudge: Annotated[Literal["instructions", "input"], BeforeValidator(word)] = Field(
        "instructions", description="where a stored turn's nudge goes: instructions, or input, where it stays"
    )
    thinking_off: Patch | None = Field(None, description="a JSON merge patch that turns thinking off")
    fallback_model: Word | None = Field(None, description="the model for the last retry, or for the step fallback")
    recover_empty: Annotated[bool | Literal["auto"], BeforeValidator(_auto_or_boolean)] = Field(
        "auto",
        description="recover a reply with nothing at all: true, false, or auto, which does with tools or a format",
    )
    silent_after_tools: Globs = Field((), description="tools after which silence is the intended reply")
    repeatable_tools: Globs = Field(
        (*_CODEX_POLLING, *_CODEX_READING, *_CODEX_MCP, *_PI_AND_OPENCODE),
        description="tools that a retry may call again unchanged",
    )
    on_exhausted: Annotated[Literal["pass", "error"], BeforeValidator(word)] = Field(
        "pass", description="when recovery fails: pass the empty turn, or fail it with an error"
    )

    def custom_ladder(self, cause: Cause) -> tuple[Step, ...] | None:
        """The ladder that is set for this cause. An empty one turns its recovery off."""
        ladder: tuple[Step, ...] | None = getattr(self, f"steps_after_{cause}")
        return ladder

    def also_silent_after(self, tools: str) -> Policy:
        """With the tools that a request's `x-unstall-silent-after` header lists."""
        return self.model_copy(update={"silent_after_tools": (*self.silent_after_tools, *listed(tools))})


def matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)
