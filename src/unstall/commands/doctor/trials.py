"""What the doctor tries. Each retry is built and judged by the proxy's own core, from one real stall."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from unstall.core.api import CHAT, Api
from unstall.core.outcome import Outcome
from unstall.core.policy import Policy, Step
from unstall.core.request import Head
from unstall.core.switches import SWITCHES
from unstall.core.turn import Attempt, Reply, Turn
from unstall.core.watch import FirstAttempt
from unstall.wire.json import MALFORMED, Json, dig, dumps, loads

QUESTION = (
    "A depot has 37 crates of 23 bolts. It ships 148 bolts, receives 12 crates of 19, and packs all its bolts in "
    "bags of 17. How many full bags does it get? Check your work, then reply with just the number."
)
ANSWER = str((37 * 23 - 148 + 12 * 19) // 17)
EFFORTS = ("none", "low")

Answer = tuple[Reply, bytes]


@dataclass
class Trial:
    api: Api
    step: Step
    switch: str = ""
    patch: Json | None = None
    result: str = ""
    answered: bool = False  # With the right answer, or with one that the cap cut short.
    thought: bool = False
    tokens: int | None = None
    requests: int = 0

    @property
    def steps(self) -> tuple[Step, ...]:
        """A draft is never the reply, so the step that follows it belongs to its trial."""
        return (self.step, "think_less") if self.step == "draft" else (self.step,)


def request(api: Api, model: str, cap: int, cap_field: str) -> Json:
    if api is CHAT:
        return {"model": model, "messages": [{"role": "user", "content": QUESTION}], cap_field: cap}
    return {"model": model, "input": QUESTION, "max_output_tokens": cap, "store": False}


def _with_format(api: Api, body: Json) -> Json:
    properties = {"bags": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["bags"], "additionalProperties": False}
    wanted = {"name": "result", "strict": True, "schema": schema}
    if api is CHAT:
        return body | {"response_format": {"type": "json_schema", "json_schema": wanted}}
    return body | {"text": {"format": {"type": "json_schema", **wanted}}}


def plan(api: Api, has_fallback: bool) -> list[Trial]:
    probe = api.request(dumps(request(api, "", 1, "max_tokens")))
    switches = {f"effort {level}": probe.effort(level) for level in EFFORTS} | {s.name: s.off for s in SWITCHES}
    steps: list[Step] = ["draft", "nudge", "resend", "raise_cap"]
    if api is CHAT:
        steps.append("prefill")
    if has_fallback:
        steps.append("fallback")
    return [Trial(api, "think_less", *switch) for switch in switches.items()] + [Trial(api, step) for step in steps]


def first_attempt(api: Api, body: Json, answer: Answer, policy: Policy) -> Attempt:
    attempt = FirstAttempt(Turn(api, dumps(body), Head(), policy, Outcome(api.name, mode="recover")))
    _play(attempt, answer)
    return attempt


async def run(
    trial: Trial, body: Json, stall: Answer, fallback: str | None, post: Callable[[Api, bytes], Awaitable[Answer]]
) -> None:
    values = {"steps_after_cap": trial.steps, "steps_after_stop": trial.steps, "thinking_off": trial.patch}
    policy = Policy.model_validate({**values, "max_retries": len(trial.steps), "fallback_model": fallback})
    attempt = first_attempt(trial.api, _with_format(trial.api, body) if trial.step == "draft" else body, stall, policy)
    outcome = attempt.turn.outcome
    if outcome.steps != [trial.step]:
        trial.result = "not tried: there is no reasoning to carry"
        return
    while attempt.next:
        attempt = attempt.next
        trial.requests += 1
        reply, content = answer = await post(trial.api, attempt.body)
        if reply.status != 200:
            trial.result = f"refused: {complaint(reply.status, content)}"
            return
        _play(attempt, answer)
        reading = attempt.reading
        trial.thought |= trial.step != "prefill" and reading.cause(None) is not None
        trial.tokens = (trial.tokens or 0) + reading.tokens()[1] if reading.usage else None
    if outcome.result != "recovered":
        trial.result = f"failed: {outcome.reason}" if outcome.reason else "stalled again"
    elif ANSWER in str(attempt.reading.text):
        trial.result, trial.answered = "answered", True
    elif attempt.reading.spent(attempt.turn.request.cap):
        trial.result, trial.answered = "answered until the cap", True
    else:
        trial.result = "answered wrongly"


def complaint(status: int, content: bytes) -> str:
    """An upstream's error on one short line."""
    try:
        body = loads(content)
        said = dig(body, "error", "message") or dig(body, "message") or dig(body, "error") or dig(body, "detail")
    except MALFORMED:
        said = None
    words = "".join(filter(str.isprintable, " ".join(str(said or "").split())))
    return f"HTTP {status}" + (f", {words[:100]}" if words else "")


def _play(attempt: Attempt, answer: Answer) -> None:
    attempt.open(answer[0])
    attempt.feed(answer[1])
    attempt.finish_reading()
    attempt.close()
