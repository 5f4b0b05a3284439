"""openai-python, with its stream helpers: they check more of a stream than plain iteration does."""

import json
import sys

import openai
import pydantic

job = json.loads(sys.argv[1])
client = openai.OpenAI(base_url=job["url"])
history, previous = [], openai.omit


class Answer(pydantic.BaseModel):
    answer: str


shape = Answer if job["structured"] else openai.omit


def chat():
    request = {"model": job["model"], "messages": history, "response_format": shape}
    if job["stream"]:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            text = "".join(event.delta for event in stream if event.type == "content.delta")
            message = stream.get_final_completion().choices[0].message
    else:
        message = client.chat.completions.create(**request).choices[0].message
        text = message.content or ""
    assert (message.role, message.content or "") == ("assistant", text)
    history.append({"role": "assistant", "content": text})
    return message.parsed.answer if job["structured"] else text


def responses():
    global history, previous
    request = {"model": job["model"], "input": history}
    request |= {"previous_response_id": previous} if job["stored"] else {"store": False}
    if job["stream"]:
        with client.responses.stream(**request, text_format=shape) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            response = stream.get_final_response()
        assert response.output_text == text
    else:
        response = client.responses.create(**request)
    history, previous = [] if job["stored"] else history + response.output, response.id
    return response.output_parsed.answer if job["structured"] else response.output_text


for prompt in job["prompts"]:
    history.append({"role": "user", "content": prompt})
    try:
        print(json.dumps({"text": chat() if job["api"] == "chat" else responses()}))
    except Exception as error:
        print(json.dumps({"error": repr(error)}))
