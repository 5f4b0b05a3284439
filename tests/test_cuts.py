"""An upstream that breaks off in mid-thought, and the failures that stay as they are."""

import asyncio

import pytest

from tests.harness.transcript import END, Transcript, head_of
from tests.harness.upstream import CUT, HANG, RESET, SSE, Reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, RESPONSES, chunk, event, stream
from unstall.core.commands import Abort, Ask, Failure

BROKEN = Failure(502, "upstream_cut", "")


def thinking(wire, *then, text=""):
    """A stream up to the middle of its second sentence, or of its text."""
    pieces = wire.reply("Six sevens. That is 4 and 2.", text).pieces
    last = next(at for at, piece in enumerate(pieces) if (text.split()[0] if text else " is").encode() + b'"' in piece)
    return Reply([*pieces[: last + 1], *then], SSE)


def error(wire, **fields):
    return event({"error": fields} if wire.api == "chat" else {"type": "error", "error": fields})


PASSING = [
    {"type": "overloaded_error", "message": "Overloaded"},
    {"type": "server_error", "message": "The server had an error while processing your request."},
    {"code": 502, "message": "Provider returned error"},
    {"status": "UNAVAILABLE", "message": "Try again later."},
    {"message": "Upstream timed out"},
]
LASTING = [
    {"type": "invalid_request_error", "message": "Internal error in your schema"},
    {"code": 400, "message": "The model is unavailable to you"},
    {"code": "content_filter", "type": "server_error"},
    {"code": "insufficient_quota", "type": "server_error"},
    {"code": "rate_limit_exceeded", "message": "Overloaded"},
    {"code": 500, "message": "The context length is exceeded"},
    {"code": 500, "message": "litellm.ContentPolicyViolationError: blocked"},
    {"type": "api_error", "message": "Content Exists Risk"},
    {"type": "api_error", "message": "Output blocked by content filtering policy"},
    {"code": 503, "message": "You exceeded your current quota"},
    {"message": "Something"},
]
WAYS = {
    "a closed connection": lambda wire: [CUT],
    "a reset": lambda wire: [0.05, RESET],
    "half an event": lambda wire: [b'data: {"id', CUT],
    "half an event and a clean end": lambda wire: [b'data: {"id'],
    "no finish": lambda wire: [],
    "silence": lambda wire: [HANG],
    "an error and an open connection": lambda wire: [error(wire, **PASSING[0]), HANG],
    **{str(fields): lambda wire, fields=fields: [error(wire, **fields)] for fields in PASSING},
}


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("way", WAYS)
async def test_a_cut_is_recovered_from_the_last_whole_sentence(streamed, upstream, serve, way, stream_mode):
    upstream.script(thinking(streamed, *WAYS[way](streamed)), streamed.reply(text="42"))
    proxy = await serve(stream_mode=stream_mode, idle_timeout=0.1 if way == "silence" else 60)

    response = await proxy.ask(streamed)

    seen = streamed.read(response)
    assert (seen.text, seen.unstall["cause"], seen.unstall["steps"]) == ("42", "cut", ["nudge"])
    assert b'"error"' not in response.content
    assert streamed.added(upstream.requests[1].json, streamed.request())[0] == ("assistant", "Six sevens.")
    if HANG in WAYS[way](streamed):
        await asyncio.wait_for(upstream.requests[0].dropped.wait(), 10)


async def test_a_failed_response_is_a_cut(upstream, proxy):
    failed = RESPONSES.reply("Hm.", status="failed", error={"code": "server_error", "message": "Sorry"})
    upstream.script(failed, RESPONSES.reply(text="42"))
    assert RESPONSES.read(await proxy.ask(RESPONSES)).text == "42"


async def test_inline_thinking_that_was_cut_is_closed(streamed, upstream, proxy):
    upstream.script(thinking(streamed, CUT, text="<think>Hm. So"), streamed.reply(text="42"))
    assert streamed.read(await proxy.ask(streamed)).text == "<think>Hm.</think>42"


@pytest.mark.parametrize("on_exhausted", ["pass", "error"])
@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("way", ["reset", "half an event", "half an event and a clean end", "no finish", "error"])
def test_when_recovery_fails_the_client_gets_the_original_failure(streamed, way, stream_mode, on_exhausted):
    rest = error(streamed, **PASSING[0]) if way == "error" else b'data: {"id' * way.startswith("half")
    first, breaks = thinking(streamed, rest), way in ("reset", "half an event")
    turn = Transcript(streamed, stream_mode=stream_mode, on_exhausted=on_exhausted)
    turn.send(head_of(first), first.body, BROKEN if breaks else END)

    commands = turn.reply(refusal(status=500))

    assert (turn.written, Abort() in commands, turn.verdict) == (first.body, breaks, ("failed", "status_500"))


