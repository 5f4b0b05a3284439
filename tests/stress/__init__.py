"""Runs that put the proxy under faults, load and odd input. `scripts/stress NAME` starts one.

`stories` makes seeded turns, `traffic` plays both their ends over sockets, and `verdict` holds each to the promises.
`faults`, `streams`, `soak`, `bombs` and `restart` are built on those. `fuzz` and `growth` drive the core without I/O.
Each run returns a `Report`.
"""

from dataclasses import dataclass

MB = 2**20


@dataclass
class Report:
    figures: dict
    problems: list  # Empty when the run has passed.
