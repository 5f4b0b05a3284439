"""The state machine, as transcripts: the upstream sends this, and the turn commands that."""

import dataclasses
import json

import pytest

from tests.harness.transcript import END, Transcript, head_of
from tests.harness.upstream import SSE, Reply, json_reply, refusal
from tests.harness.wires import CHAT, CHAT_JSON, DONE, RESPONSES, RESPONSES_JSON, chunk, event, events
from unstall.apis.chat.read import ChatReader
from unstall.apis.chat.splice import ChatSplice
from unstall.core import retry
from unstall.core.commands import Abort, Ask, Crash, Failure, Fetch, Pause, Relay, Signal, Start, Write
from unstall.wire.sse import KEEP_ALIVE

STREAM = head_of(Reply([], SSE))
THOUGHT, BLANK, TEXT = (
    event(chunk(**delta)) for delta in ({"reasoning_content": "Hm."}, {"content": "\n"}, {"content": "4"})
)
STOP = event(chunk("stop"))
CUT = Failure(502, "upstream_cut", "")


def kinds(commands):
    return [type(command) for command in commands]


def stalled(**options):
    """A Chat stream whose first retry has just been asked for."""
    turn = Transcript(CHAT, **options)
    assert kinds(turn.send(STREAM, THOUGHT, STOP, DONE, END)) == [Start, Write, Ask]
    return turn


def test_thought_flows_and_blank_content_waits_and_text_commits():
    turn = Transcript(CHAT)
    assert turn.send(STREAM) == [Start(200, [*STREAM.headers, (b"x-unstall-turn", b"")])]
    assert turn.send(THOUGHT) == [Write(THOUGHT)]
    assert turn.send(BLANK) == []
    assert turn.send(TEXT + b"data: {") == [Write(BLANK + TEXT + b"data: {"), Relay()]
    assert turn.verdict == ("healthy", "text")


def test_a_stall_keeps_its_ending_and_the_retry_is_held_until_it_commits():
    turn = stalled()
    assert turn.send(STREAM, THOUGHT) == []
    assert kinds(turn.send(TEXT)) == [Write]
    assert turn.send(STOP, DONE) == []
    (ending,) = turn.send(END)
    assert ending.last and ending.data.endswith(DONE)
    assert events(ending.data)[0]["unstall"]["outcome"] == "recovered"


def test_a_body_gets_its_headers_only_with_its_outcome():
    turn, reply = Transcript(CHAT_JSON), CHAT_JSON.reply(text="42")
    assert turn.send(head_of(reply), reply.body) == []
    start, write = turn.send(END)
    assert (dict(start.headers)[b"x-unstall-outcome"], write) == (b"healthy", Write(reply.body, last=True))


def test_a_body_that_never_ends_is_judged_a_second_after_its_last_event():
    turn = Transcript(CHAT)
    turn.send(STREAM, THOUGHT, STOP, DONE)
    assert turn.wait(0.9) == []
    assert kinds(turn.wait(0.2)) == [Ask]


def test_only_a_silence_of_our_making_gets_keep_alives():
    turn = Transcript(CHAT)
    turn.send(STREAM, THOUGHT)
    assert turn.wait(40) == []
    turn.send(STOP, DONE, END)
    assert turn.wait(31) == [Write(KEEP_ALIVE)] * 2


def test_the_recovery_timeout_counts_from_the_stall_until_a_commit():
    late, in_time = stalled(recovery_timeout=10), stalled(recovery_timeout=10)
    assert late.wait(9) == [] and late.reply(CHAT.reply("Still thinking."))
    assert (late.wait(1)[-1].last, late.verdict) == (True, ("failed", "recovery_timeout"))
    in_time.send(STREAM, THOUGHT, TEXT)
    assert (in_time.wait(100), in_time.verdict) == ([], ("recovered", None))


@pytest.mark.parametrize(("thinking", "attempts"), [(40, 2), (55, 1)])
def test_a_body_leaves_before_the_client_gives_up(thinking, attempts):
    turn = Transcript(CHAT_JSON, patience=60)
    turn.wait(thinking)
    turn.reply(CHAT_JSON.reply("Hm."))
    turn.wait(56 - thinking)
    report = json.loads(turn.written)["unstall"]
    assert (report["reason"], report["attempts"], report.get("unmetered", 0)) == (
        "recovery_timeout",
        attempts,
        attempts - 1,
    )


def test_a_break_after_the_commit_is_a_break():
    turn = stalled()
    turn.send(STREAM, THOUGHT, TEXT)
    assert (turn.send(CUT), turn.verdict) == ([Abort()], ("failed", "upstream_cut"))


def test_a_break_after_a_retrys_last_event_costs_nothing():
    turn = stalled()
    turn.send(STREAM, TEXT, STOP, DONE)
    assert (turn.send(CUT)[-1].last, turn.verdict) == (True, ("recovered", None))


def test_a_failure_before_any_byte_is_an_error_of_ours():
    turn = Transcript(CHAT)
    start, write = turn.send(Failure(504, "upstream_timeout", "too slow"))
    assert (start.status, json.loads(write.data)["error"]["code"]) == (504, "upstream_timeout")


def test_a_long_backlog_is_spliced_with_pauses():
    turn = stalled()
    commands = turn.send(STREAM, THOUGHT * 1200 + TEXT)
    assert kinds(commands) == [Write, Pause]
    assert kinds(turn.send(Signal.RESUME, Signal.RESUME)) == [Write, Pause, Write]
    assert len(events(turn.written)) == 1202


