"""The table of what worked, and the settings that follow from it."""

import json

from unstall.commands.doctor.trials import STEPS_BY_COST, Trial


def table(trials: list[Trial]) -> str:
    rows = [("api", "task", "step", "switch", "thinks", "tokens", "result")]
    for trial in trials:
        generated = any(retry.finish for retry in trial.retries)
        thinks = "" if not generated else "yes" if trial.thought else "no"
        tokens = str(sum(retry.tokens for retry in trial.retries) or "")
        rows.append((trial.api.name, trial.task, trial.step, trial.switch, thinks, tokens, trial.result))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def candidates(trials: list[Trial]) -> list[Trial]:
    """The trials that could be advised: the first switch that gave the right answer, then each step that did."""
    right = [t for t in trials if t.result == "answered"]
    # One right answer may be luck, but a model that no longer thinks has obeyed the switch.
    own = _on_every_api([t for t in right if t.switch and "effort" not in t.switch and not t.thought], trials)
    steps = _on_every_api([t for step in STEPS_BY_COST for t in right if t.step == step], trials)
    return [t for t in own if t.switch == own[0].switch] + steps


def advice(model: str, trials: list[Trial]) -> str:
    """Valid TOML."""
    glob = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in model)
    lines = [f"[models.{json.dumps(glob, ensure_ascii=False)}]", *_settings(trials)]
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
        return [why, *(f"{ladder} = {json.dumps(steps)}" for ladder in ladders)]
    nothing = "# Nothing that was tried can be advised. Try a larger --cap, or name another with --fallback-model."
    if harmful:
        return [why, nothing, "# Until then, a stall misleads an agent less than a false end.", 'mode = "observe"']
    return [why, nothing]


def _defaults_answer(trials: list[Trial]) -> bool:
    """Whether on each API the default switch is obeyed, the defaults recover, and one of the two answers right."""
    for api in {trial.api for trial in trials}:
        tried = {t.switch or t.step: t for t in trials if t.api == api and t.task == "question"}
        defaults, none = tried["defaults"], tried["effort none"]
        switch = tried["effort low"] if none.result.startswith("refused") else none
        obeyed = switch.result.startswith("answered") and not none.thought
        recovered = defaults.result.startswith(("answered", "no stall"))
        if not (obeyed and recovered and "answered" in (defaults.result, switch.result)):
            return False
    return True


def _on_every_api(passed: list[Trial], trials: list[Trial]) -> list[Trial]:
    """A model's table of settings serves every API, so only what passed on all of them counts."""
    apis = {trial.api for trial in trials}
    return [t for t in passed if {u.api for u in passed if (u.step, u.switch) == (t.step, t.switch)} == apis]
