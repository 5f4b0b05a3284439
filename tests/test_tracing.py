"""What lets someone find a turn and see why it was not recovered: its id, its log line, and its retries' headers."""

import re

import pytest

from tests.harness.transcript import Transcript, head_of
from tests.harness.upstream import CUT, HANG, Reply, json_reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, RESPONSES, chunk, events, stream


def sending(reply, **headers):
    reply.headers += [(name.replace("_", "-"), value) for name, value in headers.items()]
    return reply


async def test_every_watched_turn_has_an_id_of_its_own_in_its_reply_and_its_line(wire, upstream, proxy):
    upstream.script(
        sending(wire.reply(text="hi"), x_unstall_turn="from further up", x_unstall_attempts="1"),
        *(wire.reply("Hm."), wire.reply(text="42")),
        refusal(status=500),
        Reply([], before=[b"no HTTP\r\n\r\n", CUT]),
        refusal("Not JSON"),
    )
    responses = [*[await proxy.ask(wire) for _ in range(4)], await proxy.http.post(wire.path, content=b"{")]
    await proxy.turn(5)
    ids = [response.headers["x-unstall-turn"] for response in responses]
    assert ids == [line["turn"] for line in proxy.lines()] and len(set(ids)) == 5
    assert all(re.fullmatch("[0-9a-f]{16}", id) for id in ids)
    assert wire.read(responses[1]).unstall["turn"] == ids[1]


async def test_only_retries_tell_the_upstream_their_turn_number_and_step(wire, upstream, proxy):
    upstream.script(wire.reply("Hm."), wire.reply("So."), wire.reply(text="42"))
    id = (await proxy.ask(wire)).headers["x-unstall-turn"]
    assert [[r.headers.get(f"x-unstall-{name}") for name in ("turn", "retry", "step")] for r in upstream.requests] == [
        [None, None, None],
        [id, "1", "nudge"],
        [id, "2", "think_less"],
    ]


async def test_a_stalled_turns_line_tells_of_each_request(serve, upstream):
    stall = CHAT_JSON.reply("Hm.", cut=True, usage=(100, 70))
    repeat = CHAT_JSON.reply(calls=[("send", "{}")], usage=(120, 9))
    repeat.pieces = [repeat.body.replace(b'"total', b'"prompt_tokens_details": {"cached_tokens": 96}, "total')]
    upstream.script(
        sending(stall, x_request_id="req_1"),
        sending(refusal("No reasoning_effort", code="unsupported_value"), request_id="req_2"),
        repeat,
        CHAT_JSON.reply("So.", cut=True, usage=None),
        refusal("You owe us", 429, code="insufficient_quota"),
    )
    proxy = await serve(steps_after_cap="think_less fallback", fallback_model="big", max_retries=3)
    await proxy.ask(CHAT_JSON, CHAT_JSON.request(tools=["send"], ran=[("send", "{}")]), headers={"Session-Id": "s1"})

    line, own = await proxy.turn(), {"model": "m", "status": 200}
    assert (line["session"], line["after_tools"], line["attempts"], line["upstream"]) == ("s1", ["send"], 4, "default")
    assert line["unmetered"] == 1  # A request that was refused has no unknown cost.
    assert line["requests"] == [
        {"step": "first", **own, "ending": "cap", "upstream_request_id": "req_1"}
        | {"input_tokens": 100, "cached_tokens": 0, "output_tokens": 70},
        {"step": "think_less", "model": "m", "status": 400, "reason": "status_400"}
        | {"upstream_request_id": "req_2", "error_code": "unsupported_value"},
        {"step": "think_less", **own, "ending": "tool_call", "reason": "repeated_call"}
        | {"input_tokens": 120, "cached_tokens": 96, "output_tokens": 9},
        {"step": "think_less", **own, "ending": "cap"},
        {"step": "fallback", "model": "big", "status": 429, "reason": "status_429", "error_code": "insufficient_quota"},
    ]


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (refusal(code="400", provider_specific_fields={"code": "content_filter"}), "content_filter"),
        (refusal(code="400"), "invalid_request_error"),
        (json_reply({"error": {"code": 1301}}, 400), "1301"),
        (json_reply({"error": {"code": "You asked: what is 6 x 7?"}}, 500), None),
        (stream({"error": {"code": "server_error"}}), "server_error"),
        (Reply([b"<html>"], "text/html", 502), None),
        (Reply([b'{"error', CUT], status=502), None),
    ],
)
async def test_the_upstreams_error_code_is_logged_but_no_sentence(upstream, proxy, reply, code):
    upstream.script(CHAT.reply("Hm."), reply)
    await proxy.ask(CHAT)
    line = await proxy.turn()
    assert line["requests"][1].get("error_code") == code and line["reason"] in ("error", f"status_{reply.status}")


