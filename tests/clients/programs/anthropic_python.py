"""Anthropic's Python SDK, with its stream helper and one tool. It sends back every block as it got it."""

import json
import sys
from pathlib import Path

import anthropic

job = json.loads(sys.argv[1])
client = anthropic.Anthropic(base_url=job["url"].removesuffix("/v1"))
history = []
request = {"model": job["model"], "max_tokens": 1000, "tools": [{"name": "record", "input_schema": {"type": "object"}}]}


def step():
    if not job["stream"]:
        return client.messages.create(**request, messages=history)
    with client.messages.stream(**request, messages=history) as stream:
        text, message = "".join(stream.text_stream), stream.get_final_message()
    assert text == "".join(block.text for block in message.content if block.type == "text")
    return message


def turn():
    message = step()
    history.append({"role": "assistant", "content": message.content})
    if not (calls := [block for block in message.content if block.type == "tool_use"]):
        return "".join(block.text for block in message.content if block.type == "text")
    with Path(job["runs"]).open("a") as runs:
        runs.writelines(f"{call.input['line']}\n" for call in calls)
    history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id} for call in calls]})
    return turn()


for prompt in job["prompts"]:
    history.append({"role": "user", "content": prompt})
    try:
        print(json.dumps({"text": turn()}))
    except Exception as error:
        print(json.dumps({"error": repr(error)}))
