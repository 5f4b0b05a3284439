"""Takes the tools that an upstream would run itself out of a request, so that replaying it can do nothing twice."""

import re
from typing import Any

from unstall.config.errors import UsageError
from unstall.wire.json import Json, dig

# The kinds of tool that a client runs. One that we do not know is taken for the upstream's.
_CLIENTS = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer.*|tool_search.*"  # OpenAI
    r"|(bash|text_editor|memory)_\d+"  # Anthropic
)
_FIELDS = (
    "mcp_servers",  # Anthropic
    "web_search_options",  # OpenAI
    "plugins",  # OpenRouter
    "search_parameters",  # xAI
    "enable_search",  # DashScope
)


def without_hosted_tools(body: Json) -> tuple[Json, list[str]]:
    """The request, and the names of what it has lost."""
    history = body.get("messages") or body.get("input")
    if body.get("prompt") or any(map(_is_hosted, _declared(history))):
        raise UsageError("the request's history or stored prompt may bring tools that the upstream would run again")
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    removed = [field for field in _FIELDS if field in body] + [str(tool["type"]) for tool in tools if _is_hosted(tool)]
    rest = {name: value for name, value in body.items() if name not in (*_FIELDS, "tools")}
    kept = [tool for tool in tools if not _is_hosted(tool)]
    return rest | {"tools": kept} if kept else rest, [*dict.fromkeys(removed)]


def _is_hosted(tool: Any) -> bool:
    kind = dig(tool, "type")
    return not (kind is None or _CLIENTS.fullmatch(str(kind)) or dig(tool, "environment", "type") == "local")


def _declared(history: Any) -> list[Any]:
    """The tools that a history adds: in items on Responses, and in a system message's blocks on Messages."""
    found = []
    for entry in history if isinstance(history, list) else ():
        lists = dig(entry, "tools"), dig(entry, "tools", "add"), dig(entry, "tools", "replace")
        found += [tool for tools in lists if isinstance(tools, list) for tool in tools]
        if isinstance(blocks := dig(entry, "content"), list):
            found += [dig(block, "tool", "definition") for block in blocks]
    return found
