"""Holds a finished turn to the promises. Each check raises `AssertionError`."""

import dataclasses
import json
import re

from tests.harness.wires import NUDGES
from tests.stress.client import Got

_MARK = re.compile(rb"mark\d+x")


def judge(turn):
    """Return the name of the way in which the turn ended."""
    _keeps_to_itself(turn)
    ending, missing = turn.ending, len(turn.replies) - len(turn.seen)
    assert missing >= 0, "the upstream got too many requests"
    if missing and ending != "abandoned":
        # A request went out on a connection that the upstream was closing, unless our own deadline came first.
        (own_ending if turn.seen else bad_gateway)(turn)
        return ending if b"recovery_timeout" in turn.got.content else "stale"
    globals()[ending](turn)
    return ending


def _keeps_to_itself(turn):
    texts = [turn.got.content, *turn.got.headers.values(), *(request.body for request in turn.seen)]
    assert {bytes(mark) for text in texts for mark in _MARK.findall(text)} <= {turn.mark.encode()}, "another's text"
    assert all(request.headers["authorization"] == turn.headers["Authorization"] for request in turn.seen), "wrong key"
    assert not turn.seen or turn.seen[0].body == turn.body, "the request was changed"
    assert not any(words.encode() in turn.got.content for words in NUDGES), "the nudge is in the reply"


def relayed(turn):
    got, (reply,) = turn.got, turn.replies
    assert got.whole and got.status_code == reply.status, f"status {got.status_code}, whole: {got.whole}"
    assert got.content.replace(turn.wire.keep_alive, b"") == reply.body, "the reply is not byte-identical"


def recovered(turn):
    seen = _read(turn, turn.got)
    assert seen.text == turn.answer, "not the retry's answer"
    generations = sum(reply.status == 200 for reply in turn.replies)
    assert (seen.unstall["outcome"], seen.unstall["attempts"]) == ("recovered", generations), seen.unstall


def own_ending(turn):
    direct = Got()
    direct.status_code, direct.content, direct.whole = 200, turn.replies[0].body, True
    seen = _read(turn, turn.got)
    assert dataclasses.replace(seen, unstall=None) == _read(turn, direct), "not attempt 1's own ending"
    assert seen.unstall["outcome"] in ("exhausted", "failed"), seen.unstall


def bad_gateway(turn):
    _error(turn, 502, "upstream_")


def too_large(turn):
    _error(turn, 413, "request_too_large")


def hung_up_on(turn):
    assert turn.got.status_code in (0, 400), f"status {turn.got.status_code}"  # A reset can overtake the 400.


def broken(turn):
    if turn.got.status_code == 502:  # Nothing had left yet.
        return bad_gateway(turn)
    assert turn.got.status_code == 200 and not turn.got.whole, "a broken reply was passed off as whole"
    assert turn.replies[0].body.startswith(turn.got.content.replace(turn.wire.keep_alive, b"")), (
        "not the upstream's bytes"
    )


def broken_after_commit(turn):
    content = turn.got.content
    assert not turn.got.whole and b"answer2" in content, "the client must see the text so far, and then a break"
    assert not re.search(rb'\[DONE\]|response\.completed|message_stop|"finish_reason": ?"', content), (
        "an ending was made up"
    )


def abandoned(turn):
    """The client left, so only the upstream can tell: `Traffic` waits for it to be hung up on."""


def _read(turn, got):
    assert got.whole, "the reply broke off"
    return turn.wire.read(got)


def _error(turn, status, code):
    assert turn.got.whole and turn.got.status_code == status, f"status {turn.got.status_code}, not {status}"
    assert json.loads(turn.got.content)["error"]["code"].startswith(code), turn.got.content
