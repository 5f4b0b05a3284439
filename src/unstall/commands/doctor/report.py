"""The table of what worked, and the settings that follow from it."""

import json

from unstall.commands.doctor.trials import Trial

_STEPS_BY_COST = ("nudge", "prefill", "raise_cap", "fallback", "resend")


def table(trials: list[Trial]) -> str:
    rows = [("api", "step", "switch", "thinks", "tokens", "result")]
    for trial in trials:
        thinks = "" if trial.tokens is None and not trial.answered else "yes" if trial.thought else "no"
        rows.append((trial.api.name, trial.step, trial.switch, thinks, str(trial.tokens or ""), trial.result))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def advice(model: str, trials: list[Trial]) -> str:
    """Valid TOML. Only what worked on every API is advised, because a model's table serves them all."""
    apis = {trial.api for trial in trials}

    def everywhere(passed: list[Trial]) -> bool:
        return {trial.api for trial in passed} == apis

    # One answer in the cap may be luck, but a model that no longer thinks has obeyed the switch.
    switched = [t for t in trials if t.switch and not t.thought and t.result.startswith("answered")]
    refused_none = {t.api for t in trials if t.switch == "effort none" and t.result.startswith("refused")}
    by_default = [t for t in switched if t.switch == "effort none"]
    by_default += [t for t in trials if t.switch == "effort low" and t.answered and t.api in refused_none]
    own = [
        t for t in switched if "effort" not in t.switch and everywhere([u for u in switched if u.switch == t.switch])
    ]

    glob = "".join(f"[{letter}]" if letter in "[*?" else letter for letter in model)
    lines = [f"[models.{json.dumps(glob, ensure_ascii=False)}]"]
    if everywhere(by_default):
        return "\n".join([*lines, "# The defaults work for this model: nothing needs setting."])
    if own:
        return "\n".join([*lines, f"thinking_off = '{json.dumps(own[0].patch)}'"])
    steps = [s for s in _STEPS_BY_COST if everywhere([t for t in trials if t.step == s and t.answered])]
    if steps:
        return "\n".join([*lines, "# No switch turned thinking off.", f"steps_after_cap = {json.dumps(steps[:2])}"])
    return "\n".join([*lines, "# Nothing got an answer. Try a larger --cap, or name another with --fallback-model."])
