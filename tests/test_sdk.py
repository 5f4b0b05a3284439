"""The strict helpers of OpenAI's and Anthropic's Python SDKs, with structured parsing, over real sockets."""

import anthropic
import openai
import pydantic
import pytest

from tests.harness.upstream import refusal


class Answer(pydantic.BaseModel):
    answer: int


async def ask(url, wire, *, structured=True, tool=False, **options):
    """What the helper makes of a turn: (text, parsed, parsed arguments), or the type of what it raised."""
    if wire.api == "messages":
        return await ask_anthropic(url, wire, structured, tool)
    messages, tools = [{"role": "user", "content": "6 x 7?"}], [openai.pydantic_function_tool(Answer)] * tool
    options |= {"model": "m", **({"tools": tools} if tool else {})}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k") as client:
        try:
            if wire.api == "chat":
                options |= {"messages": messages, **({"response_format": Answer} if structured else {})}
                done = await finish(client.chat.completions, wire, options, "get_final_completion")
                message = done.choices[0].message
                assert message.role == "assistant"
                calls = [call.function.parsed_arguments for call in message.tool_calls or ()]
                return message.content or "", message.parsed, calls
            options |= {"input": messages, **({"text_format": Answer} if structured else {})}
            done = await finish(client.responses, wire, options, "get_final_response")
            calls = [item.parsed_arguments for item in done.output if item.type == "function_call"]
            return done.output_text, done.output_parsed, calls
        except (openai.OpenAIError, pydantic.ValidationError, RuntimeError, ValueError) as error:
            return type(error)


async def ask_anthropic(url, wire, structured, tool):
    options = {"model": "m", "max_tokens": 1000, "messages": [{"role": "user", "content": "6 x 7?"}]}
    options |= {"output_format": Answer} if structured else {}
    options |= {"tools": [{"name": "Answer", "input_schema": Answer.model_json_schema()}]} if tool else {}
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k") as client:
        try:
            done = await finish(client.messages, wire, options, "get_final_message")
        except (anthropic.AnthropicError, pydantic.ValidationError) as error:
            return type(error)
    calls = [Answer(**block.input) for block in done.content if block.type == "tool_use"]
    return "".join(block.text for block in done.content if block.type == "text"), done.parsed_output, calls


async def finish(resource, wire, options, final):
    if not wire.streamed:
        return await resource.parse(**options)
    async with resource.stream(**options) as stream:
        async for _ in stream:
            pass
        return await getattr(stream, final)()


STALLS = {
    "stop": {"reasoning": "Hm."},
    "cap": {"reasoning": "Hm.", "cut": True},
    "blank": {"reasoning": "Hm.", "text": "\n"},
    "hidden": {"hidden": 9},
}
JSON = '{"answer": 42}'


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("stall", STALLS)
async def test_the_helpers_accept_a_recovered_reply(wire, upstream, serve, stall, stream_mode):
    proxy, first = await serve(stream_mode=stream_mode), wire.reply(**STALLS[stall])

    upstream.script(first, wire.reply(text="Sure!"), wire.reply("So.", JSON))
    assert await ask(proxy.url, wire) == (JSON, Answer(answer=42), [])
    upstream.script(first, wire.reply("So.", calls=[("Answer", JSON)] * 2))
    assert await ask(proxy.url, wire, structured=False, tool=True) == ("", None, [Answer(answer=42)] * 2)
    upstream.script(first, wire.reply(), wire.reply(text="It is 42."))
    assert await ask(proxy.url, wire, structured=False) == ("It is 42.", None, [])


@pytest.mark.parametrize("stream_mode", ["tee", "buffer"])
@pytest.mark.parametrize("stall", STALLS)
async def test_the_helpers_treat_a_failed_recovery_like_attempt_1_sent_direct(
    wire, upstream, serve, stall, stream_mode
):
    proxy, first = await serve(stream_mode=stream_mode), wire.reply(**STALLS[stall])
    for structured in (True, False):
        upstream.script(first)
        direct = await ask(upstream.origin, wire, structured=structured)
        for retries in ([wire.reply("Again.")] * 2, [refusal(status=503)]):
            upstream.script(first, *retries)
            assert await ask(proxy.url, wire, structured=structured) == direct
            assert not upstream.replies


async def test_the_helpers_accept_keep_alives_and_inline_thinking(streamed, upstream, serve):
    retry = streamed.reply(text="42")
    retry.before.append(0.2)
    upstream.script(streamed.reply(text="<think>Hm."), retry)
    proxy = await serve(keep_alive=0.02)
    assert await ask(proxy.url, streamed, structured=False) == ("<think>Hm.</think>42", None, [])


async def test_the_sdk_raises_an_exhausted_turn_and_does_not_send_it_again(wire, upstream, serve):
    upstream.respond = lambda _: wire.reply("Hm.")
    raised = await ask((await serve(on_exhausted="error")).url, wire)
    assert issubclass(raised, openai.APIError | anthropic.APIError) and len(upstream.requests) == 3
