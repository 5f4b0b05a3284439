"""Renders the status page: one HTML document with no script. Jinja escapes every value, such as a model's name."""

import base64
import hashlib
import time
from functools import cache
from importlib.resources import files

lazy import jinja2

from unstall.telemetry.metrics import MAX_MODELS, OTHER_MODEL, printable
from unstall.telemetry.status.figures import by_model, in_all
from unstall.telemetry.status.history import History

_STYLE = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
HEADERS = {
    "content-security-policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_NONE = "\N{EN DASH}"
_BARS = 60
_MINUTES_A_BAR = (1, 3, 6, 12, 24)


def render(history: History, mode: str, address: str) -> str:
    """`address` is the host and port at which clients reach the proxy."""
    uptime = (history.clock() - history.began) / 60
    minutes = next((each for each in _MINUTES_A_BAR if uptime <= each * _BARS), _MINUTES_A_BAR[-1])
    models = {model: each for model, each in by_model(history.metrics).items() if each.answered}
    return _template().render(
        history=history,
        mode=mode,
        address=address,
        total=in_all(history.metrics),
        skipped=sum(history.metrics.reasons["failed", reason] for reason in ("retry_budget", "retry_after")),
        empty=history.metrics.reasons["left_alone", "empty"],
        models=dict(sorted(models.items(), key=lambda item: (-item[1].stalls, -item[1].answered))),
        highest_rate=max((each.stalls / each.answered for each in models.values()), default=0),
        minutes=minutes,
        periods=history.periods(_BARS, minutes),
    )


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, "")
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    jinja.filters |= {"number": "{:,}".format, "of": _percent, "counted": _counted, "utc": _utc, "printable": printable}
    constants = {"STYLE": _STYLE, "NONE": _NONE, "MAX_MODELS": MAX_MODELS, "OTHER_MODEL": OTHER_MODEL}
    return jinja.get_template("page.html", globals=constants | {"tokens": _tokens})


def _tokens(tokens: int, retries: int, unmetered: int) -> str:
    if not unmetered:
        return f"{tokens:,}"
    return "unknown" if unmetered == retries else f"≥ {tokens:,}"


def _percent(part: int, whole: int) -> str:
    """Says 0% or 100% only when that is exact."""
    if not whole:
        return _NONE
    if part in (0, whole):
        return f"{part // whole:.0%}"
    return "<0.1%" if part * 1000 < whole else f"{min(part / whole, 0.999):.1%}"


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _utc(when: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.gmtime(when))
