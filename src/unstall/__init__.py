"""unstall: a reverse proxy that recovers turns in which a reasoning model only thought.

A *turn* is one request to a watched API, and an *attempt* is one generation for it. An attempt that ends with nothing
visible is a *stall*, which has a *cause*. The first visible output *commits* an attempt. A stall is retried along a
ladder of *steps*, most of which add a *nudge* and *carry* the reasoning so far. The retry that commits is *spliced*
onto what the client has seen. One *outcome* records the turn.

`core.turn` is a state machine that makes every decision: events go in, and commands come out. `proxy.driver` carries
them out, and `proxy` does all other I/O. `apis` says how each API is read, asked again and spliced. `telemetry` turns
each outcome into a log line and metrics. A folder imports only from those after it:

    cli > commands > proxy > telemetry > config > apis > core > wire
"""
