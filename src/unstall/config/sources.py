"""Gathers settings from flags, `UNSTALL_*` variables and a TOML file, in that order of precedence."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource, SettingsConfigDict

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.core.policy import Policy
from unstall.core.values import bare, word

# Kubernetes sets variables like UNSTALL_SERVICE_HOST and UNSTALL_PORT=tcp://... for a Service named unstall.
_SERVICE_LINK = re.compile(r"(\w+_)?(service_(host|port\w*)|port_\d+_(tcp|udp|sctp)\w*)=|\w+=(tcp|udp|sctp)://")
# Compose and Helm leave a variable unset by making it empty. Only for these is an empty one a value.
_LISTS = [name for name in Policy.model_fields if name.startswith("steps_after_") or name.endswith("_tools")]


class _Variables(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        # The library skips a misspelt variable. We pass it on, so that it is refused as an unknown setting.
        named = {name[8:].lower().strip(): value for name, value in os.environ.items() if name[:8] == "UNSTALL_"}
        return {
            key: value
            for key, value in (named | super().__call__()).items()
            if key != "config" and (bare(value) or key in _LISTS) and not _SERVICE_LINK.match(f"{key}={value}")
        }


def load(flags: Mapping[str, Any]) -> Settings:
    flags = {key: value for key, value in flags.items() if value is not None}
    path = bare(flags.pop("config", os.environ.get("UNSTALL_CONFIG")))

    class Loaded(BaseSettings, Settings):
        model_config = SettingsConfigDict(env_prefix="UNSTALL_", enable_decoding=False)

        @classmethod
        def settings_customise_sources(cls, settings_cls: Any, init_settings: Any, *_: Any, **__: Any) -> Any:
            return init_settings, _Variables(cls), InitSettingsSource(cls, _file(Path(path)) if path else {})

    try:
        return Loaded(**flags)
    except ValidationError as invalid:
        origins = {key: f"UNSTALL_{key.upper()}" for key in _Variables(Loaded)()}
        origins |= {key: f"--{key.replace('_', '-')}" for key in flags}
        raise UsageError("\n".join(_explain(problem, origins, path) for problem in invalid.errors())) from None


def _file(path: Path) -> dict[str, Any]:
    """TomlConfigSettingsSource would skip a missing file in silence, and refuse a byte order mark."""
    try:
        values = _plain_keys(tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig")), path)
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


def _explain(problem: ErrorDetails, origins: Mapping[str, str], path: str) -> str:
    place = [str(part) for part in problem["loc"] if isinstance(part, str)]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not place:
        return message
    if problem["type"] == "missing":
        return "upstream is not set: give --upstream, UNSTALL_UPSTREAM, or upstream in the file"
    in_table = place[0] == "models" and len(place) > 2
    key = place[2] if in_table else place[0]
    where = f'models."{place[1]}".{key} in {path}' if in_table else origins.get(key, f"{key} in {path}")
    if problem["type"] != "extra_forbidden":
        # The upstream's URL is not repeated, since it can hold an API key.
        return f"{where}: {message}" + ("" if key == "upstream" else f", not {problem['input']!r}")
    if in_table and key in Settings.model_fields:
        return f"{where}: cannot be set for one model; move it above the first table"
    if in_table and isinstance(problem["input"], dict):
        return f'{where}: unknown setting; a model name with a dot needs quotes, as in [models."gpt-5.1"]'
    close = difflib.get_close_matches(key, (Policy if in_table else Settings).model_fields, n=1)
    return f"{where}: unknown setting" + (f"; did you mean {close[0]}?" if close else "")
