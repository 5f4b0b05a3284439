"""Strategies: a configuration of the proxy, and the kind of upstream that the shim plays for it."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from bench.recovery import BenchError
from bench.recovery.tasks import Json
from unstall import core
from unstall.core.policy import Step

CONFIG = Path(__file__).parents[2] / "config"
PRESETS = ("one-shot", "length-nudge", "carry")
DEFAULTS = ("defaults", "defaults+hidden-cap", "defaults+hidden-reasoning")
CEILING = "ceiling"
STANDARD = (*PRESETS, *DEFAULTS, CEILING)
STEPS = get_args(Step)
RETRIES = 2


@dataclass(frozen=True)
class Strategy:
    name: str
    settings: Json | None
    """None for the ceiling, which needs no proxy."""
    hidden_cap: bool = False
    hidden_reasoning: bool = False

    def toml(self) -> str:
        return "".join(f"{json.dumps(key)} = {_toml(value)}\n" for key, value in (self.settings or {}).items())

    def fingerprint(self) -> str:
        """Changes with the settings and, when there is a proxy, with the code that builds and checks its retries."""
        digest = hashlib.sha256(self.toml().encode())
        if self.settings is not None:
            for source in sorted(Path(core.__file__).parent.rglob("*.py")):
                digest.update(source.read_bytes())
        return digest.hexdigest()[:12]


def parse_strategy(name: str, fallback_model: str | None = None) -> Strategy:
    if name == CEILING:
        return Strategy(name, None)
    base, *conditions = name.split("+")
    if unknown := set(conditions) - {"hidden-cap", "hidden-reasoning"}:
        raise BenchError(f"unknown condition +{min(unknown)}; there are +hidden-cap and +hidden-reasoning")
    # A busy local model is slow, and a time-out would measure the machine instead of the strategy.
    settings = _settings(base, fallback_model) | {"max_retries": RETRIES, "recovery_timeout": 570}
    return Strategy(name, settings, "hidden-cap" in conditions, "hidden-reasoning" in conditions)


def _settings(base: str, fallback_model: str | None) -> Json:
    if base == "defaults":
        return {}
    if base in PRESETS:
        preset = _read(CONFIG / f"{base}.toml")
        return preset | _for_every_cause(preset["steps_after_stop"] or preset["steps_after_cap"])
    if base == "fallback":
        if not fallback_model:
            raise BenchError("the fallback step needs --fallback-model")
        return _for_every_cause([base]) | {"fallback_model": fallback_model}
    if base in STEPS:
        return _for_every_cause([base])
    if base.endswith(".toml"):
        return _read(Path(base))
    known = ", ".join((*PRESETS, "defaults", CEILING, *STEPS))
    raise BenchError(f"unknown strategy {base!r}; choose from {known}, or name a .toml file")


def _for_every_cause(steps: list[str]) -> Json:
    return {"steps_after_stop": steps, "steps_after_cap": steps}


def _read(path: Path) -> Json:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
