"""The status page, as one HTML document with no script. Only `address` and models' names come from clients."""

import base64
import hashlib
import time
from collections.abc import Iterable
from html import escape
from importlib.resources import files

from unstall.core.outcome import Outcome
from unstall.telemetry.metrics import MAX_MODELS, OTHER_MODEL, printable
from unstall.telemetry.status import chart
from unstall.telemetry.status.figures import Figures, by_model, in_all
from unstall.telemetry.status.history import History

_STYLE = files("unstall.telemetry.status").joinpath("page.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
HEADERS = {
    "content-security-policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_NONE = "\N{EN DASH}"
_CAUSES = {"stop": "silent stop", "cap": "cap spent"}


def render(history: History, mode: str, address: str) -> str:
    """`address` is the host and port at which clients reach the proxy."""
    total = in_all(history.metrics)
    parts = [_verdict(total, mode, address, history.metrics.reasons["left_alone", "empty"])]
    if total.answered:
        parts += [_tiles(total), chart.over_time(history), _models(by_model(history.metrics))]
    if history.stalls:
        parts.append(_latest(history.stalls))
    # Without an icon of its own, a browser asks for /favicon.ico, and we would relay that to the upstream.
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="30">
<link rel="icon" href="data:,">
<title>unstall</title>
<style>{_STYLE}</style>
<header><b>unstall</b> <span class="tag">mode: {mode}</span>
<span class="since">This process, since {_time(history.began)} UTC</span></header>
<main>{"".join(parts)}</main>
<footer>A stall is a turn in which the model only thought: no text, no tool call, and no error.</footer>
</html>
"""


def _verdict(total: Figures, mode: str, address: str, empty: int) -> str:
    stalled = f"{total.stalls:,} of {_count(total.answered, 'turn')} stalled"
    if not total.turns and mode == "off":
        title, text = "Nothing is watched", "Set <code>mode</code> to <code>observe</code> or <code>recover</code>."
    elif not total.turns:
        title = "No turns yet"
        text = (
            f"Set your client's base URL to <code>http://{escape(address)}/v1</code> and work as usual. "
            "Each Chat Completions or Responses turn is counted here when it ends."
        )
    elif not total.answered:
        title, text = "No turn has been answered yet", "Check <code>upstream</code> and the client's key."
    elif not total.stalls:
        title = f"No stall in {_count(total.answered, 'turn')}"
        # The rule of three: with no event in n trials, a rate above 3/n is unlikely (95%).
        text = (
            f"If this traffic is typical, your stall rate is likely below {_percent(3, total.answered)}."
            if total.answered >= 100
            else "That is too few to rule stalls out. Keep it running under your usual work."
        )
    elif total.observed == total.stalls:
        title = f"You have this problem: {stalled}"
        text = "Each time, the client got a reply with no answer in it. Nothing was retried."
        if mode != "recover":
            text += " Set <code>mode</code> to <code>recover</code> to retry such turns."
    else:
        title = f"{stalled}, and {total.recovered:,} {'was' if total.recovered == 1 else 'were'} recovered"
        rest = (
            (total.tried - total.recovered, "could not be recovered"),
            (total.observed, "only observed"),
            (total.stalls - total.tried - total.observed, "cancelled"),
        )
        text = ", ".join(f"{count:,} {what}" for count, what in rest if count)
        text = f"The other stalls: {text}." if text else "Each of them reached its client as an ordinary answer."
    if unanswered := total.turns - total.answered:
        text += f" Not counted: {_count(unanswered, 'turn')} that failed or that the client left; the log says why."
    if empty:
        text += f" Empty with no sign of reasoning: {_count(empty, 'turn')}; see <code>recover_empty</code>."
    return f'<h1>{title}</h1><p id="advice">{text}</p>'


def _tiles(total: Figures) -> str:
    causes = f"{_count(total.stalls - total.at_cap, 'silent stop')}, {_count(total.at_cap, 'spent cap')}"
    recovered = f"{total.recovered:,} of {_count(total.tried, 'stall')}" if total.tried else "nothing retried"
    retries = _count(total.retries, "retry", "retries")
    if total.unmetered:
        retries += f", of which {total.unmetered:,} reported no usage"
    tiles = (
        ("Stall rate", _percent(total.stalls, total.answered), causes),
        ("Recovery rate", _percent(total.recovered, total.tried), recovered),
        ("Extra tokens", _tokens(total.extra_input + total.extra_output, total.retries, total.unmetered), retries),
    )
    cells = (f"<div><dt>{name}</dt><dd><b>{value}</b> {note}</dd></div>" for name, value, note in tiles)
    return f"<dl>{''.join(cells)}</dl>"


def _models(models: dict[str, Figures]) -> str:
    ranked = sorted(models.items(), key=lambda item: (-item[1].stalls, -item[1].answered))
    ranked = [(model, each) for model, each in ranked if each.answered]
    highest = max(each.stalls / each.answered for _, each in ranked)
    rows = (
        (
            _name(model),
            f"{each.answered:,}",
            f"{each.stalls:,}",
            _percent(each.stalls, each.answered) + chart.stall_rate(each, highest),
            _percent(each.recovered, each.tried),
            f"{each.retries:,}",
            _tokens(each.extra_input, each.retries, each.unmetered),
            _tokens(each.extra_output, each.retries, each.unmetered),
        )
        for model, each in ranked
    )
    heads = ("Model", "Turns", "Stalls", "Stall rate", "Recovery rate", "Retries", "Extra input", "Extra output")
    note = "Extra input and output are the tokens billed for retries."
    if any(each.unmetered for _, each in ranked):
        note += " ≥ and “unknown” mark a model with retries that reported no usage."
    if OTHER_MODEL in dict(ranked):
        note += f" {OTHER_MODEL} is every model after the first {MAX_MODELS}, and turns that named none."
    return _table("models", "Models", heads, rows) + f'<p class="note">{note}</p>'


def _latest(stalls: Iterable[tuple[float, Outcome]]) -> str:
    rows = (
        (
            _name(stall.model),
            _time(when),
            stall.api,
            _CAUSES[str(stall.cause)],
            f'<i class="{"won" if stall.result == "recovered" else "lost"}"></i>{stall.result}'
            + (f" <small>{escape(stall.reason)}</small>" if stall.reason else ""),
            ", ".join(stall.steps) or _NONE,
            _NONE if stall.recovery_seconds is None else f"{stall.recovery_seconds:.1f} s",
            _tokens(stall.extra_input + stall.extra_output, len(stall.steps), stall.unmetered_retries),
        )
        for when, stall in stalls
    )
    heads = ("Model", "Ended (UTC)", "API", "Cause", "Outcome", "Steps", "Extra time", "Extra tokens")
    return _table("latest", "Latest stalls", heads, rows)


def _table(id: str, title: str, heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    # On a narrow window each row becomes a card, whose cells show their `data-name`.
    lines = []
    for name, *cells in rows:
        named = (f'<td data-name="{head}">{cell}</td>' for head, cell in zip(heads[1:], cells, strict=True))
        lines.append(f'<tr><th scope="row">{name}</th>{"".join(named)}</tr>\n')
    head = "".join(f'<th scope="col">{head}</th>' for head in heads)
    return f'<h2>{title}</h2><table id="{id}"><thead><tr>{head}</tr></thead><tbody>{"".join(lines)}</tbody></table>'


def _name(model: str) -> str:
    text = escape(printable(model)) or _NONE
    return f'<bdi title="{text}">{text}</bdi>'


def _tokens(tokens: int, retries: int, unmetered: int) -> str:
    if not unmetered:
        return f"{tokens:,}"
    return "unknown" if unmetered == retries else f"≥ {tokens:,}"


def _percent(part: int, whole: int) -> str:
    """Never rounded to none or to all."""
    if not whole:
        return _NONE
    if part in (0, whole):
        return f"{part // whole:.0%}"
    return "&lt;0.1%" if part * 1000 < whole else f"{min(part / whole, 0.999):.1%}"


def _count(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _time(when: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.gmtime(when))
