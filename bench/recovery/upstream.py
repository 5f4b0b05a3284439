"""Requests to the model under test, and what its failures mean."""

import json
from dataclasses import dataclass

import aiohttp

from bench.recovery import BenchError
from bench.recovery.tasks import Json


@dataclass(frozen=True)
class Upstream:
    session: aiohttp.ClientSession
    url: str
    key: str | None
    key_variable: str

    async def post(self, body: Json) -> tuple[int, Json]:
        """A completion, or a 400 or 422, which the proxy must see in order to step down. Anything else raises."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            async with self.session.post(
                f"{self.url}/chat/completions", json=body, headers=headers, allow_redirects=False
            ) as response:
                status, text = response.status, await response.text(errors="replace")
        except TimeoutError:
            raise BenchError("the upstream timed out; lower --concurrency or raise --timeout") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise BenchError(f"cannot reach {self.url} ({self._line(str(error))}); check --upstream") from None
        try:
            reply = json.loads(text)
        except ValueError:
            reply = None
        if status in (400, 422):
            return status, reply if isinstance(reply, dict) else {"error": {"message": text}}
        if status != 200:
            raise BenchError(f"the upstream answered {status} ({self._line(text)}); {self._advice(status, text)}")
        if not _is_completion(reply):
            raise BenchError(f"the upstream's reply is not a chat completion ({self._line(text)}); check --upstream")
        return status, reply

    async def complete(self, body: Json) -> Json:
        status, reply = await self.post(body)
        if status != 200:
            detail = self._line(json.dumps(reply))
            raise BenchError(f"the upstream answered {status} ({detail}); check --model, --cap-field and --temperature")
        return reply

    def _advice(self, status: int, text: str) -> str:
        if status in (401, 403):
            return f"check the key in ${self.key_variable}" if self.key else f"put the key in ${self.key_variable}"
        if status == 404 and "model" in text.lower():
            return "check --model"
        if status == 429 or status >= 500:
            return "run the same command to resume, perhaps with a lower --concurrency"
        return "check --upstream, which usually ends in /v1"

    def _line(self, text: str) -> str:
        # Some upstreams quote the key that they refuse.
        return " ".join((text.replace(self.key, "***") if self.key else text).split())[:200]


def _is_completion(reply: object) -> bool:
    match reply:
        case {"choices": [{"message": dict()}, *_]}:
            return True
    return False
