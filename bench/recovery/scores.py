"""Graded trials."""

from dataclasses import dataclass

from bench.recovery import BenchError
from bench.recovery.cases import Case
from bench.recovery.grade import Grade, grade
from bench.recovery.reply import Reply
from bench.recovery.results import Results
from bench.recovery.strategies import NOT_STALLED


@dataclass(frozen=True)
class Score:
    case: Case
    grade: Grade
    reply: Reply
    retries: list[str]
    input_tokens: int
    output_tokens: int


type Scores = dict[str, list[Score]]
"""By strategy. No list is empty; one that is shorter than the others is of an unfinished run."""


def score(results: Results, strategies: list[str], cases: list[Case]) -> Scores:
    scores: Scores = {}
    for name in strategies:
        trials = results.trials(name)
        for case in cases:
            if name == NOT_STALLED:
                reply = case.first.reply()
                found = Score(case, grade(case.task, reply), reply, [], reply.input_tokens, reply.output_tokens)
            elif (trial := trials.get(case.task.id)) and trial.stall == case.digest():
                graded = grade(case.task, trial.reply)
                found = Score(case, graded, trial.reply, trial.retries, trial.input_tokens, trial.output_tokens)
            else:
                continue
            scores.setdefault(name, []).append(found)
    if not scores:
        raise BenchError(f"{results.path} has nothing on these cases and strategies")
    return scores


def of_kinds(scores: Scores, *kinds: str) -> Scores:
    chosen = {name: [item for item in items if item.case.task.kind in kinds] for name, items in scores.items()}
    return {name: items for name, items in chosen.items() if items}


def hits(scores: list[Score], quality: str) -> int:
    """How many have this verdict or mark."""
    return sum(quality == item.grade.verdict or quality in item.grade.marks for item in scores)
