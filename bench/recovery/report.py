"""The report, as Markdown."""

from collections.abc import Iterable, Sequence

from bench.recovery.intervals import bootstrap_mean, wilson
from bench.recovery.results import Results
from bench.recovery.summary import Score, Scores, hits, targets
from bench.recovery.tasks import KINDS

_RATES = {
    "right": "right",
    "empty": "empty",
    "wrong": "wrong",
    "form_kept": "form kept",
    "nudge_mentioned": "nudge mentioned",
    "call_repeated": "call repeated",
}
_MEANS = {"output_tokens": "extra output tokens", "input_tokens": "extra input tokens", "seconds": "extra seconds"}


def report(results: Results, scores: Scores) -> str:
    parameters = results.parameters
    stalled = sum(len(results.stalls(kind)) for kind in KINDS)
    parts = [
        f"`{parameters.model}`, seed {parameters.seed}, cap {parameters.cap}, ample cap {parameters.ample_cap}: "
        f"{stalled} of {len(results.first_attempts)} first attempts stalled. "
        "A cell has a count of stalls or a mean per stall, then its 95% interval.",
        *_section("All kinds", scores),
    ]
    if found := targets(scores):
        rows = ((t.strategy, t.wanted, t.measured, "yes" if t.holds else "**no**") for t in found)
        parts += ["### Targets", _table(("strategy", "target", "measured", "holds"), rows)]
    for kind, title in KINDS.items():
        of_kind = {name: [item for item in items if item.kind == kind] for name, items in scores.items()}
        if all(of_kind.values()):
            parts += _section(title, of_kind)
    return "\n\n".join(parts) + "\n"


def _section(title: str, scores: Scores) -> list[str]:
    total = len(next(iter(scores.values())))
    rows = ((name, *_cells(items)) for name, items in scores.items())
    return [f"### {title} (n = {total})", _table(("strategy", *_RATES.values(), *_MEANS.values()), rows)]


def _cells(scores: list[Score]) -> Iterable[str]:
    for quality in _RATES:
        count = hits(scores, quality)
        rate = wilson(count, len(scores))
        yield f"{count} ({100 * rate.low:.0f}-{rate.high:.0%})"
    for quantity in _MEANS:
        mean = bootstrap_mean([getattr(item, quantity) for item in scores])
        yield f"{mean.value:.0f} ({mean.low:.0f}-{mean.high:.0f})"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])
