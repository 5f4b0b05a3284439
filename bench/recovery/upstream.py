"""Requests to the model under test, and what its failures mean."""

from dataclasses import dataclass

import httpx

from bench.recovery import BenchError
from bench.recovery.apis import APIS
from bench.recovery.results import Generation, Results
from bench.recovery.tasks import Json


@dataclass(frozen=True)
class Upstream:
    client: httpx.AsyncClient
    results: Results
    key: str
    key_variable: str

    async def generate(self, name: str, api: str, request: Json, *, is_retry: bool = False) -> Generation:
        """The saved generation of that name, or else a new one.

        A retry's 400 or 422 is a result, since the proxy must see it to step down. Any other failure raises.
        """
        if saved := self.results.generation(name):
            return saved
        response = await self._post(APIS[api].PATH, request)
        status, text = response.status_code, response.text
        headers = {
            header: response.headers[header] for header in ("content-type", "server") if header in response.headers
        }
        generation = Generation(api, request, status, headers, text if status == 200 else self._masked(text))
        if status == 200:
            self._check(generation)
        elif not (is_retry and status in (400, 422)):
            raise BenchError(f"the upstream answered {status} ({self._line(text)}); {self._advice(status, text)}")
        self.results.add_generation(name, generation)
        return generation

    async def _post(self, path: str, request: Json) -> httpx.Response:
        url = self.results.parameters.upstream
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        if path == APIS["messages"].PATH:
            headers = {"anthropic-version": "2023-06-01", "x-api-key": self.key or "none"}
        try:
            return await self.client.post(url + path, json=request, headers=headers)
        except httpx.ReadTimeout:
            raise BenchError("the upstream timed out; lower --concurrency or raise --timeout") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise BenchError(f"cannot reach {url} ({self._line(str(error))}); check --upstream") from None

    def _check(self, generation: Generation) -> None:
        end = self._line(self._masked(generation.body)[-200:])
        try:
            failed = generation.reply().finish == "error"
        except ValueError:
            raise BenchError(f"the upstream sent no whole {generation.api} reply ({end}); check --upstream") from None
        if failed:
            raise BenchError(f"the upstream's reply ended in an error ({end}); run the same command to resume")

    def _advice(self, status: int, text: str) -> str:
        if status in (400, 422):
            return "check --model, --cap-field and --temperature"
        if status in (401, 403):
            return f"check the key in ${self.key_variable}" if self.key else f"put the key in ${self.key_variable}"
        if status == 404 and "model" in text.lower():
            return "check --model"
        if status == 429 or status >= 500:
            return "run the same command to resume, perhaps with a lower --concurrency"
        return "check --upstream, which usually ends in /v1, and --apis"

    def _masked(self, text: str) -> str:
        # Some upstreams quote the key that they refuse.
        return text.replace(self.key, "***") if self.key else text

    def _line(self, text: str) -> str:
        return " ".join(self._masked(text).split())[:200]
