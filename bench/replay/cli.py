"""`scripts/replay FOLDER`: a table by provider, and a line for each recording that failed."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import get_args

import httpx
import uvloop

from bench.replay.recordings import Recording, files_in
from bench.replay.runner import Check, Finding, running
from unstall.commands.client import ODD_REPLY
from unstall.wire.json import UNREADABLE

_HEADS = ("API", "provider", "replies unchanged", "stalls recovered", "server tools not retried")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("scripts/replay", description="Run recorded replies through a real proxy.")
    parser.add_argument(
        "folder", type=Path, help="holds reply bodies as .sse and .json files, in a folder per provider"
    )
    folder = parser.parse_args(arguments).folder.expanduser().resolve()
    if not (paths := files_in(folder)):
        parser.error(f"{folder} is no folder with .sse or .json files")
    return uvloop.run(replay(folder, paths))


async def replay(folder: Path, paths: list[Path]) -> int:
    rows: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    faults = []
    async with running() as runner:
        for path in paths:
            name = repr(str(path.relative_to(folder)))
            try:
                recording = Recording.read(path)
                findings = await runner.run(recording)
            except (OSError, httpx.HTTPError, *UNREADABLE, *ODD_REPLY) as error:
                faults.append(f"{name}: cannot be replayed: {type(error).__name__}: {error}")
                continue
            rows[recording.dialect.name, path.parent.name] += findings
            faults += [f"{name}: should be {check}, but {fault}" for check, fault in findings if fault]
    print(_table(rows), *faults, sep="\n")
    return int(bool(faults))


def _table(rows: dict[tuple[str, str], list[Finding]]) -> str:
    totals: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for (api, _), findings in sorted(rows.items()):
        totals[api, "(all)"] += findings
    lines = [_HEADS, *((*key, *_scores(findings)) for key, findings in (*sorted(rows.items()), *totals.items()))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)


def _scores(findings: list[Finding]) -> list[str]:
    columns = [[fault for check, fault in findings if check == column] for column in get_args(Check.__value__)]
    return [f"{faults.count(None)}/{len(faults)}" if faults else "-" for faults in columns]
