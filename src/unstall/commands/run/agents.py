"""How each coding agent is pointed at the proxy with no edit to its files."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
lazy import json
lazy import tomllib
lazy from pathlib import Path

from unstall.commands.run.pointing import Pointer, by_variables, folders_upwards, profile_that_sets, text_of
from unstall.commands.run.vendors import ANTHROPIC, OPENAI, VENDORS, Vendor

PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_SCRIPT = os.path.join(os.path.dirname(__file__), "reroute.js")


class Agent(NamedTuple):
    point: Callable[[Pointer], None]
    vendor: Vendor | None  # The one whose API it speaks, if it speaks only one.
    hint: str  # What to try when no request came through.


def _claude(pointer: Pointer) -> None:
    """A base URL in its settings outranks the variable, and one in `--settings` outranks both."""
    variable, arguments = ANTHROPIC.variables[0], pointer.command[1:]
    home = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
    users = _claude_variables(home, "settings.json")
    projects: dict[str, Any] = {}
    for folder in (os.path.join(folder, ".claude") for folder in _claude_projects()):
        projects |= _claude_variables(folder, "settings.local.json")
        projects |= _claude_variables(folder, "settings.json") if folder != home else {}
    if any(name.lower() in PROXY_VARIABLES for name in users | projects):
        pointer.notes.append("Claude Code was left alone, as its settings name an HTTP proxy. Export that instead.")
        return
    given = os.environ.get(variable, "").strip()
    if given or ANTHROPIC.name in pointer.overrides or not pointer.defers_to(profile_that_sets(ANTHROPIC)):
        pointer.environment[variable] = pointer.instead_of(given or ANTHROPIC.url, ANTHROPIC)
    if any(_values(arguments, "--settings", "--setting-sources", "--restricted", "--safe-mode")):
        return
    # Whether a project's settings apply depends on whether it is trusted, so we leave those to Claude Code.
    if ANTHROPIC.name in pointer.overrides or (users.get(variable) and variable not in projects):
        url = pointer.instead_of(str(users.get(variable)), ANTHROPIC)
        pointer.command[1:1] = "--settings", json.dumps({"env": {variable: url}})


def _claude_projects() -> Iterator[str]:
    """Where a project's settings can be. A linked git worktree has those of its main checkout."""
    for folder in folders_upwards():
        yield folder
        if linked := re.match(r"gitdir: (.*)/\.git/worktrees/", text_of(folder, ".git")):
            yield os.path.join(folder, linked[1])


def _claude_variables(*path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text)["env"]) if (text := text_of(*path)) else {}
    except ValueError, TypeError, KeyError:
        return {}


def _codex(pointer: Pointer) -> None:
    """It ignores the variable. Each base URL in its configuration is overridden with `-c`."""
    arguments = pointer.command[1:]
    home = os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")
    files = [] if "--ignore-user-config" in arguments else ["config.toml"]
    files += [f"{profile}.config.toml" for _, profile in _values(arguments, "-p", "--profile")]
    given = list(_values(arguments, "-c", "--config"))
    config: dict[tuple[str, ...], Any] = {}
    try:
        for text in (text_of("/etc/codex/config.toml"), *(text_of(home, name) for name in files)):
            config |= _flattened(tomllib.loads(text))
    except tomllib.TOMLDecodeError:
        pointer.notes.append("Codex was left alone, as its configuration is not valid TOML.")
        return
    for key, _, value in (pair.partition("=") for _, pair in given):
        try:
            parsed = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            parsed = value.strip().strip("\"'")
        config |= _flattened(parsed, *key.strip().split("."))

    urls = {key[1]: url for key, url in config.items() if key[::2] == ("model_providers", "base_url") and len(key) == 3}
    signed = {key[1] for key in config if key[:3:2] == ("model_providers", "aws")}  # The signature covers the host.
    active = config.get(("model_provider",), "openai")
    ours = {
        f"model_providers.{name}.base_url": pointer.instead_of(url, OPENAI) if name == active else pointer.via(url)
        for name, url in urls.items()
        if isinstance(url, str) and name not in signed and "." not in name  # `-c` cannot quote a dot.
    }
    if active == "openai":
        if url := config.get(("openai_base_url",)):
            ours["openai_base_url"] = pointer.instead_of(str(url), OPENAI)
        elif OPENAI.name in pointer.overrides or ("chatgpt_base_url",) not in config:
            ours["openai_base_url"] = pointer.to(OPENAI)
    # Right after the user's own: the last one wins, and any after a subcommand replace all before it.
    at = given[-1][0] + 2 if given else 1
    pointer.command[at:at] = [word for key, url in ours.items() for word in ("-c", f"{key}={json.dumps(url)}")]


