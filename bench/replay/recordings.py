"""A folder of recordings: reply bodies, in `.sse` and `.json` files, in a folder for each provider."""

import re
from dataclasses import dataclass
from pathlib import Path

from bench.replay.dialects import Dialect, dialect_of
from unstall.wire import sse
from unstall.wire.json import Json, dumps, loads

# In compact JSON: reasoning in a field, an item, a block, a tag or the usage.
_REASONING = re.compile(
    rb'"reasoning(_content|_text|_details)?":("[^"]|\[{)|"type":"(reasoning|thinking|redacted_thinking)"'
    rb'|"reasoning_tokens":[1-9]|<think>'
)


@dataclass(frozen=True)
class Recording:
    path: Path
    body: bytes
    events: list[Json]  # One, for a reply that is not streamed.
    dialect: Dialect

    @classmethod
    def read(cls, path: Path) -> Recording:
        body = path.read_bytes()
        events = parsed(body, path.suffix == ".sse")
        if not (dialect := dialect_of(events)):
            raise ValueError("it is no reply of Chat Completions, Responses or Messages")
        return cls(path, body, events, dialect)

    @property
    def streamed(self) -> bool:
        return self.path.suffix == ".sse"

    @property
    def request(self) -> Json:
        """A reply that is empty and shows no reasoning is a stall only where a tool is on offer."""
        thinks = _REASONING.search(dumps(self.dialect.without_output(self.events)))
        tools = {} if thinks else {"tools": [self.dialect.tool]}
        return {"model": "recorded", "stream": self.streamed, **self.dialect.request, **tools}

    def encoded(self, events: list[Json]) -> bytes:
        """Other events, in this recording's form."""
        if not self.streamed:
            return dumps(events[0])
        done = sse.encode(sse.DONE) * self.body.rstrip().endswith(b"[DONE]")
        return b"".join(sse.encode(event, event.get("type", "")) for event in events) + done


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".sse", ".json") and path.is_file())


def parsed(body: bytes, streamed: bool) -> list[Json]:
    if not streamed:
        return [loads(body)]
    return [event for raw in sse.Splitter().feed(body + b"\n\n") if (event := sse.payload(raw))]
