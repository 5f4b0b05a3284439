"""A reply with nothing at all, and no sign of reasoning."""

import pytest

REQUESTS = {
    "plain chat": {},
    "tools": {"tools": ["f"]},
    "a tool loop": {"tools": ["f"], "ran": [("f", "{}")]},
    "a format": {"schema": {"type": "object"}},
    "tools that may not be called": {"tools": ["f"], "tool_choice": "none"},
    "a stop string": {"tools": ["f"], "stop": ["\n"]},
}
RECOVERED = {"auto": ("tools", "a tool loop", "a format"), True: tuple(REQUESTS), False: ()}


@pytest.mark.parametrize("setting", RECOVERED)
@pytest.mark.parametrize("name", REQUESTS)
async def test_where_an_empty_reply_is_recovered(wire, upstream, serve, name, setting):
    upstream.script(empty := wire.reply(), wire.reply(text="{}"))
    proxy = await serve(**({} if setting == "auto" else {"recover_empty": setting}))

    response, line = await proxy.ask(wire, wire.request(**REQUESTS[name])), await proxy.turn()

    if name in RECOVERED[setting]:
        assert (wire.read(response).text, line["cause"]) == ("{}", "empty")
    else:
        assert (response.content, line["outcome"], line["reason"]) == (empty.body, "left_alone", "empty")


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, ["resend", "nudge"]),
        ({"steps_after_empty": "nudge"}, ["nudge", "nudge"]),
        ({"steps_after_empty": ""}, []),
        ({"recover_empty": True}, ["nudge", "think_less"]),
        ({"recover_empty": True, "steps_after_stop": "resend"}, ["resend", "resend"]),
        ({"silent_after_tools": "f"}, []),
    ],
    ids=str,
)
async def test_the_ladder_after_an_empty_reply(wire, upstream, serve, settings, steps):
    if wire.api == "messages" and not settings:  # There, the same request gets the same reply.
        steps = ["nudge", "nudge"]
    upstream.respond, proxy = lambda _: wire.reply(), await serve(**settings)
    await proxy.ask(wire, wire.request(**REQUESTS["a tool loop"]))
    assert ((await proxy.turn()).get("steps", []), len(upstream.requests)) == (steps, 1 + len(steps))


async def test_the_resent_request_is_still_guarded(wire, upstream, serve):
    upstream.script(wire.reply(), wire.reply(calls=[("f", "{}")]))
    seen = wire.read(await (await serve(max_retries=1)).ask(wire, wire.request(**REQUESTS["a tool loop"])))
    assert (seen.calls, seen.unstall["reason"]) == ([], "repeated_call")
