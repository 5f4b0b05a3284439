"""The OpenAI Agents SDK, with one tool."""

import asyncio
import json
import sys

import agents
import openai

job = json.loads(sys.argv[1])
agents.set_tracing_disabled(True)


@agents.function_tool
def record(line: str) -> str:
    """Record a line."""
    with open(job["runs"], "a") as runs:
        print(line, file=runs)
    return "Recorded."


async def run(agent, history, **options):
    if not job["stream"]:
        return await agents.Runner.run(agent, history, **options)
    result = agents.Runner.run_streamed(agent, history, **options)
    async for _ in result.stream_events():
        pass
    return result


async def main():
    kind = agents.OpenAIChatCompletionsModel if job["api"] == "chat" else agents.OpenAIResponsesModel
    store = None if job["stored"] or job["api"] == "chat" else False
    agent = agents.Agent(
        name="agent",
        instructions="Be brief.",
        model=kind(job["model"], openai.AsyncOpenAI(base_url=job["url"])),
        model_settings=agents.ModelSettings(include_usage=True, store=store),
        tools=[record],
    )
    history, options = [], {"auto_previous_response_id": job["stored"]}
    for prompt in job["prompts"]:
        try:
            result = await run(agent, [*history, {"role": "user", "content": prompt}], **options)
        except Exception as error:
            print(json.dumps({"error": repr(error)}))
            continue
        print(json.dumps({"text": result.final_output}))
        if job["stored"]:
            options["previous_response_id"] = result.last_response_id
        else:
            history = result.to_input_list()


asyncio.run(main())
