"""`unstall check`: the settings in force with their sources, and whether each upstream answers."""

import asyncio
import json
import sys
from collections.abc import Iterator

from unstall.config.settings import TABLES, Settings
from unstall.config.sources import Sources
from unstall.config.urls import shown
from unstall.core.commands import Failure
from unstall.proxy.targets import Target, Targets

_VALUE_WIDTH = 44  # A longer value pushes only its own source to the right.


def check(**flags: object) -> None:
    sources = Sources(flags)
    settings = sources.settings()
    targets = Targets(settings)
    rows = [(_name(place), _value(place, value), sources.origin(*place)) for place, value in _values(settings)]
    width = max(len(name) for name, _, _ in rows)
    for name, value, origin in sorted(rows, key=lambda row: row[2] is None):
        print(f"{name:<{width}}  {value:<{_VALUE_WIDTH}}  {origin or 'default'}")
    print(flush=True)
    answers = asyncio.run(_ask_all(targets))
    for target, (_, words) in zip(targets.by_name.values(), answers, strict=True):
        print(f"upstream {target.name}, {shown(target.settings.upstream)}: {words}")
    if not answers:
        print("No upstream is set. `unstall serve` needs one; `unstall run` does not.")
    sys.exit(0 if answers and all(good for good, _ in answers) else 1)


def _values(settings: Settings) -> Iterator[tuple[tuple[str, ...], object]]:
    yield from (((name,), value) for name, value in settings.model_dump(mode="json", exclude=set(TABLES)).items())
    for kind in TABLES:
        for entry, table in getattr(settings, kind).items():
            values = table.model_dump(mode="json", exclude_unset=True)
            yield from (((kind, entry, name), value) for name, value in values.items())


def _name(place: tuple[str, ...]) -> str:
    return ".".join(json.dumps(part) if index == 1 else part for index, part in enumerate(place))


def _value(place: tuple[str, ...], value: object) -> str:
    if place[-1] in ("upstream", "url"):
        url = str(value)
        value = f"{shown(url)}?..." if "?" in url else url or None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "unset" if value is None else json.dumps(value)


async def _ask_all(targets: Targets) -> list[tuple[bool, str]]:
    try:
        return await asyncio.gather(*map(_ask, targets.by_name.values()))
    finally:
        await targets.close()


async def _ask(target: Target) -> tuple[bool, str]:
    """Asks for the list of models, without a key: unstall has none of its own."""
    seconds = 2 * target.settings.connect_timeout
    try:
        async with asyncio.timeout(seconds):
            response = await target.upstream.send("GET", target.routes.url("/v1/models", ""), [], b"")
    except Failure as failure:
        return False, failure.message.removeprefix("unstall: ")
    except TimeoutError:
        return False, f"no answer within {seconds:g} s"
    response.close()
    status, is_page = response.status, b"html" in dict(response.headers).get(b"content-type", b"")
    if status in (401, 403):
        return True, f"answers, and wants a key (HTTP {status})"
    if status >= 500:
        return False, f"answers with an error (HTTP {status})"
    if 300 <= status < 400 or (status < 300 and is_page):
        return False, f"answers with a {'web page' if status < 300 else 'redirect'} (HTTP {status}); check the URL"
    if status >= 400:  # Many servers of Anthropic's API have no such list.
        return True, f"answers, but lists no models (HTTP {status}); if it should, check the URL's path"
    return True, "answers"