def test_without_room_a_retry_is_not_sent():
    turn = Transcript(CHAT)
    turn.room = False
    assert Ask not in kinds(turn.reply(CHAT.reply("Hm.")))
    assert (turn.verdict, turn.turn.outcome().attempts) == (("failed", "holding_limit"), 1)


@pytest.mark.parametrize(
    ("stored", "result"),
    [
        (RESPONSES_JSON.reply(calls=[("other", "{}")]), "recovered"),
        (RESPONSES_JSON.reply(calls=[("send", "{}")]), "exhausted"),
        (refusal(status=404), "exhausted"),
        (json_reply({}), "exhausted"),
    ],
)
def test_a_call_waits_for_the_stored_round_that_it_might_repeat(stored, result):
    results = [{"type": "function_call_output", "call_id": "c", "output": ""}]
    body = RESPONSES.request(tools=["send"], previous_response_id="resp_0", input=results)
    turn = Transcript(RESPONSES, body, max_retries=1)
    turn.reply(RESPONSES.reply("Hm."))
    assert turn.reply(RESPONSES.reply("So.", calls=[("send", "{}")])) == [Fetch("resp_0")]
    assert (turn.reply(stored)[-1].last, turn.verdict[0]) == (True, result)


def test_fields_of_another_api_change_nothing():
    turn = Transcript(CHAT, CHAT.request(background=True, conversation="c", store="?"), stream_mode="buffer")
    assert turn.send(STREAM, THOUGHT) == []


def test_an_outcome_cannot_be_changed():
    with pytest.raises((AttributeError, dataclasses.FrozenInstanceError)):
        Transcript(CHAT).turn.outcome().result = "healthy"


def bug(*_, **__):
    raise KeyError("ours")


@pytest.mark.parametrize("mode", ["recover", "observe"])
def test_a_bug_in_reading_is_a_crash_and_the_client_gets_every_byte(monkeypatch, mode):
    turn = Transcript(CHAT, mode=mode)
    turn.send(STREAM, THOUGHT, BLANK + STOP[:9])
    monkeypatch.setattr(ChatReader, "_finish", bug)
    assert kinds(turn.send(STOP[9:] + DONE)) == [Crash, Write, Relay]
    assert (turn.written, turn.verdict) == (THOUGHT + BLANK + STOP + DONE, ("left_alone", "internal_error"))


@pytest.mark.parametrize(
    "broken", [[(retry, "render")], [(retry, "render"), (ChatSplice, "give_up")]], ids=["one", "two"]
)
def test_a_bug_in_a_recovery_is_a_crash_and_the_client_gets_attempt_1s_ending(monkeypatch, broken):
    for holder, name in broken:
        monkeypatch.setattr(holder, name, bug)
    turn = Transcript(CHAT)
    assert turn.send(STREAM, THOUGHT, STOP, DONE, END)[-1].last
    assert (len(turn.crashes), turn.verdict) == (len(broken), ("failed", "internal_error"))
    assert events(turn.written)[-1]["choices"][0]["finish_reason"] == "stop" and turn.written.endswith(DONE)


def test_a_reply_of_the_wrong_shape_is_no_crash():
    turn = Transcript(CHAT)
    assert kinds(turn.send(STREAM, event({"choices": [3]}))) == [Start, Write, Relay]
    assert turn.verdict == ("left_alone", "unreadable")


def test_a_raised_cap_that_is_refused_is_given_up_and_the_carry_stays():
    turn = Transcript(CHAT_JSON, CHAT_JSON.request(max_tokens=100), steps_after_cap=["raise_cap"])
    turn.reply(CHAT_JSON.reply("Hm.", cut=True, usage=(9, 100)))
    turn.reply(refusal("max_tokens is too large: 200"))
    assert [(body["max_tokens"], body["messages"][1]["content"]) for body in turn.asked] == [(200, "Hm."), (100, "Hm.")]


@pytest.mark.parametrize(
    ("made", "cut", "step", "carried"),
    [
        (150, False, "resend", None),
        (150, True, "raise_cap", "One.\n\n5678"),
        (200, True, "raise_cap", "One.\n\n12345678"),
    ],
)
def test_a_retry_is_judged_against_the_cap_that_it_had(made, cut, step, carried):
    ladders = {"steps_after_cap": ["raise_cap"], "steps_after_stop": ["resend"]}
    turn = Transcript(CHAT_JSON, CHAT_JSON.request(max_tokens=100), **ladders)
    turn.reply(CHAT_JSON.reply("One.", cut=True, usage=(9, 100)))
    turn.reply(CHAT_JSON.reply("12345678", cut=cut, usage=(9, made)))
    added = turn.asked[1]["messages"][1:]
    assert (turn.turn.outcome().steps[1], added[0]["content"] if added else None) == (step, carried)


NESTED = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"type": ["integer", "null"]}}, "b": {"enum": [1, "x"]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("schema", "draft", "wins"),
    [
        (NESTED, '{"a": [1, null], "b": "x"}', True),
        (NESTED, '{"a": [true]}', False),
        (NESTED, '{"a": [], "b": true}', False),
        (NESTED, '{"a": [], "c": 1}', False),
        (NESTED, '{"b": 1}', False),
        (NESTED, 'So: {"a": []}', False),
        ({"type": "object", "properties": {"a": {"minimum": 5}}}, '{"a": 1}', False),
    ],
)
def test_a_draft_is_the_answer_if_it_surely_fits_the_schema(wire, schema, draft, wins):
    turn = Transcript(wire, wire.request(schema=schema))
    turn.reply(wire.reply("One.", cut=True))
    turn.reply(wire.reply(text=draft))
    assert turn.turn.outcome().steps == (["draft"] if wins else ["draft", "think_less"])
    assert (turn.verdict[0] == "recovered") == wins
