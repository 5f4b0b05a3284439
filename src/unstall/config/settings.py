"""Every setting, and what makes a value valid. `sources` gathers the values."""

import os
import re
import ssl
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationError, model_validator

from unstall.config.errors import UsageError
from unstall.config.urls import DEFAULT, LOOPBACK, base_url, upstream_name
from unstall.core.policy import Cause, Mode, Policy
from unstall.core.values import Count, Seconds, Word, bare, word

_MB = 2**20


def _certificates(path: Path) -> Path:
    path = path.expanduser()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ValueError(f"cannot read {path}: {why}") from None
    return path


def _folder(value: Any) -> Path:
    """One that we can write to, or make when it is first needed."""
    if not isinstance(value, str | Path) or not bare(value) or "\0" in str(value):
        raise ValueError("should be the path of a folder")
    path = Path(os.path.expanduser(bare(value))).absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not os.path.isdir(nearest):
        raise ValueError("should be a folder, or a new one inside a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError("should be a folder that this user can write to")
    return path


def _binary_units(value: Any) -> Any:
    return re.sub(r"(?i)(?<=[\d\s])([kmg])(i|b)?$", r"\1iB", value) if isinstance(value, str) else value


Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_binary_units)]
Port = Annotated[Count, Field(ge=0, le=65535)]


class NamedUpstream(Policy):
    url: Annotated[Word, AfterValidator(base_url)]


class Settings(Policy, validate_default=True):
    upstream: Annotated[str, AfterValidator(lambda url: url and base_url(url))] = Field(
        "", description="the client's former base_url, or a gateway's bare origin; NAME=URL is served at /to/NAME"
    )
    host: Word = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8484, description="the port to listen on")
    admin_port: Port | None = Field(None, description="a port of their own for health, metrics and the status page")
    admin_host: Word | None = Field(None, description="the address for admin_port, if it is not host")
    ca_file: Annotated[Path, BeforeValidator(bare), AfterValidator(_certificates)] | None = Field(
        None, description="PEM certificates to trust for the upstream, beside the usual ones"
    )
    add_forwarded: bool = Field(False, description="tell the upstream the client's address in X-Forwarded-* headers")

    max_request_bytes: Size = Field(ByteSize(64 * _MB), description="the largest watched request, also decompressed")
    max_event_bytes: Size = Field(ByteSize(16 * _MB), description="the largest event that is read")
    max_held_bytes: Size = Field(ByteSize(64 * _MB), description="the most of its replies that one turn holds")
    max_held_total_bytes: Size = Field(ByteSize(1024 * _MB), description="the most that all turns hold together")
    connect_timeout: Seconds = Field(10, gt=0, description="seconds to connect to the upstream")
    upstream_timeout: Seconds = Field(1800, gt=0, description="seconds that the upstream may be silent")
    client_timeout: Seconds = Field(120, gt=0, description="seconds that a client may pause in sending or reading")
    keep_alive: Seconds = Field(15, gt=0, description="seconds of our own silence before a keep-alive")
    drain_delay: Seconds = Field(2, ge=0, description="seconds to keep serving after SIGTERM, while readiness fails")
    shutdown_grace: Seconds = Field(600, ge=0, description="seconds that turns in flight then get to finish")

    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(word)] = Field(
        "info", description="debug, info, warning or error; warning logs only turns that went wrong"
    )
    log_format: Annotated[Literal["auto", "console", "json"], BeforeValidator(word)] = Field(
        "auto", description="console or json; auto is console on a terminal"
    )
    capture: Annotated[Path, BeforeValidator(_folder)] | None = Field(
        None, description="a folder in which to keep each stalled turn, prompts included, as a HAR file"
    )
    models: dict[str, Policy] = Field(default_factory=dict)
    upstreams: dict[Annotated[str, AfterValidator(upstream_name)], NamedUpstream] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _unquoted(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value if key == "nudge" else bare(value) for key, value in values.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        upstream = urlsplit(self.upstream)
        if upstream.hostname in LOOPBACK and self.host in LOOPBACK and upstream.port == self.port:
            raise ValueError("upstream is unstall's own address; give one of them another port")
        if self.port and self.admin_port == self.port:
            raise ValueError("admin_port must differ from port")
        if self.admin_host and self.admin_port is None:
            raise ValueError("admin_host needs admin_port")
        for name, table in self.upstreams.items():
            try:
                self.with_upstream(table.url, table)
            except UsageError as error:
                raise ValueError(f"upstream {name}: {error}") from None
        if self.upstreams and not self.upstream:  # Then these values only ever apply together with a table's.
            return self
        policies: dict[str, Policy] = {"": self} | {f" for {glob!r}": self._merged(glob, glob) for glob in self.models}
        for whose, policy in policies.items():
            steps = [step for cause in get_args(Cause) for step in policy.custom_ladder(cause) or ()]
            if "fallback" in steps and not policy.fallback_model:
                raise ValueError(f"the step fallback needs fallback_model{whose}")
        return self

    def by_upstream(self) -> dict[str, Settings]:
        """Each upstream's own settings, by its name. In them, `upstream` is its URL."""
        named = {name: self.with_upstream(table.url, table) for name, table in self.upstreams.items()}
        return ({DEFAULT: self} if self.upstream else {}) | named

    def with_upstream(self, url: str, table: Policy | None = None) -> Settings:
        overrides = table.model_dump(exclude_unset=True, exclude={"url"}) if table else {}
        return self.changed(overrides | {"upstream": url, "upstreams": {}})

    def changed(self, values: dict[str, Any]) -> Settings:
        try:
            return Settings.model_validate(self.model_dump(exclude_unset=True) | values)
        except ValidationError as invalid:
            raise UsageError(invalid.errors()[0]["msg"].removeprefix("Value error, ")) from None

    @cached_property
    def highest_mode(self) -> Mode:
        """The mode to assume until a request's model is known: `recover` if any model has a mode of its own."""
        return "recover" if any("mode" in table.model_fields_set for table in self.models.values()) else self.mode

    def policy(self, model: str) -> Policy:
        return self._merged(model) if self.models else self

    @cached_property
    def _tables(self) -> list[str]:
        """The globs from the least to the most particular, so that their order in the file does not matter."""
        return sorted(self.models, key=lambda glob: len(re.sub(r"[*?]", "", glob)))

    @cached_property
    def _policies(self) -> dict[tuple[str, ...], Policy]:
        return {}

    def _merged(self, model: str, only: str | None = None) -> Policy:
        name = model.lower()
        globs = tuple(glob for glob in self._tables if glob == only or fnmatchcase(name, glob.strip().lower()))
        if globs not in self._policies:
            values = {key: getattr(self, key) for key in Policy.model_fields}
            for glob in globs:
                values |= self.models[glob].model_dump(exclude_unset=True)
            self._policies[globs] = Policy(**values)
        return self._policies[globs]


TABLES = ("models", "upstreams")  # Only a file has these; every other setting is a flag and a variable too.
