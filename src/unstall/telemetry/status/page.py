"""Renders the status page: one HTML document with no script. Jinja escapes every value, such as a model's name."""

import base64
import hashlib
import time
from functools import cache
from importlib.resources import files
from typing import NamedTuple, get_args
from urllib.parse import urlsplit

lazy import jinja2

from unstall.config.settings import Settings
from unstall.config.urls import DEFAULT
from unstall.telemetry.metrics import MAX_MODELS, OTHER_MODEL, printable
from unstall.telemetry.status import words
from unstall.telemetry.status.figures import Figures, by_model, in_all, of_upstream
from unstall.telemetry.status.history import Health, History, Kind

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


class Upstream(NamedTuple):
    name: str
    origin: str  # The rest of its URL can hold a key.
    mode: str
    base_url: str  # For clients, without `/v1`.
    figures: Figures
    health: Health


def render(history: History, settings: dict[str, Settings], address: str) -> str:
    """`settings` are each upstream's. `address` is the host and port at which clients reach the proxy."""
    uptime = (history.clock() - history.began) / 60
    minutes = next((each for each in _MINUTES_A_BAR if uptime <= each * _BARS), _MINUTES_A_BAR[-1])
    models = {model: each for model, each in by_model(history.metrics).items() if each.judged}
    upstreams = [_upstream(history, name, own, address) for name, own in settings.items()]
    failing = [upstream for upstream in upstreams if upstream.health.is_failing]
    findings = sorted(
        history.findings.values(), key=lambda each: (get_args(Kind).index(each.kind), -each.turns.total())
    )
    return _template().render(
        history=history,
        upstreams=upstreams,
        several=len({*settings, *(upstream for upstream, _ in models)}) > 1,
        worst=max(failing, key=lambda each: (each.health.is_down, each.health.failed), default=None),
        failures=sorted((each for each in findings if each.kind == "failure"), key=lambda each: -each.when),
        findings=[each for each in findings if each.kind != "failure"],
        total=in_all(history.metrics),
        models=dict(sorted(models.items(), key=lambda item: (-item[1].stalls, -item[1].judged))),
        highest_rate=max((each.stalls / each.judged for each in models.values()), default=0),
        minutes=minutes,
        periods=history.periods(_BARS, minutes),
    )


def _upstream(history: History, name: str, settings: Settings, address: str) -> Upstream:
    origin = "://".join(urlsplit(settings.upstream)[:2])
    base_url = f"http://{address}" + ("" if name == DEFAULT else f"/to/{name}")
    return Upstream(name, origin, settings.mode, base_url, of_upstream(history.metrics, name), history.health(name))


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, "")
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    jinja.filters |= {"number": "{:,}".format, "of": _percent, "counted": _counted, "utc": _utc, "printable": printable}
    constants = {"STYLE": _STYLE, "NONE": _NONE, "MAX_MODELS": MAX_MODELS, "OTHER_MODEL": OTHER_MODEL}
    return jinja.get_template("page.html", globals=constants | {"tokens": _tokens, "words": words})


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
