"""Strategies: a proxy with its settings, and the kind of upstream that the shim plays for it."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from bench.recovery import BenchError
from bench.recovery.tasks import Json
from unstall.core.policy import Step

ROOT = Path(__file__).parents[2]
PRESETS = ("one-shot", "length-nudge", "carry")
NOT_STALLED, DEFAULTS, FORGE = "not-stalled", "defaults", "forge-guardrails"
STANDARD = (NOT_STALLED, DEFAULTS, *PRESETS)
STEPS = get_args(Step)
CONDITIONS = ("hidden-cap", "hidden-reasoning", "hidden-server")


@dataclass(frozen=True)
class Strategy:
    name: str
    settings: Json | None
    """unstall's; None for the peer."""
    hidden_cap: bool = False
    hidden_reasoning: bool = False
    hidden_server: bool = False
    only_api: str | None = None

    def toml(self) -> str:
        return "".join(f"{json.dumps(key)} = {_toml(value)}\n" for key, value in (self.settings or {}).items())


def parse_strategy(name: str, fallback_model: str | None = None) -> Strategy:
    """From `BASE[+CONDITION...][@LABEL]`. A label keeps the trials of two versions of the code apart."""
    base, *conditions = (name if name.endswith(".toml") else name.rsplit("@", 1)[0]).split("+")
    if unknown := set(conditions) - set(CONDITIONS):
        raise BenchError(f"unknown condition +{min(unknown)}; there are +{', +'.join(CONDITIONS)}")
    cap, reasoning, server = (condition in conditions for condition in CONDITIONS)
    if base == FORGE:
        return Strategy(name, None, cap, reasoning, server, only_api="chat")  # It does not guard Responses.
    return Strategy(name, _settings(base, fallback_model), cap, reasoning, server)


def _settings(base: str, fallback_model: str | None) -> Json:
    if base == DEFAULTS:
        return {}
    if base in PRESETS:
        return _read(ROOT / "config" / f"{base}.toml")
    if base == "fallback" and not fallback_model:
        raise BenchError("the fallback step needs --fallback-model")
    if base in STEPS:
        model = {"fallback_model": fallback_model} if base == "fallback" else {}
        return {"steps_after_stop": [base], "steps_after_cap": [base], **model}
    if base.endswith(".toml"):
        return _read(Path(base))
    raise BenchError(f"unknown strategy {base!r}; choose from {', '.join((*STANDARD, FORGE, *STEPS))}, or a .toml file")


def _read(path: Path) -> Json:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
