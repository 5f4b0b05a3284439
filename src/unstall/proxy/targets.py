"""The upstreams of one process, and which of them a request is for."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from unstall.config.settings import Settings
from unstall.config.urls import DEFAULT
from unstall.core.commands import Failure
from unstall.proxy.forwarding import Routes, split_name
from unstall.proxy.upstream import Upstream


@dataclass(frozen=True, slots=True)
class Target:
    """An upstream, with the settings that were in force when a request for it came."""

    name: str
    settings: Settings
    routes: Routes
    upstream: Upstream


class Targets:
    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[str, Target] = {}
        # One that a reload has made needless stays, for its turns in flight. Its connections close when they are idle.
        self._pools: dict[tuple[object, ...], Upstream] = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Changes nothing when it fails."""
        self.by_name = {
            name: self.make(name, own, "" if name == DEFAULT else f"/to/{name}")
            for name, own in settings.by_upstream().items()
        }

    def make(self, name: str, settings: Settings, prefix: str) -> Target:
        certificates = settings.ca_file and settings.ca_file.read_bytes()
        key = (*urlsplit(settings.upstream)[:2], settings.connect_timeout, certificates)
        if key not in self._pools:
            self._pools[key] = Upstream(settings)
        return Target(name, settings, Routes(settings.upstream, prefix), self._pools[key])

    def find(self, path: str, headers: dict[bytes, bytes]) -> tuple[Target, str]:
        """The target of a request, and the path to ask it for."""
        name, rest = split_name(path)
        if target := self.by_name.get(DEFAULT if name is None else name):
            return target, rest
        paths = ", ".join("/" if each == DEFAULT else f"/to/{each}" for each in self.by_name)
        raise Failure(404, "unknown_upstream", f"no upstream is at this path; the base URL can start with {paths}")

    async def close(self) -> None:
        for upstream in self._pools.values():
            await upstream.close()
