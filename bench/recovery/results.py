"""The append-only results file: a line of parameters, then a line for each first attempt and each trial."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.recovery import BenchError
from bench.recovery.reply import is_stall
from bench.recovery.tasks import KINDS, Json, Task

_HEADER = b'{"parameters"'


@dataclass(frozen=True)
class Parameters:
    """Whatever makes two runs incomparable. The number of stalls and the strategies may grow on resuming."""

    upstream: str
    model: str
    seed: int
    cap: int
    ample_cap: int
    cap_field: str
    temperature: float | None

    def body(self, task: Task, cap: int | None) -> Json:
        optional = {self.cap_field: cap, "temperature": self.temperature}
        return {"model": self.model, **task.request} | {k: v for k, v in optional.items() if v is not None}


@dataclass(frozen=True)
class FirstAttempt:
    task: Task
    reply: Json


@dataclass(frozen=True)
class Trial:
    """One strategy on one stall. Tokens and seconds are those spent after the stall."""

    strategy: str
    fingerprint: str
    task_id: str
    reply: Json
    retries: list[Json]
    """The upstream's own replies, also those that the proxy rejected."""
    seconds: float


class Results:
    def __init__(self, path: Path, parameters: Parameters) -> None:
        self.path = path
        self.parameters = parameters
        self.first_attempts: dict[str, FirstAttempt] = {}
        self.trials: dict[tuple[str, str], Trial] = {}
        data = path.read_bytes() if path.exists() else b""
        # A line without its newline was torn by a crash; the next write replaces it.
        self._intact = data.rfind(b"\n") + 1
        self._torn = self._intact < len(data)
        if not self._intact and not _HEADER.startswith(data[: len(_HEADER)]):
            raise BenchError(f"{path} is not a results file; name another with --results")
        for number, line in enumerate(data[: self._intact].splitlines(), 1):
            try:
                self._load(json.loads(line), first=number == 1)
            except ValueError, KeyError, TypeError:
                raise BenchError(f"line {number} of {path} is not a result; name another with --results") from None

    def add(self, record: FirstAttempt | Trial) -> None:
        lines = [] if self._intact else [{"parameters": asdict(self.parameters)}]
        lines.append({"trial" if isinstance(record, Trial) else "first_attempt": asdict(record)})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            if self._torn:
                os.truncate(self.path, self._intact)
                self._torn = False
            self._intact += file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        self._keep(record)

    def stalls(self, kind: str) -> list[FirstAttempt]:
        """In the order of the tasks, not of their replies, so that quick stalls are not favoured."""
        found = [a for a in self.first_attempts.values() if a.task.kind == kind and is_stall(a.reply)]
        return sorted(found, key=lambda attempt: int(attempt.task.id.rpartition("-")[2]))

    def sample(self, count: int) -> list[FirstAttempt]:
        return [stall for kind, share in shares(count).items() for stall in self.stalls(kind)[:share]]

    def check_fingerprint(self, strategy: str, fingerprint: str) -> None:
        if any(t.strategy == strategy and t.fingerprint != fingerprint for t in self.trials.values()):
            raise BenchError(f"{strategy} has changed since {self.path} was written; name another file with --results")

    def _load(self, line: Json, *, first: bool) -> None:
        if first:
            for name, value in asdict(self.parameters).items():
                if (recorded := line["parameters"][name]) != value:
                    raise BenchError(
                        f"{self.path} was made with --{name.replace('_', '-')} {recorded}, not {value}; "
                        "use that, or name another file with --results"
                    )
        elif "trial" in line:
            self._keep(Trial(**line["trial"]))
        else:
            self._keep(FirstAttempt(Task(**line["first_attempt"]["task"]), line["first_attempt"]["reply"]))

    def _keep(self, record: FirstAttempt | Trial) -> None:
        if isinstance(record, Trial):
            self.trials[record.strategy, record.task_id] = record
        else:
            self.first_attempts[record.task.id] = record


def shares(count: int) -> dict[str, int]:
    """How many of `count` stalls each kind supplies."""
    return {kind: len(range(position, count, len(KINDS))) for position, kind in enumerate(KINDS)}
