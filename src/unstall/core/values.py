"""Types of settings that take values as people type them: in any case, quoted, with stray spaces or a unit."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}


def bare(value: Any) -> Any:
    """Without the spaces and the quotes that an env file leaves around a value."""
    if not isinstance(value, str):
        return value
    value = value.strip()
    return value[1:-1].strip() if re.fullmatch(r"""(["'])((?!\1).)*\1""", value) else value


def word(value: Any) -> Any:
    return bare(value).lower().replace("-", "_") if isinstance(value, str) else value


def listed(value: Any) -> Any:
    """A list from `a, b`, `a b` or `["a", "b"]`."""
    if not isinstance(value, str):
        return value
    value = bare(value)
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    return [] if value.lower() == "none" else re.findall(r"""[^\s,;"']+""", value)


def _seconds(value: Any) -> Any:
    if isinstance(value, str) and (found := re.fullmatch(r"([\d.]+)\s*([a-z]+)", word(value))):
        unit = _UNITS.get(found[2]) or _UNITS.get(found[2].removesuffix("s"))
        if unit is None:
            raise ValueError("give seconds, or a number with the unit ms, s, m or h")
        return float(found[1]) * unit
    return _number(value)


def _number(value: Any) -> Any:
    if isinstance(value, bool):  # Which pydantic would take for 0 or 1.
        raise ValueError("should be a number")
    return value


def _patch(value: Any) -> Any:
    try:
        # The round trip refuses what only TOML has, such as dates.
        return json.loads(bare(value) if isinstance(value, str) else json.dumps(value))
    except ValueError, TypeError:
        raise ValueError('must be a JSON object, such as {"enable_thinking": false}') from None


def _not_blank(value: str) -> str:
    if not value.strip():
        raise ValueError("must not be blank")
    return value


Count = Annotated[int, BeforeValidator(_number)]
Word = Annotated[str, BeforeValidator(bare), AfterValidator(_not_blank)]
Prose = Annotated[str, AfterValidator(_not_blank)]
Globs = Annotated[tuple[Word, ...], BeforeValidator(listed)]
Seconds = Annotated[float, Field(allow_inf_nan=False, le=10**7), BeforeValidator(_seconds)]
Patch = Annotated[dict[str, Any], BeforeValidator(_patch)]
