"""`scripts/replay`, on recordings that are made here, and proof that each of its checks can fail."""

import re

import pytest

from bench.replay.cli import main, replay
from bench.replay.recordings import files_in
from tests.harness.wires import RESPONSES, WIRES
from unstall.apis.chat.splice import ChatSplice
from unstall.core import verdict
from unstall.core.reader import Reader
from unstall.core.watch import FirstAttempt

SEARCH = [{"type": "reasoning", "id": "rs_1", "summary": []}, {"type": "web_search_call", "id": "ws_1"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "")  # The replay adds its upstream.
    (provider := tmp_path / "acme").mkdir()
    for wire in WIRES:
        replies = {
            "answer": wire.reply("Hm.", "42"),
            "no thought": wire.reply(text="42"),
            "cut call": wire.reply("Hm.", calls=[("f", '{"a": ')], cut=True),
            "stall": wire.reply("Hm.", cut=True),
        }
        for name, reply in replies.items():
            (provider / f"{wire.api} {name}.{'sse' if wire.streamed else 'json'}").write_bytes(reply.body)
    (provider / "search.sse").write_bytes(RESPONSES.reply_of(SEARCH).body)
    return tmp_path


async def test_each_recording_is_run_as_it_is_and_as_a_stall(folder, capsys):
    assert await replay(folder, files_in(folder)) == 0
    rows = {api: scores.split() for api, scores in re.findall(r"(\w+) +acme +(.*)", capsys.readouterr().out)}
    assert rows == {wire.api: ["6/6", "8/8", "-"] for wire in WIRES} | {"responses": ["7/7", "8/8", "1/1"]}


@pytest.mark.parametrize(
    ("patches", "fault"),
    [
        ([(FirstAttempt, "take_unsent", lambda self: self.take_all() + b"\n")], "its bytes were changed"),
        ([(verdict, "may_have_stalled", lambda first: False)], "it was not retried"),
        ([(ChatSplice, "event", lambda self, data: b"")], "did not get the retry's output"),
        ([(Reader, "commits", False), (Reader, "is_blank", True)], "should be not retried, but it was retried"),
    ],
)
async def test_a_broken_proxy_is_noticed(folder, capsys, monkeypatch, patches, fault):
    for patch in patches:
        monkeypatch.setattr(*patch)
    assert await replay(folder, files_in(folder)) == 1
    assert fault in capsys.readouterr().out


@pytest.mark.parametrize("body", [b"", b"{oops", b"[]", b'{"data": []}', b'{"choices": [1]}'])
async def test_a_file_that_is_no_reply_is_named_and_the_others_still_run(folder, capsys, body):
    (odd := folder / "acme" / "odd.json").write_bytes(body)
    assert await replay(folder, [odd, folder / "acme" / "search.sse"]) == 1
    assert re.search(r"(?s)1/1.*'acme/odd.json': cannot be replayed", capsys.readouterr().out)


def test_a_folder_without_recordings_is_an_error(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path / "missing")])
    assert "missing is no folder with .sse or .json files" in capsys.readouterr().err
