"""The speed benchmark: what a hop costs, for unstall and its peers side by side. Run it with `scripts/bench-speed`.

    load (this process)  ->  a peer (its own process)  ->  upstream (its own process)

`workloads` is the data. `history` and `replies` build a workload's bytes, and `lanes` deals them out, one lane to a
connection. While the clock runs, `load` and `upstream` only move those bytes and note the time. Afterwards `verify`
reads every reply, `measure` turns the notes into one sample, and `report` sets the samples beside the goals.
"""