def test_a_body_that_ended_in_an_error_is_passed_on_as_that():
    first = Reply([CHAT_JSON.reply("Hm.").body.replace(b'"stop"', b'"error"')])
    turn = Transcript(CHAT_JSON, on_exhausted="error")
    turn.reply(first)
    turn.reply(refusal(status=500))
    assert (len(turn.asked), turn.start.status, b'"finish_reason":"error"' in turn.written) == (1, 200, True)


@pytest.mark.parametrize("fields", LASTING, ids=str)
async def test_an_error_about_the_request_a_filter_or_a_quota_stays(streamed, upstream, proxy, fields):
    upstream.script(first := thinking(streamed, error(streamed, **fields)))
    assert (await proxy.ask(streamed)).content == first.body
    assert (len(upstream.requests), (await proxy.turn())["reason"]) == (1, "error_event")


@pytest.mark.parametrize(
    "then", [chunk("content_filter"), chunk(refusal="No."), chunk(choice={"error": LASTING[2]})], ids=str
)
def test_a_filter_beside_a_server_error_is_still_a_filter(then):
    overload = {"error": PASSING[0]}
    for parts in ([then, overload], [overload | then]):
        turn = Transcript(CHAT)
        first = stream(chunk(reasoning_content="Hm."), *parts)
        turn.send(head_of(first), first.body)
        assert turn.verdict[0] in ("error", "left_alone") and turn.written == first.body


@pytest.mark.parametrize(
    ("case", "asked", "policy"),
    [
        ("before any thought", {}, {}),
        ("after text", {}, {}),
        ("a probe", {"max_tokens": 9, "max_output_tokens": 9}, {}),
        ("no ladder", {}, {"steps_after_cut": ""}),
        ("observed", {}, {"mode": "observe"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_break_that_is_not_ours_to_mend_reaches_the_client(streamed, case, asked, policy):
    first = thinking(streamed, text="Forty two" if case == "after text" else "")
    body = first.pieces[0] if case == "before any thought" else first.body
    turn = Transcript(streamed, streamed.request(**asked), **policy)
    commands = turn.send(head_of(first), body)
    if case != "after text":  # That is relayed unread.
        assert turn.wait(1000) == [] or case == "before any thought"
        assert Abort() in commands + turn.send(BROKEN)
    assert (turn.written.removesuffix(b": keep-alive\n\n"), turn.asked) == (body, [])


def test_the_silence_counts_from_the_last_byte(streamed):
    first, turn = thinking(streamed), Transcript(streamed)
    turn.send(head_of(first), *first.pieces[:-1])
    assert turn.wait(119) == []
    turn.send(first.pieces[-1])
    assert turn.wait(119) == []
    assert Ask in map(type, turn.wait(2))


SUMMARY = {"type": "reasoning", "id": "rs_1", "summary": []}
SUMMING_UP = [
    {"type": "response.output_item.added", "output_index": 0, "item": SUMMARY},
    {"type": "response.reasoning_summary_text.delta", "item_id": "rs_1", "output_index": 0, "delta": "Planning."},
]


@pytest.mark.parametrize(
    ("wire", "pieces"),
    [
        (CHAT, [event(chunk(role="assistant"))]),
        (CHAT, [event(chunk(reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}]))]),
        (RESPONSES, [*RESPONSES.reply().pieces[:2], event(SUMMING_UP[0])]),
        (RESPONSES, [*RESPONSES.reply().pieces[:2], *map(event, SUMMING_UP)]),
        (RESPONSES, RESPONSES.reply("Hm.").pieces[:-1]),
    ],
    ids=["nothing yet", "encrypted", "an empty item", "a summary", "a finished item"],
)
def test_hidden_thinking_may_be_silent_for_long(wire, pieces):
    turn = Transcript(wire)
    turn.send(head_of(Reply([], SSE)), *pieces)
    turn.wait(1000)
    assert (turn.asked, turn.verdict) == ([], ("undecided", None))


async def test_with_nothing_to_carry_the_request_is_sent_again(upstream, proxy):
    first = stream(chunk(reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}]), CUT)
    upstream.script(first, CHAT.reply(text="42"))
    assert CHAT.read(await proxy.ask(CHAT)).unstall["steps"] == ["resend"]
    assert upstream.requests[1].json == CHAT.request(stream_options={"include_usage": True})