def test_an_error_whose_body_never_ends_is_waited_for_only_a_second():
    turn = Transcript(CHAT)
    turn.reply(CHAT.reply("Hm."))
    turn.send(head_of(Reply([HANG], status=500)))
    assert (turn.wait(1.1)[-1].last, turn.verdict) == (True, ("failed", "status_500"))


async def test_a_loop_and_a_break_are_not_logged_as_clean_endings(upstream, proxy):
    loop = RESPONSES.reply("Wait, let me check that once more. " * 800)
    upstream.script(loop, RESPONSES.reply(text="42"), stream(chunk(reasoning_content="Hm"), CUT), CHAT.reply(text="4"))
    await proxy.ask(RESPONSES)
    await proxy.ask(CHAT)
    await proxy.turn(2)
    assert [[each.get("ending") for each in line["requests"]] for line in proxy.lines()] == [
        ["loop", "stop"],
        [None, "stop"],
    ]


@pytest.mark.parametrize("cut", [True, False])
async def test_a_recovered_reply_that_the_cap_cut_is_marked(wire, upstream, proxy, cut):
    upstream.script(wire.reply("Hm."), wire.reply(text="It is", cut=cut))
    report = wire.read(await proxy.ask(wire)).unstall
    assert report.get("cut_short") is (await proxy.turn()).get("cut_short") is (cut or None)


@pytest.mark.parametrize(("wire", "shown"), [(CHAT_JSON, "0.0003"), (CHAT, "0.0001")], ids=repr)
async def test_litellms_cost_is_summed_unless_our_headers_have_left(upstream, proxy, wire, shown):
    replies = wire.reply("Hm."), wire.reply("So."), wire.reply(text="42")
    costs = "0.0001", "nan", "2e-04"
    upstream.script(*(sending(reply, x_litellm_response_cost=cost) for reply, cost in zip(replies, costs, strict=True)))
    assert (await proxy.ask(wire)).headers["x-litellm-response-cost"] == shown
    assert (await proxy.turn())["billed_cost"] == 0.0003


def metering(*replies, refuses=lambda body: None):
    """Like OpenAI, it reports a stream's usage only when asked, and then has the key in every chunk."""
    replies = list(replies)

    def respond(request):
        if refused := refuses(request.json):
            return refused
        asked = request.json.get("stream_options", {}).get("include_usage")
        reply = CHAT.reply(*replies.pop(0), usage=(100, 7) if asked else None)
        reply.pieces = [piece.replace(b'{"id"', b'{"usage": null, "id"') if asked else piece for piece in reply.pieces]
        return reply

    return respond


@pytest.mark.parametrize("options", [None, {"include_usage": False, "other": 1}, {"include_usage": True}], ids=str)
async def test_a_retry_asks_for_usage_and_the_client_gets_it_only_if_it_asked_too(upstream, proxy, options):
    upstream.respond, request = metering(["Hm."], ["", "42"]), CHAT.request()
    request |= {"stream_options": options} if options else {}
    response = await proxy.ask(CHAT, request)

    seen, asked = CHAT.read(response), options == {"include_usage": True}
    assert upstream.requests[0].json == request
    assert upstream.requests[1].json["stream_options"] == (options or {}) | {"include_usage": True}
    assert (seen.text, seen.unstall["billed_usage"]["input_tokens"]) == ("42", 200 if asked else 100)
    assert any("usage" in each or not each["choices"] for each in events(response.content)) == asked


async def test_an_upstream_that_reports_usage_unasked_is_not_asked(upstream, proxy):
    upstream.script(CHAT.reply("Hm."), CHAT.reply(text="42"))
    assert CHAT.read(await proxy.ask(CHAT)).usage and "stream_options" not in upstream.requests[1].json


@pytest.mark.parametrize("step", ["think_less", "resend"])
@pytest.mark.parametrize("said", ["Unrecognized request argument: stream_options", "Extra inputs are not permitted"])
async def test_an_upstream_that_refuses_to_be_asked_gets_the_same_step_without(serve, upstream, step, said):
    upstream.respond = metering(["Hm."], ["", "42"], refuses=lambda body: "stream_options" in body and refusal(said))
    seen = CHAT.read(await (await serve(steps_after_stop=step)).ask(CHAT))
    _, asking, plain = (request.json for request in upstream.requests)
    assert (seen.text, seen.unstall["steps"], asking) == (
        "42",
        [step],
        plain | {"stream_options": {"include_usage": True}},
    )


async def test_a_refused_switch_does_not_cost_the_usage(serve, upstream):
    def refuses(body):
        return "reasoning_effort" in body and refusal("Unknown field reasoning_effort")

    upstream.respond = metering(["Hm."], ["", "42"], refuses=refuses)
    report = CHAT.read(await (await serve(steps_after_stop="think_less")).ask(CHAT)).unstall
    assert report["billed_usage"]["input_tokens"] == 100
