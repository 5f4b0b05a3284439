"""Gathers settings from flags, `UNSTALL_*` variables and a TOML file, in that order of precedence."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource, SettingsConfigDict

from unstall.config.errors import UsageError
from unstall.config.settings import TABLES, NamedUpstream, Settings
from unstall.config.urls import DEFAULT, by_name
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


class _Environment(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix="UNSTALL_", enable_decoding=False)


def load(flags: Mapping[str, Any], *, again: bool = False) -> Settings:
    """The settings for a command that needs an upstream."""
    settings = Sources(flags, again=again).settings()
    if not (settings.upstream or settings.upstreams):
        raise UsageError("upstream is not set: give --upstream, UNSTALL_UPSTREAM, or upstream in the file")
    return settings


def load_one(flags: Mapping[str, Any]) -> Settings:
    """The settings of one upstream: that which `--upstream` gives or names, or else the unnamed or the only one."""
    given = bare(flags.get("upstream")) or ""
    is_name = bool(re.fullmatch(r"[\w.-]+", given))
    upstreams = load({**flags, "upstream": None} if is_name else flags).by_upstream()
    names = [given.lower()] if is_name else list(by_name([given]) if given else upstreams)
    name = DEFAULT if DEFAULT in names else names[0] if len(names) == 1 else None
    if name not in upstreams:
        raise UsageError(f"--upstream: give a URL that starts with http:// or https://, or {' or '.join(upstreams)}")
    return upstreams[name]


class Sources:
    """What the flags, the variables and the file say at this moment."""

    def __init__(self, flags: Mapping[str, Any], *, again: bool = False) -> None:
        flags = {key: value for key, value in flags.items() if value is not None}
        named = bare(flags.pop("config", os.environ.get("UNSTALL_CONFIG")))
        self.file = Path(named) if named else _users_file()
        if again and self.file and self.file.expanduser().is_fifo():  # It would now pass for an empty file.
            raise UsageError(f"{self.file} is a pipe, which can be read only once")
        self._flags = _with_upstreams(flags, "--upstream")
        self._variables = _with_upstreams(_Variables(_Environment)(), "UNSTALL_UPSTREAM")
        self._file = _file(self.file) if self.file else {}
        # This is the switch for an emergency. In the file, `off` is only what the tables start from.
        if word((self._variables | self._flags).get("mode")) == "off":
            for table in (table for kind in TABLES for table in _entries(self._file.get(kind)).values()):
                _entries(table).pop("mode", None)

    def settings(self) -> Settings:
        layers = (self._flags, self._variables, self._file)

        class Layered(_Environment):
            @classmethod
            def settings_customise_sources(cls, *_: Any, **__: Any) -> Any:
                return tuple(InitSettingsSource(cls, layer) for layer in layers)

        try:
            return Layered()
        except ValidationError as invalid:
            raise UsageError("\n".join(map(self._explain, invalid.errors()))) from None

    def origin(self, *place: str) -> str | None:
        """The flag, variable or file that gives a setting, or a key in one of its tables. None for a default."""
        name = "upstream" if place[0] == "upstreams" else place[0]
        layers = {
            f"--{name.replace('_', '-')}": self._flags,
            f"UNSTALL_{name.upper()}": self._variables,
            str(self.file): self._file,
        }
        for origin, values in layers.items():
            for part in place[:-1]:
                values = _entries(values.get(part))
            if place[-1] in values:
                return origin
        return None

    def _explain(self, problem: ErrorDetails) -> str:
        place = [part for part in problem["loc"] if isinstance(part, str) and part != "[key]"]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if not place:
            return message
        place = place[: 3 if place[0] in TABLES else 1]
        key, where = place[-1], self.origin(*place)
        if where in (None, str(self.file)):
            where = ".".join(f'"{part}"' if n == 1 else part for n, part in enumerate(place)) + f" in {self.file}"
        if problem["type"] == "missing":
            return f"{where}: is not set"
        if problem["type"] != "extra_forbidden":
            # A URL is not repeated, since it can hold an API key.
            secret = key in ("upstream", "url") or (place[0] == "upstreams" and len(place) < 3)
            return f"{where}: {message}" + ("" if secret else f", not {problem['input']!r}")
        kind = place[0].removesuffix("s") if len(place) > 1 else None
        if kind == "upstream" and key in ("upstream", "base_url"):
            return f"{where}: unknown setting; did you mean url?"
        if kind and key in Settings.model_fields:
            return f"{where}: cannot be set for one {kind}; move it above the first table"
        if kind and isinstance(problem["input"], dict):
            return f'{where}: unknown setting; a name with a dot needs quotes, as in [{place[0]}."gpt-5.1"]'
        known = Settings if kind is None else Policy if kind == "model" else NamedUpstream
        close = difflib.get_close_matches(key, known.model_fields, n=1)
        return f"{where}: unknown setting" + (f"; did you mean {close[0]}?" if close else "")


def _users_file() -> Path | None:
    """Never one in the working directory, where a cloned repository could send keys elsewhere."""
    folders = (os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config"))
    path = next((Path(folder, "unstall", "config.toml") for folder in folders if os.path.isabs(folder)), None)
    return path if path and os.path.lexists(path) else None


def _with_upstreams(values: dict[str, Any], where: str) -> dict[str, Any]:
    """With each `NAME=URL` moved from `upstream` to a table of its own."""
    given = values.pop("upstream", [])
    given = [given] if isinstance(given, str) else given
    if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
        raise UsageError(f"{where}: should be a URL; for several, write [upstreams.NAME] tables")
    try:
        urls = by_name(given)
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None
    if DEFAULT in urls:
        values["upstream"] = urls.pop(DEFAULT)
    if urls:
        tables = _entries(values.get("upstreams"))
        values["upstreams"] = tables | {name: _entries(tables.get(name)) | {"url": url} for name, url in urls.items()}
    return values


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
    if isinstance(tables := values.get("upstreams"), dict):
        tables = _plain_keys(tables, path, lambda name: name.strip().lower())
        values["upstreams"] = {name: {"url": each} if isinstance(each, str) else each for name, each in tables.items()}
    for tables in (_entries(values.get(kind)) for kind in TABLES):
        tables |= {name: _plain_keys(table, path) for name, table in tables.items() if isinstance(table, dict)}
    return _with_upstreams(values, f"upstream in {path}")


def _plain_keys(table: dict[str, Any], path: Path, plainly: Callable[[str], str] = word) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if plainly(key) in plain:
            raise UsageError(f"{plainly(key)} is set twice in {path}")
        plain[plainly(key)] = value
    return plain


def _entries(table: object) -> dict[str, Any]:
    """What is no table is refused later, together with all other mistakes."""
    return table if isinstance(table, dict) else {}
