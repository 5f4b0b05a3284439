"""The table of what worked, and the settings that follow from it."""

import json

from unstall.commands.doctor.trials import DEFAULT_SWITCH, STEPS_BY_COST, UPSTREAM_FAILED, Trial
from unstall.wire.json import loads, merge

HEADS = ("api", "task", "step", "switch", "thinks", "tokens", "result")
FOR_A_FILE = "For a file given to `unstall serve --config`:"


def table(rows: list[tuple[str, ...]], heads: tuple[str, ...] = HEADS) -> str:
    rows = [heads, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def candidates(trials: list[Trial]) -> list[Trial]:
    """The trials that could be advised: the first switch that gave the right answer, then each step that did."""
    right = [t for t in trials if t.result == "answered"]
    # One right answer may be luck, but a model that no longer thinks has obeyed the switch.
    special = [t for t in right if t.switch not in ("", DEFAULT_SWITCH) and "effort" not in t.switch]
    own = _on_every_api([t for t in special if not t.thought], trials)
    steps = _on_every_api([t for step in STEPS_BY_COST for t in right if t.step == step], trials)
    return [t for t in own if t.switch == own[0].switch] + steps


def table_name(model: str) -> str:
    glob = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in model)
    return f"[models.{quoted(glob or '*')}]"


def quoted(text: str) -> str:
    """As a TOML string that is safe for a terminal."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def advice(model: str, trials: list[Trial]) -> str:
    """Valid TOML."""
    lines = [table_name(model), *_settings(trials)]
    if failed := sum(trial.result.startswith(UPSTREAM_FAILED) for trial in trials):
        lines.append(f"# The upstream failed in {failed} of {len(trials)} tries, so this may mislead. Try again later.")
    if not any(trial.task == "job" for trial in trials):
        lines.append("# There was no stall in mid-job, so nothing was tried there. A lower --cap may provoke one.")
    return "\n".join(lines)


def _settings(trials: list[Trial]) -> list[str]:
    early = {(t.step, t.switch) for t in trials if t.result == "ended early"}
    safe = [t for t in candidates(trials) if (t.step, t.switch) not in early]
    harmful = ("defaults", "") in early
    if not harmful and _defaults_answer(trials):
        return ["# The defaults work for this model: nothing needs setting."]
    why = "# The defaults ended a job early." if harmful else "# The defaults did not reliably get the right answer."
    if safe and safe[0].switch:
        return [why, f"thinking_off = '{json.dumps(safe[0].settings['thinking_off'])}'"]
    if steps := list(dict.fromkeys(t.step for t in safe))[:2]:
        ladders = ("steps_after_cap", "steps_after_stop") if harmful else ("steps_after_cap",)
        lines = [why, *(f"{ladder} = {json.dumps(steps)}" for ladder in ladders)]
        if "fallback" in steps:
            model = next(t.settings["fallback_model"] for t in safe if t.step == "fallback")
            lines.append(f"fallback_model = {quoted(model)}")
        return lines
    nothing = "# Nothing that was tried can be advised. Try a larger --cap, or name another with --fallback-model."
    if harmful:
        return [why, nothing, "# Until then, a stall misleads an agent less than a false end.", 'mode = "observe"']
    return [why, nothing]


def _defaults_answer(trials: list[Trial]) -> bool:
    """Whether on each API the default switch is obeyed, and the defaults' own reply is right."""
    for api in {trial.api for trial in trials}:
        tried = {t.switch or t.step: t for t in trials if t.api == api and t.task == "question"}
        defaults, switch = tried["defaults"], tried[DEFAULT_SWITCH]
        # Where thinking cannot be turned off, the proxy asks for less of it.
        lowered = any(merge(body := loads(retry.body), api.effort("low")) == body for retry in switch.retries)
        obeyed = switch.result.startswith("answered") and (lowered or not switch.thought)
        right = (switch if defaults.result.startswith("no stall") else defaults).result == "answered"
        if not (obeyed and right):
            return False
    return True


def _on_every_api(passed: list[Trial], trials: list[Trial]) -> list[Trial]:
    """A model's table of settings serves every API, so only what passed on all of them counts."""
    apis = {trial.api for trial in trials}
    return [t for t in passed if {u.api for u in passed if (u.step, u.switch) == (t.step, t.switch)} == apis]
