"""unstall: an OpenAI-compatible reverse proxy that recovers turns in which a reasoning model only thought.

A *turn* is one request to Chat Completions or Responses, and an *attempt* is one generation for it. An attempt that
ends properly with nothing visible is a *stall*; its *cause* is a silent stop or a spent cap. The first visible output
*commits* an attempt. A stall is retried along a ladder of *steps*, most of which add a *nudge* and *carry* the
reasoning so far. The retry that commits is *spliced* onto what the client has seen. One *outcome* records the turn.

`core` makes every decision and does no I/O: it takes the upstream's bytes and returns the client's (`core.turn`).
`server` runs `app` on uvicorn. `app` serves our own endpoints (`admin`) and makes an `exchange` of every other request.
An exchange relays it, or hands it to `driver`, the one loop that runs a turn's attempts. Both pump bytes from the
`response` of `upstream` (httpx) to `downstream` (ASGI), under the deadlines of `watchdog`. `telemetry` turns each
outcome into a log line and metrics.
"""
