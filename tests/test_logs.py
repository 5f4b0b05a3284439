"""One line for each watched turn, and never a key, a prompt or reasoning anywhere."""

import io
import json

import httpx
import pytest

from tests.harness.command import serving
from tests.harness.upstream import CUT, Reply, refusal
from tests.harness.wires import CHAT, WIRES
from unstall.config.settings import Settings
from unstall.core.outcome import Outcome
from unstall.telemetry.logs import make_logger
from unstall.telemetry.recorder import Telemetry


async def test_a_recovered_turn_is_one_line_with_its_cost(upstream, proxy):
    retry = CHAT.reply(text="42", usage=(110, 2))
    retry.before.append(0.02)  # The log rounds to milliseconds.
    upstream.script(CHAT.reply("Hm.", cut=True, usage=(10, 99)), retry)
    await proxy.ask(CHAT, headers={"X-Request-Id": "req_1", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    line = await proxy.turn()
    expected = {
        "outcome": "recovered",
        "api": "chat",
        "model": "m",
        "cause": "cap",
        "steps": ["think_less"],
        "attempts": 2,
    }
    expected |= {"billed_input_tokens": 120, "billed_output_tokens": 101, "request_id": "req_1", "trace_id": "a" * 32}
    assert ({key: line[key] for key in expected}, len(proxy.lines())) == (expected, 1)
    assert 0 < line["recovery_seconds"] <= line["seconds"]


@pytest.mark.parametrize("terminal", [True, False])
def test_a_model_name_stays_text_on_one_line(terminal):
    stream, name = io.StringIO(), 'm\n{"event": "forged"}\x1b[2J\ud83d'
    stream.isatty = lambda: terminal
    Telemetry(make_logger(Settings(upstream="http://h"), stream)).record(Outcome("chat", name, result="healthy"), {})
    (line,) = stream.getvalue().splitlines()
    assert "\x1b[2J" not in line and line.isascii()
    assert repr(name) in line if terminal else json.loads(line)["model"] == name


async def test_no_mark_reaches_a_log_a_metric_the_status_page_or_an_error_of_ours(upstream):
    ours, flags = (
        [],
        ("--log-level", "debug", "--on-exhausted", "error", "--stream-mode", "buffer", "--drain-delay", "0"),
    )
    secrets = {"headers": {"Authorization": "Bearer MARK", "Cookie": "MARK"}, "params": {"key": "MARK"}}
    async with (
        serving(upstream, *flags, "--max-request-bytes", "9KB") as (process, url),
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=30, **secrets) as http,
    ):
        for wire in WIRES:
            stall = wire.reply("MARK.")
            for script in (
                [stall, wire.reply("MARK", "MARK")],
                [stall, wire.reply(calls=[("MARK", "MARK")]), stall],
                [stall, refusal("MARK", code="MARK broke the policy")],
                [stall, Reply([b"data: MARK\n\n"], stall.kind)],
                [Reply([], before=[b"MARK /MARK\r\nMARK\r\n\r\n", CUT])],
                [Reply([], before=[CUT])],
            ):
                upstream.script(*script)
                response = await http.post(wire.path, json=wire.request("MARK", tools=["MARK"]))
                ours += [response.text] * (response.status_code != 200)
        upstream.script(refusal(), Reply([stall.body.replace(b'"completed"', b'"MARK"')]))
        await http.post(wire.path, content=b'{"MARK')
        await http.post(wire.path, json=wire.request("MARK"))
        ours += [
            (await http.post(wire.path, json={"input": "MARK" * 9999})).text,
            (await http.get("/%2e%2e/MARK")).text,
        ]
        ours += [(await http.get(path)).text for path in ("/metrics", "/unstall/")]
        process.terminate()
        ours += [output.decode() for output in await process.communicate()]

    assert len(ours) == 5 * len(WIRES) + 6 and ours[-1].count('"event":"turn"') == 6 * len(WIRES) + 3
    assert "MARK" not in "".join(ours)
