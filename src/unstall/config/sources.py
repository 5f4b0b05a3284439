"""Gathers settings from flags, `UNSTALL_*` variables and a TOML file, in that order of precedence."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.core.policy import Policy
from unstall.core.values import bare, word

# What Kubernetes sets for a Service whose name starts with "unstall".
_SERVICE_LINK = re.compile(r"(\w+_)?(service_(host|port\w*)|port_\d+_(tcp|udp|sctp)\w*)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://")
# For these an empty value is a value; for the others it is how Compose and Helm leave a variable unset.
_LISTS = ("steps_after_stop", "steps_after_cap", "silent_after_tools", "repeatable_tools")


def load(flags: Mapping[str, Any]) -> Settings:
    variables = _variables()
    flags = {key: value for key, value in flags.items() if value is not None}
    path = {**variables, **flags}.get("config")
    layers = [
        (_file(Path(bare(path)).expanduser()) if path else {}, lambda key: f"{key} in {path}"),
        (variables, lambda key: f"UNSTALL_{key.upper()}"),
        (flags, lambda key: f"--{key.replace('_', '-')}"),
    ]
    values, names = {}, {}
    for layer, name in layers:
        for key, value in layer.items():
            if key != "config" or layer is layers[0][0]:
                values[key], names[key] = value if key == "nudge" else bare(value), name
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        raise UsageError("\n".join(_explain(problem, names) for problem in invalid.errors())) from None


def _variables() -> dict[str, Any]:
    found = {}
    for name, value in EnvSettingsSource(Settings).env_vars.items():
        key = name.removeprefix("unstall_").strip()
        if key == name.strip() or value is None or _SERVICE_LINK.fullmatch(key) or _SERVICE_URL.match(value):
            continue
        if bare(value) or key in _LISTS:
            found[key] = value
    return found


def _file(path: Path) -> dict[str, Any]:
    try:
        values = _plain_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    if isinstance(tables := values.get("models"), dict):
        values["models"] = {
            glob: _plain_keys(table, path) if isinstance(table, dict) else table for glob, table in tables.items()
        }
    return values


def _plain_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if word(key) in plain:
            raise UsageError(f"{word(key)} is set twice in {path}")
        plain[word(key)] = value
    return plain


def _explain(problem: ErrorDetails, names: Mapping[str, Any]) -> str:
    place = [str(part) for part in problem["loc"] if isinstance(part, str)]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not place:
        return message
    if problem["type"] == "missing":
        return "upstream is not set: give --upstream, UNSTALL_UPSTREAM, or upstream in the file"
    in_table = place[0] == "models" and len(place) > 2
    key = place[2] if in_table else place[0]
    where = names[place[0]](f'models."{place[1]}".{key}' if in_table else key)
    if problem["type"] != "extra_forbidden":
        # A URL can hold a key.
        return f"{where}: {message}" + ("" if key == "upstream" else f", not {problem['input']!r}")
    if in_table and key in Settings.model_fields:
        return f"{where}: cannot be set for one model; move it above the first table"
    if in_table and isinstance(problem["input"], dict):
        return f'{where}: unknown setting; a model name with a dot needs quotes, as in [models."gpt-5.1"]'
    close = difflib.get_close_matches(key, (Policy if in_table else Settings).model_fields, n=1)
    return f"{where}: unknown setting" + (f"; did you mean {close[0]}?" if close else "")
