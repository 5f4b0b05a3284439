"""The results folder: a file for each generation and each trial, so that a crash or a second run spoils nothing."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from bench.recovery import BenchError, apis
from bench.recovery.reply import Reply
from bench.recovery.tasks import Json, Task


@dataclass(frozen=True)
class Parameters:
    """Whatever makes two runs incomparable. The cases and the strategies may change on resuming."""

    upstream: str
    model: str
    seed: int
    cap: int
    ample_cap: int
    cap_field: str
    temperature: float | None
    apis: list[str]

    def body(self, api: str, task: Task, cap: int | None) -> Json:
        optional = {self.cap_field: cap, "temperature": self.temperature}
        given = {name: value for name, value in optional.items() if value is not None}
        return apis.APIS[api].request({"model": self.model, **task.request, **given})


@dataclass(frozen=True)
class Generation:
    """One request to the model, and its response as it came."""

    api: str
    request: Json
    status: int
    headers: dict[str, str]
    body: str

    def reply(self) -> Reply:
        return apis.read(self.api, self.body) if self.status == 200 else Reply(finish="error")


@dataclass(frozen=True)
class Trial:
    """One strategy on one stall."""

    fingerprint: str
    """Of the strategy's settings and code."""
    stall: str
    """A digest of the request and attempt 1."""
    reply: Reply
    retries: list[str]
    """The names of its generations, also of those that the proxy rejected."""
    input_tokens: int
    output_tokens: int


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def generation_name(task: Task, request: Json, repeat: int = 0) -> str:
    """`repeat` tells apart the same request sent again in one trial, which needs a sample of its own."""
    return f"{task.id}-{digest(request)}-{repeat}"


class Results:
    def __init__(self, path: Path, parameters: Parameters) -> None:
        self.path = path
        self.parameters = parameters
        recorded = _load(path / "parameters.json") if path.is_dir() else None
        if recorded is None and path.exists() and (path.is_file() or any(path.iterdir())):
            raise BenchError(f"{path} is not a results folder; name another with --results")
        for name, value in asdict(parameters).items():
            if recorded is not None and recorded.get(name) != value:
                raise BenchError(
                    f"{path} was made with --{name.replace('_', '-')} {recorded.get(name)}, not {value}; "
                    "use that, or name another folder with --results"
                )

    def generation(self, name: str) -> Generation | None:
        saved = _load(self.path / "generations" / f"{name}.json")
        return Generation(**saved) if saved else None

    def add_generation(self, name: str, generation: Generation) -> None:
        _save(self.path / "parameters.json", asdict(self.parameters))
        _save(self.path / "generations" / f"{name}.json", asdict(generation))

    def trials(self, strategy: str) -> dict[str, Trial]:
        """By task id. Trials from before the strategy's settings or code last changed are left out."""
        paths = sorted(self._folder(strategy).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        found = {}
        for path in paths:
            if saved := _load(path):
                saved["reply"] = Reply(**saved["reply"])
                found[path.stem] = Trial(**saved)
        newest = [trial.fingerprint for trial in found.values()][-1:]
        return {name: trial for name, trial in found.items() if trial.fingerprint in newest}

    def add_trial(self, strategy: str, task: Task, trial: Trial) -> None:
        _save(self._folder(strategy) / f"{task.id}.json", asdict(trial))

    def _folder(self, strategy: str) -> Path:
        return self.path / "trials" / quote(strategy, safe="+@")


def _load(path: Path) -> Json | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError, TypeError:
        raise BenchError(f"{path} is damaged; delete it, and it is made again") from None


def _save(path: Path, value: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_suffix(f".{os.getpid()}.part")
    part.write_text(json.dumps(value, indent=1), encoding="utf-8")
    part.replace(path)
