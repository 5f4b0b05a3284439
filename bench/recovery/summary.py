"""Graded trials, and the targets that our defaults are held to."""

from dataclasses import dataclass
from statistics import fmean

from bench.recovery import BenchError
from bench.recovery.grade import Grade, grade
from bench.recovery.reply import input_tokens, output_tokens
from bench.recovery.results import Results
from bench.recovery.strategies import CEILING, DEFAULTS, PRESETS
from bench.recovery.tasks import KINDS

LEAST_STALLS = 40


@dataclass(frozen=True)
class Score:
    kind: str
    grade: Grade
    output_tokens: int
    input_tokens: int
    seconds: float


Scores = dict[str, list[Score]]
"""By strategy. Every list covers the same stalls, in the same order."""


@dataclass(frozen=True)
class Target:
    strategy: str
    wanted: str
    measured: str
    holds: bool


def score(results: Results, strategies: list[str], count: int) -> Scores:
    """Only stalls that every strategy has been tried on are scored, so that an unfinished run is still fair."""
    scores: Scores = {name: [] for name in strategies}
    for stall in results.sample(count):
        if all((name, stall.task.id) in results.trials for name in strategies):
            for name in strategies:
                trial = results.trials[name, stall.task.id]
                written, read = (sum(map(tokens, trial.retries)) for tokens in (output_tokens, input_tokens))
                scores[name].append(
                    Score(stall.task.kind, grade(stall.task, trial.reply), written, read, trial.seconds)
                )
    if not all(scores.values()):
        raise BenchError(f"{results.path} has no stall that all of these strategies were tried on")
    return scores


def hits(scores: list[Score], quality: str) -> int:
    return sum(getattr(item.grade, quality) for item in scores)


def targets(scores: Scores) -> list[Target]:
    """Empty unless the presets and the ceiling, which the targets refer to, were all run."""
    if not scores.keys() >= {*PRESETS, CEILING}:
        return []
    total, ceiling = len(scores[CEILING]), hits(scores[CEILING], "right")
    kinds = len({item.kind for item in scores[CEILING]})
    # Of two presets that fail equally often, the cheaper is the harder to beat.
    best = min(PRESETS, key=lambda name: (-hits(scores[name], "right"), _tokens(scores[name])))
    best_fails, best_tokens = total - hits(scores[best], "right"), _tokens(scores[best])
    enough = total >= LEAST_STALLS and kinds == len(KINDS)
    found = [Target("all", f"At least {LEAST_STALLS} stalls, of all four kinds", f"{total}, of {kinds} kinds", enough)]
    for name in (name for name in DEFAULTS if name in scores):
        right, mentions, repeats = (hits(scores[name], q) for q in ("right", "nudge_mentioned", "call_repeated"))
        fails, tokens = total - right, _tokens(scores[name])
        rows = [
            ("Right at least 90% as often as the ceiling", _ratio(right, ceiling), 10 * right >= 9 * ceiling),
            ("Never mentions the nudge", f"{mentions} of {total}", not mentions),
            ("Never repeats a call", f"{repeats} of {total}", not repeats),
            (f"Fails at most a third as often as `{best}`", _ratio(fails, best_fails), 3 * fails <= best_fails),
        ]
        if "hidden-cap" not in name:
            wanted = f"At most half the extra output tokens of `{best}`"
            rows.append((wanted, _ratio(tokens, best_tokens), 2 * tokens <= best_tokens))
        found += [Target(name, *row) for row in rows]
    return found


def _tokens(scores: list[Score]) -> float:
    return fmean(item.output_tokens for item in scores)


def _ratio(ours: float, theirs: float) -> str:
    return f"{ours:.0f} against {theirs:.0f}" + (f" ({ours / theirs:.0%})" if theirs else "")
