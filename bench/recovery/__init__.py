"""The recovery benchmark: cut stalls from a real model's replies, then give every strategy the same stalls.

    runner -> proxy -> shim -> upstream

The shim replays attempt 1 and forwards the retries. Generations are saved as they came, and replies are graded when
the report is made. docs/recovery-benchmark.md has the method.
"""


class BenchError(Exception):
    """A fault that the user can fix; its message is one line."""
