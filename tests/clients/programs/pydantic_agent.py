"""A pydantic-ai agent with one tool."""

import json
import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

job = json.loads(sys.argv[1])


def record(line: str) -> str:
    """Record a line."""
    with open(job["runs"], "a") as runs:
        print(line, file=runs)
    return "Recorded."


async def ignore(_, events):  # An agent streams its requests when it has such a handler.
    async for _ in events:
        pass


kind = OpenAIChatModel if job["api"] == "chat" else OpenAIResponsesModel
model = kind(job["model"], provider=OpenAIProvider(base_url=job["url"]), settings={"openai_store": False})
agent, history = Agent(model, tools=[record]), []
for prompt in job["prompts"]:
    try:
        result = agent.run_sync(prompt, message_history=history, event_stream_handler=ignore if job["stream"] else None)
        history = result.all_messages()
        print(json.dumps({"text": result.output}))
    except Exception as error:
        print(json.dumps({"error": repr(error)}))
