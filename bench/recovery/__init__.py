"""The recovery benchmark: collect real stalls, then give every strategy the same stalled first attempts.

    runner -> unstall serve -> shim -> upstream

The shim replays the recorded attempt 1 and forwards the retries. Replies go to an append-only file as they came, and
are graded when the report is made. docs/recovery-benchmark.md has the method.
"""


class BenchError(Exception):
    """A fault that the user can fix; its message is one line."""