def _flattened(value: Any, *path: str) -> dict[tuple[str, ...], Any]:
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name, inner in value.items() for key, leaf in _flattened(inner, *path, name).items()}


def _values(arguments: list[str], *options: str) -> Iterator[tuple[int, str]]:
    """Each value of an option, and the index of the argument that holds it."""
    for index, argument in enumerate(arguments[: arguments.index("--") if "--" in arguments else None]):
        for option in options:
            if argument == option:
                yield index + 1, "".join(arguments[index + 1 : index + 2])
            elif argument.startswith(f"{option}=") or (len(option) == 2 and argument.startswith(option)):
                yield index, argument[len(option) :].removeprefix("=")


def _pi(pointer: Pointer) -> None:
    if not {"install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"} & {*pointer.command[1:2]}:
        pointer.command[1:1] = "-e", _script(pointer)


def _opencode(pointer: Pointer) -> None:
    """The script is its plugin. Where it loads none, only the variables and the inline configuration can be changed."""
    try:
        config = json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT", "").strip() or "{}")
        plugins = [*config.get("plugin", ())]
        providers = [provider.get("options", {}) for provider in config.get("provider", {}).values()]
    except ValueError, TypeError, AttributeError:
        pointer.notes.append("OPENCODE_CONFIG_CONTENT was left alone, as it is not plain JSON.")
        return by_variables(pointer)
    if "--pure" in pointer.command or os.environ.get("OPENCODE_PURE", "").lower() in ("1", "true", "yes", "on"):
        by_variables(pointer)
        for options in providers:
            if str(options.get("baseURL")).startswith("http") and "{" not in options["baseURL"]:
                options["baseURL"] = pointer.via(options["baseURL"])
    else:
        # Before any plugin, it waits for an installation of its own, which offline npm would retry for over a minute.
        hurry = {"npm_config_fetch_retries": "0", "npm_config_fetch_timeout": "5000"}
        hurry = {name: value for name, value in hurry.items() if name not in map(str.lower, os.environ)}
        pointer.environment |= hurry
        config["plugin"] = [*plugins, Path(_script(pointer, unset=[*hurry])).as_uri()]
    pointer.environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)


def _script(pointer: Pointer, unset: Sequence[str] = ()) -> str:
    """For an agent with many providers, whose addresses only it can know. The script reroutes each turn."""
    overrides = {
        url.strip().rstrip("/"): pointer.to(vendor)
        for vendor in map(VENDORS.__getitem__, pointer.overrides)
        for url in (vendor.url, os.environ.get(vendor.variables[0], ""))
        if url.strip()
    }
    orders = {"via": pointer.origin + pointer.via_path, "overrides": overrides, "unset": unset}
    pointer.environment["_UNSTALL_RUN"] = json.dumps(orders)
    return _SCRIPT


_OTHER_APIS = "Only Chat Completions, Responses and Messages over HTTP, with no signature, pass through unstall."
AGENTS = {
    "claude": Agent(_claude, ANTHROPIC, "A base URL in a project's settings or in --settings outranks ours."),
    "codex": Agent(_codex, OPENAI, "For --oss or a managed configuration, name a provider with base_url instead."),
    "pi": Agent(_pi, None, _OTHER_APIS),
    "opencode": Agent(_opencode, None, f"Try without --pure or OPENCODE_PURE. {_OTHER_APIS}"),
}
ANY_PROGRAM = Agent(
    by_variables,
    None,
    "It must take its base URL from OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and an agent's name must come first in the "
    "command. Otherwise start `unstall serve`, and set the base URL yourself.",
)


def agent_for(program: str) -> Agent:
    return AGENTS.get(re.sub(r"\.(exe|cmd)$", "", os.path.basename(program).lower()), ANY_PROGRAM)
