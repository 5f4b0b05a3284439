"""The status page's drawings, in SVG. Lengths are percentages, so they fit any width and their text keeps its size."""

from unstall.telemetry.status.figures import Figures
from unstall.telemetry.status.history import History

_BARS = 60
_MINUTES_A_BAR = (1, 3, 6, 12, 24)


def over_time(history: History) -> str:
    """Stalls above turns, each on a scale of its own: on a shared one, a stall rate of 1% would not show."""
    uptime = (history.clock() - history.began) / 60
    minutes = next((each for each in _MINUTES_A_BAR if uptime <= each * _BARS), _MINUTES_A_BAR[-1])
    periods = history.periods(_BARS, minutes)
    most_stalls, most_turns = max(p.stalls for p in periods), max(p.answered for p in periods)
    stalls, turns = [], []
    for index, period in enumerate(periods):
        if period.answered:
            title = (
                f"<title>{period.answered:,} turns, {period.stalls:,} stalled, {period.recovered:,} recovered</title>"
            )
            stalls.append(_bar("lost", index, period.stalls, most_stalls, title))
            stalls.append(_bar("won", index, period.recovered, most_stalls, title))
            turns.append(_bar("plain", index, period.answered, most_turns, title))
    each, hours = "minute" if minutes == 1 else f"{minutes} minutes", minutes * _BARS / 60
    return f"""<figure>
<figcaption><span>Stalls per {each} (peak {most_stalls:,})</span>
<span><i class="won"></i>recovered <i class="lost"></i>not recovered</span></figcaption>
<svg id="stalls" role="img" aria-label="Stalls over time">{"".join(stalls)}</svg>
<p>Turns per {each} (peak {most_turns:,})</p>
<svg id="turns" role="img" aria-label="Turns over time">{"".join(turns)}</svg>
<p><span>{hours:g} h ago</span><span>{f"{hours / 2:g} h" if hours > 1 else "30 min"} ago</span><span>now</span></p>
</figure>"""


def _bar(kind: str, index: int, value: int, most: int, title: str) -> str:
    if not value:
        return ""
    slot, height = 100 / _BARS, max(100 * value / most, 1)
    place = f'x="{index * slot:.2f}%" width="{slot * 0.8:.2f}%" y="{100 - height:.1f}%" height="{height:.1f}%"'
    return f'<rect class="{kind}" {place}>{title}</rect>'


def stall_rate(figures: Figures, highest: float) -> str:
    """A model's stall rate beside the `highest` of any model, with the part that was recovered."""
    if not figures.stalls:
        return ""
    scale = 100 / figures.answered / highest
    parts = (("lost", figures.stalls), ("won", figures.recovered))
    bars = "".join(f'<rect class="{kind}" width="{count * scale:.1f}%" height="100%"/>' for kind, count in parts)
    return f'<svg aria-hidden="true">{bars}</svg>'
