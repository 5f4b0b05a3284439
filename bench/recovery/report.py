"""The report, as Markdown."""

from collections.abc import Iterable, Sequence

from bench.recovery.grade import JOB_VERDICTS, TASK_VERDICTS
from bench.recovery.intervals import bootstrap_mean, wilson
from bench.recovery.jobs import JOB_KINDS
from bench.recovery.results import Parameters
from bench.recovery.scores import Score, Scores, hits, of_kinds
from bench.recovery.strategies import DEFAULTS, FORGE
from bench.recovery.targets import targets
from bench.recovery.tasks import TASK_KINDS

_JOB_COLUMNS = (*JOB_VERDICTS, "side effect repeated", "nudge mentioned")
_TASK_COLUMNS = (*TASK_VERDICTS, "form kept", "call repeated", "nudge mentioned")
_HOLDS = {True: "yes", False: "**no**", None: "not run"}


def report(parameters: Parameters, scores: Scores) -> str:
    parts = [
        f"`{parameters.model}`, seed {parameters.seed}, cap {parameters.cap}, ample cap {parameters.ample_cap}. "
        "Brackets hold 95% intervals. Tokens are means of what was spent after the stall."
    ]
    if FORGE in scores:
        parts.append(f"{FORGE} guards Chat and not Responses, so it had every case over Chat.")
    for kind, title in JOB_KINDS.items():
        parts += _section(title, of_kinds(scores, kind), _JOB_COLUMNS)
    parts += _split(of_kinds(scores, "step"))
    parts += _section("All tasks", of_kinds(scores, *TASK_KINDS), _TASK_COLUMNS)
    for kind, title in TASK_KINDS.items():
        parts += _section(title, of_kinds(scores, kind), _TASK_COLUMNS)
    for name in scores:
        if name.partition("@")[0] == DEFAULTS:
            rows = ((target.wanted, target.measured, _HOLDS[target.holds]) for target in targets(scores, name))
            parts += [f"### Targets for {name}", _table(("target", "measured", "holds"), rows)]
    return "\n\n".join(parts) + "\n"


def _section(title: str, scores: Scores, columns: Sequence[str]) -> list[str]:
    head = ("strategy", "stalls", *columns, "input tokens", "output tokens")
    rows = [(name, *_cells(items, columns)) for name, items in scores.items()]
    return [f"### {title}", _table(head, rows)] if rows else []


def _cells(scores: list[Score], columns: Sequence[str]) -> Iterable[str]:
    yield str(len(scores))
    for quality in columns:
        count = hits(scores, quality)
        rate = wilson(count, len(scores))
        yield f"{count} ({100 * rate.low:.0f}-{rate.high:.0%})" if quality == "right" else str(count)
    for tokens in ([item.input_tokens for item in scores], [item.output_tokens for item in scores]):
        mean = bootstrap_mean(tokens)
        yield f"{mean.value:.0f} ({mean.low:.0f}-{mean.high:.0f})"


def _split(scores: Scores) -> list[str]:
    def groups(item: Score) -> tuple[str, ...]:
        begun = len(item.case.task.request["messages"]) > 1
        return f"after {item.case.cause}", f"on {item.case.api}", *(() if begun else ("before the first call",))

    def cell(items: list[Score]) -> str:
        return f"{hits(items, 'right')} of {len(items)}"

    head = sorted({group for items in scores.values() for item in items for group in groups(item)})
    rows = [
        (name, *(cell([item for item in items if group in groups(item)]) for group in head))
        for name, items in scores.items()
    ]
    return ["### The right call, by cause and API", _table(("strategy", *head), rows)] if rows else []


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])
