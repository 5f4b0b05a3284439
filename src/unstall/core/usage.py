"""The usage that the client is told of a recovered turn.

Agents read the total as the size of their context, so it counts attempt 1's input and the output that they were sent.
"""

from typing import Any

from unstall.core.reader import Reader
from unstall.wire.json import Json


def shown_usage(first: Reader, winner: Reader, shows_first: bool, cost: float) -> Json | None:
    if not (winner.usage and first.usage):
        return winner.usage
    shown = shows_first and first.thought  # Reasoning that only the usage tells of has reached no client.
    usage = {key: value for key, value in winner.usage.items() if not _is_input(key)}
    for key, value in first.usage.items():
        if _is_input(key):
            usage[key] = value
        elif shown and "tokens" in key:
            usage[key] = _sum(value, usage.get(key))
    if "total_tokens" in usage:
        usage["total_tokens"] = sum(first.tokens() if shown else first.tokens()[:1]) + winner.tokens()[1]
    if "cost" in usage and cost:  # OpenRouter's. Money is no measure of context, so it is the true sum.
        usage["cost"] = cost
    return usage


def _is_input(key: str) -> bool:
    return "prompt" in key or "input" in key or "cache" in key


def _sum(one: Any, other: Any) -> Any:
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: _sum(one.get(key), other.get(key)) for key in one | other}
    if isinstance(one, int) and isinstance(other, int):
        return one + other
    return one if other is None else other
