"""All that the benchmark knows of each API. A further API is a module here and an entry in `APIS`.

None of this uses the proxy's own readers: a fault there must not hide itself by also grading the result.
"""

import json
from typing import Protocol

from bench.recovery.apis import chat, messages, responses
from bench.recovery.reply import Reply
from bench.recovery.tasks import Json


class Api(Protocol):
    PATH: str

    def request(self, chat_body: Json) -> Json:
        """A streamed request that says what this Chat Completions body, or part of one, says."""

    def read(self, payloads: list[Json]) -> Reply:
        """From a stream's events, or from a list of one whole body."""

    def stream(self, reply: Reply, like: list[Json]) -> str:
        """The reply as events. It takes from the events in `like` the fields by which a server can be recognised."""

    def whole(self, reply: Reply) -> Json: ...


APIS: dict[str, Api] = {"chat": chat, "responses": responses, "messages": messages}


def payloads(body: str) -> list[Json]:
    if body.lstrip().startswith("{"):
        return [json.loads(body)]
    lines = (line.removeprefix("data:").strip() for line in body.split("\n") if line.startswith("data:"))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def read(api: str, body: str) -> Reply:
    """Raises ValueError unless the body is a complete reply."""
    try:
        return APIS[api].read(payloads(body)).tidied()
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"not a {api} reply") from error
