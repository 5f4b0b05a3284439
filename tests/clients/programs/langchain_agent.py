"""A LangChain agent with one tool."""

import json
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

job = json.loads(sys.argv[1])


def record(line: str) -> str:
    """Record a line."""
    with open(job["runs"], "a") as runs:
        print(line, file=runs)
    return "Recorded."


api = {"use_responses_api": True, "store": False} if job["api"] == "responses" else {}
model = ChatOpenAI(model=job["model"], base_url=job["url"], stream_usage=True, streaming=job["stream"], **api)
agent, history = create_agent(model, [record]), []
for prompt in job["prompts"]:
    try:
        history = agent.invoke({"messages": [*history, ("user", prompt)]})["messages"]
        print(json.dumps({"text": history[-1].text}))
    except Exception as error:
        print(json.dumps({"error": repr(error)}))
