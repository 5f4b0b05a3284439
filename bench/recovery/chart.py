"""The chart, as SVG: outcomes on the left, their cost on the right."""

from html import escape

from bench.recovery.grade import JOB_VERDICTS, TASK_VERDICTS
from bench.recovery.intervals import Estimate, bootstrap_mean, wilson
from bench.recovery.results import Parameters
from bench.recovery.scores import Score, Scores, hits, of_kinds
from bench.recovery.strategies import DEFAULTS, NOT_STALLED, PRESETS
from bench.recovery.tasks import TASK_KINDS

# These stay apart for colour-blind readers.
_FILLS = {
    "right": "#2b6cb0",
    "wrong": "#dd6b20",
    "ended early": "#dd6b20",
    "repeated": "#702459",
    "other": "#f6d58e",
    "empty": "#d9dee5",
}
_INK, _MUTED, _COST = "#1a202c", "#5a6577", "#a0aec0"
_LABELS = {
    DEFAULTS: "unstall defaults",
    "defaults+hidden-cap": "defaults, hidden server cap",
    "defaults+hidden-reasoning": "defaults, no reasoning to carry",
    "defaults+hidden-server": "defaults, unknown server",
    NOT_STALLED: "the model, not stalled",
} | {name: f"preset: {name}" for name in PRESETS}
_WIDTH, _TOP, _ROW, _BAR = 900, 98, 34, 22
_OUTCOME_X, _OUTCOME_WIDTH = 216, 370
_COST_X, _COST_WIDTH = 700, 150


def chart(parameters: Parameters, scores: Scores) -> str:
    """Of the jobs with a step left, or else the tasks, or else the finished jobs."""
    jobs, tasks = of_kinds(scores, "step"), of_kinds(scores, *TASK_KINDS)
    scores = jobs or tasks or scores
    verdicts = TASK_VERDICTS if scores is tasks else JOB_VERDICTS
    costs = {name: bootstrap_mean([item.output_tokens for item in items]) for name, items in scores.items()}
    scale = _COST_WIDTH / max(1.0, *(cost.high for cost in costs.values()))
    height = _TOP + _ROW * len(scores) + 12
    title = "An agent's next move after a stall in mid-job" if jobs else "What the client gets after a stall"
    setting = f"{parameters.model}, cap {parameters.cap} tokens. Whiskers are 95% intervals."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}">',
        f"<title>{title}</title>",
        _box(0, 0, _WIDTH, height, "#fff"),  # Its own background keeps it readable on a dark page.
        _text(20, 30, title, 'font-size="17" font-weight="bold"'),
        _text(20, 51, setting, f'fill="{_MUTED}"'),
        _text(_COST_X, _TOP - 12, "extra output tokens, mean"),
    ]
    x = _OUTCOME_X
    for verdict in verdicts:
        parts += [_box(x, _TOP - 23, 12, 12, _FILLS[verdict]), _text(x + 17, _TOP - 12, verdict)]
        x += 32 + 7 * len(verdict)
    for position, (name, items) in enumerate(scores.items()):
        parts += _row(_TOP + _ROW * position, name, items, costs[name], scale)
    return "\n".join([*parts, "</svg>\n"])


def _row(y: float, name: str, scores: list[Score], cost: Estimate, scale: float) -> list[str]:
    weight = 'font-weight="bold"' if name == DEFAULTS else ""
    parts = [_text(_OUTCOME_X - 12, y + 16, _LABELS.get(name, name), f'text-anchor="end" {weight}')]
    x: float = _OUTCOME_X
    for verdict, fill in _FILLS.items():
        if width := _OUTCOME_WIDTH * hits(scores, verdict) / len(scores):
            parts.append(_box(x, y, width, _BAR, fill))
            x += width
    right = hits(scores, "right")
    return [
        *parts,
        _whisker(_OUTCOME_X, y, wilson(right, len(scores)), _OUTCOME_WIDTH),
        _text(x + 8, y + 16, f"{right} of {len(scores)} right", weight),
        _box(_COST_X, y, cost.value * scale, _BAR, _COST),
        _whisker(_COST_X, y, cost, scale),
        _text(_COST_X + cost.high * scale + 7, y + 16, f"{cost.value:.0f}", weight),
    ]


def _whisker(x: float, y: float, estimate: Estimate, scale: float) -> str:
    low, high, middle = x + estimate.low * scale, x + estimate.high * scale, y + _BAR / 2
    path = f"M{low:.1f} {middle - 4}v8m0 -4H{high:.1f}m0 -4v8"
    return f'<path d="{path}" fill="none" stroke="{_INK}" stroke-width="1.3"/>'


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
