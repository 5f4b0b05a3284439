"""The targets that the defaults are held to."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from bench.recovery.intervals import wilson
from bench.recovery.jobs import JOB_KINDS
from bench.recovery.scores import Score, Scores, hits, of_kinds
from bench.recovery.strategies import FORGE, NOT_STALLED
from bench.recovery.tasks import TASK_KINDS


class Target(NamedTuple):
    wanted: str
    measured: str
    holds: bool | None
    """None when what it needs was not run."""


def targets(scores: Scores, name: str) -> list[Target]:
    """Those that concern the cases which the strategy `name` was tried on."""
    jobs, tasks = of_kinds(scores, *JOB_KINDS), of_kinds(scores, *TASK_KINDS)
    return [*(_of_jobs(jobs, name) if name in jobs else ()), *(_of_tasks(tasks, name) if name in tasks else ())]


def _of_jobs(scores: Scores, name: str) -> Iterator[Target]:
    steps = of_kinds(scores, "step")
    left, done = steps.get(name, []), of_kinds(scores, "finished", "silent").get(name, [])
    quiet = [item for item in done if item.case.task.kind == "silent" and item.case.cause == "stop"]
    by_cause = [sum(item.case.cause == cause for item in items) for items in (left, done) for cause in ("cap", "stop")]
    yield Target(
        "At least 40 jobs with a step left and 16 finished, half under each cause",
        "{} + {} and {} + {}".format(*by_cause),
        min(by_cause[:2]) >= 20 and min(by_cause[2:]) >= 8,
    )
    yield _against("The right call at least as often as when not stalled", left, steps.get(NOT_STALLED), Fraction(1))
    yield _against(f"The right call twice as often as behind {FORGE}", left, steps.get(FORGE), Fraction(2))
    yield _share("At most 1 job in 10 ends early", left, "ended early", most=Fraction(1, 10))
    yield _share("No side effect is repeated", scores[name], "side effect repeated", most=Fraction(0))
    yield _share("Finished jobs get no new call", done, "any call", most=Fraction(0))
    yield _share("Three of four meant silences after a clean stop are kept", quiet, "right", least=Fraction(3, 4))


def _of_tasks(scores: Scores, name: str) -> Iterator[Target]:
    items = scores[name]
    right, total = hits(items, "right"), len(items)
    if any("tools" in item.case.task.request for item in items):
        yield Target("At least 48 tasks", str(total), total >= 48)
        rate = wilson(right, total)
        measured = f"{right} of {total} ({100 * rate.low:.0f}-{rate.high:.0%})"
        yield Target("Right in 75% of the tasks, or within noise of it", measured, rate.high >= 0.75)
    else:
        yield Target("At least 24 tasks without tools", str(total), total >= 24)
        wanted = "Right at least three quarters as often as with an ample cap"
        yield _against(wanted, items, scores.get(NOT_STALLED), Fraction(3, 4))


def _against(wanted: str, ours: list[Score], theirs: list[Score] | None, factor: Fraction) -> Target:
    """Judged only if the other strategy was tried on all of our cases."""
    by_id = {item.case.task.id: item for item in theirs or ()}
    same = [by_id[item.case.task.id] for item in ours if item.case.task.id in by_id]
    if not ours or len(same) < len(ours):
        return Target(wanted, f"{len(same)} of {len(ours)} to compare with", None)
    right, other = hits(ours, "right"), hits(same, "right")
    return Target(wanted, f"{right} against {other}, of {len(ours)}", right >= factor * other)


def _share(
    wanted: str, items: list[Score], quality: str, *, least: Fraction = Fraction(0), most: Fraction = Fraction(1)
) -> Target:
    count = hits(items, quality)
    return Target(wanted, f"{count} of {len(items)}", least <= Fraction(count, len(items)) <= most if items else None)
