"""Each reason and each cause in words, with what helps. The page sets `this` as code."""
# ruff: noqa: E501

from typing import NamedTuple

from unstall.core.outcome import Outcome
from unstall.core.policy import Cause


class Words(NamedTuple):
    what: str
    help: str = ""  # Empty when there is nothing to change.


_REPLAY = (
    "Run with `--capture DIR`, and give such a turn's file to `unstall doctor --replay` to find a step that works."
)
_CHECK = "`unstall check` says whether it answers."
_ITS_LOG = "Look in the upstream's own log."
_BUG = "Please report the log's `crash` line."
_HOLD = "Raise `max_held_bytes`, `max_event_bytes` or `max_held_total_bytes`."
_MORE = "Raise `max_retries`, or set a `fallback_model`."

CAUSES: dict[Cause, tuple[str, str]] = {  # One, and several.
    "stop": ("silent stop", "silent stops"),
    "cap": ("spent cap", "spent caps"),
    "loop": ("loop", "loops"),
    "cut": ("cut", "cuts"),
    "empty": ("empty reply", "empty replies"),
}

# Why a turn says nothing about stalls.
FAILURES = {
    "upstream_unreachable": Words("The upstream could not be reached.", f"Start it, or correct `upstream`. {_CHECK}"),
    "upstream_timeout": Words("The upstream did not answer in time.", "If it is only slow, raise `connect_timeout` or `upstream_timeout`."),
    "upstream_cut": Words("The upstream broke the connection.", f"{_ITS_LOG} A load balancer may also be cutting long replies."),
    "upstream_invalid": Words("The upstream did not answer in HTTP.", "Check the port in `upstream`, and whether it should be `http` or `https`."),
    "status_2xx": Words("The upstream answered with a status that carries no reply.", _CHECK),
    "status_3xx": Words("The upstream answered with a redirect.", "Set `upstream` to where it leads, often the same address with `https`."),
    "status_401": Words("The upstream refused the key.", "Check the client's key: unstall sends it on, and has none of its own."),
    "status_404": Words("The upstream does not know the path or the model.", "Check the model's name, and whether `upstream` should end in `/v1`."),
    "status_429": Words("The upstream limited the rate, or a quota is spent.", "Send less, or raise the limit with the provider."),
    "status_4xx": Words("The upstream refused the request.", "The client got the upstream's own error, which says why."),
    "status_5xx": Words("The upstream failed.", _ITS_LOG),
    "error_event": Words("The upstream sent an error in place of an answer.", _ITS_LOG),
    "unreadable": Words("The reply was not one of this API: a web page, or compressed, or malformed.", "Check that `upstream` is the API's address and not a site's or a login page's."),
    "no_finish": Words("The reply ended with no output and no finish.", f"{_ITS_LOG} If the model had begun to think, check that `steps_after_cut` is not empty."),
    "unknown_finish": Words("The reply ended with no output, for a reason that unstall does not know.", _ITS_LOG),
    "unreadable_request": Words("The request was not JSON that unstall can read, so it passed unwatched.", "Check the client's body and its `Content-Encoding`."),
    "request_too_large": Words("The request was too large.", "Raise `max_request_bytes`."),
    "client_timeout": Words("The client paused too long while sending or reading.", "Raise `client_timeout`."),
    "invalid_header": Words("A header for unstall had a value that it does not know.", "Send `x-unstall` as `off`, `observe` or `recover`."),
    "invalid_path": Words("The path was not allowed.", "Take any `..` out of the client's base URL."),
    "holding_limit": Words("The turn passed a memory limit, so it went unwatched.", _HOLD),
    "shutting_down": Words("unstall was shutting down.", "Raise `shutdown_grace`."),
    "internal_error": Words("The turn met a bug in unstall.", _BUG),
    "cancelled": Words("The client left before any output.", "If nobody cancelled it, raise the client's time-out."),
}  # fmt: skip

# Why a stall was not recovered.
UNRECOVERED = {
    "exhausted": Words("Every retry stalled too.", f"The upstream may ignore the switch that turns thinking off. {_REPLAY}"),
    "observed": Words("It was only observed.", "Set `mode` to `recover`, and send no `x-unstall: observe`."),
    "no_ladder": Words("No step is set for this cause.", "Take out the empty `steps_after_` setting."),
    "no_retries": Words("Retries are turned off.", "Raise `max_retries` above 0."),
    "cancelled": Words("The client left during the recovery.", "If nobody cancelled it, raise the client's time-out."),
    "retry_budget": Words("It was not retried further: too many retries for this key and model had failed.", f"The budget refills by itself, and `retry_budget` sets its size. {_REPLAY}"),
    "retry_after": Words("It was not retried further: the upstream had asked for a long pause.", "Send less, or raise the rate limit with the provider."),
    "recovery_timeout": Words("No retry answered in time.", "Raise `recovery_timeout`. A reply that is not streamed must also fit in the client's own time-out."),
    "status_4xx": Words("The upstream refused the retry.", f"The turn's log line has its error code. {_REPLAY}"),
    "status_429": Words("The upstream limited the rate of the retry.", "Send less, or raise the limit with the provider."),
    "status_5xx": Words("The upstream failed on the retry.", f"{_ITS_LOG} The turn's log line has its request id."),
    "error": Words("The upstream sent an error during the retry.", "The turn's log line has its error code."),
    "no_finish": Words("The retry's reply broke off.", _ITS_LOG),
    "unreadable": Words("The retry's reply could not be read.", "Run with `--capture DIR` to see it."),
    "refusal": Words("The model refused on the retry."),
    "filter": Words("A content filter stopped the retry.", "If it is the carried reasoning that trips it, set `carry_chars` to 0."),
    "early_end": Words("The retry would have ended the job too soon, so it was withheld.", "Raise the client's cap, or `max_retries`."),
    "call_as_text": Words("The retry wrote its tool call as text.", f"Check the server's tool parser. {_MORE}"),
    "repeat_as_text": Words("The retry wrote, as text, a call that had already run.", _MORE),
    "other_role": Words("The retry made up a tool's result or the user's next message.", _MORE),
    "repeated_call": Words("The retry repeated a call that had already run.", "If that is harmless, name the tool in `repeatable_tools`."),
    "unchecked_call": Words("The retry's call might have repeated one in a stored turn that could not be fetched.", "Send the whole history with `store: false`, or name the tool in `repeatable_tools`."),
    "bad_arguments": Words("The retry's tool call was not valid JSON.", _MORE),
    "missing_call": Words("The retry did not call the required tool.", _MORE),
    "bad_format": Words("The retry did not follow the required format.", _MORE),
    "cut_off": Words("The cap cut off the retry's tool call or JSON.", "Raise the client's cap, or add `raise_cap` to `steps_after_cap`."),
    "holding_limit": Words("The recovery passed a memory limit.", _HOLD),
}  # fmt: skip

# Why a reply with no output was not taken for a stall.
LEFT_ALONE = {
    "empty": Words("The reply was empty, with no sign that the model had thought.", "To retry these too, set `recover_empty` to `true`."),
    "probe": Words("The cap was 64 tokens or less, which unstall takes for a probe.", "If an answer was wanted, raise the client's cap."),
    "several_choices": Words("The request asked for several choices.", "Ask for one at a time: leave `n` out."),
    "stop_string": Words("One of the client's stop strings matched in the reasoning.", "Take it out of the request."),
    "prefill": Words("The request ended in the assistant's own words.", "End it in a user's message or a tool's result."),
    "conversation": Words("The upstream keeps the conversation, so a retry would stay in it.", "Send the history, or `previous_response_id`."),
    "thread": Words("The upstream keeps the thread, so a retry would stay in it.", "Send the history with each request."),
    "resumption": Words("The reply can be resumed at the upstream, which a retry would break."),
    "fallback_credit_token": Words("The request spends a credit that a retry could not."),
    "background": Words("The request runs in the background."),
    "prewarm": Words("The request only warms the cache."),
    "compaction": Words("The request compacts the history."),
    "silent_after_tool": Words("It followed a tool in `silent_after_tools`."),
    "meant_silence": Words("Asked again, the model said that it meant to be silent."),
    "end_turn": Words("The upstream said that the model has more to come."),
    "refusal": Words("The model refused."),
    "filter": Words("A content filter stopped the reply."),
}  # fmt: skip

# What a stall that was recovered, or not, still says about the set-up.
HINTS = {
    "cap": Words("The model spent its whole cap thinking.", "Raise the client's cap or lower its reasoning effort, and these need no retry."),
    "loop": Words("The model's reasoning went round in a circle.", "Use the sampling settings that the model's makers advise; a temperature of 0 invites loops."),
    "cut": Words("The upstream broke off, or fell silent, while the model was thinking.", f"{_ITS_LOG} If it only pauses for long, raise `idle_timeout`."),
    "empty": Words("The reply had nothing at all, where a call or JSON was due.", "If that is meant, name the tool before it in `silent_after_tools`, or set `recover_empty` to `false`."),
    "cut_short": Words("The cap cut a recovered reply short.", "Raise the client's cap."),
    "unmetered": Words("A retry reported no usage, so its cost is unknown.", "The upstream sent none although it was asked, or the retry failed or was ended early. To find it on the bill, use `upstream_request_id` in the log."),
}  # fmt: skip


def status_reason(outcome: Outcome) -> str | None:
    """The outcome's reason, with an HTTP status reduced to its class unless it has a meaning of its own."""
    if not (status := outcome.refused_with):
        return outcome.reason
    return {401: "status_401", 403: "status_401", 404: "status_404", 429: "status_429"}.get(status) or f"status_{status // 100}xx"  # fmt: skip


def of_failure(outcome: Outcome) -> Words:
    return _looked_up(status_reason(outcome) or outcome.result, FAILURES)


def of_left_alone(outcome: Outcome) -> Words:
    return _looked_up(outcome.reason or "", LEFT_ALONE)


def of_unrecovered(outcome: Outcome) -> Words:
    reason = status_reason(outcome) or outcome.result
    if reason == "observed" and outcome.mode == "recover":
        reason = "no_ladder"
    elif reason == "exhausted" and not outcome.steps:
        reason = "no_retries"
    return _looked_up(reason, UNRECOVERED, FAILURES, LEFT_ALONE)


def _looked_up(reason: str, *tables: dict[str, Words]) -> Words:
    return next((table[reason] for table in tables if reason in table), Words(f"The log gives the reason `{reason}`."))
