"""What the doctor asks the model, which settings it tries, and how it judges what comes back."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import httpx

from unstall.apis.switches import SWITCHES
from unstall.commands.client import Api, Reply
from unstall.core.ladder import MAX_STEP_DOWNS
from unstall.core.policy import Cause
from unstall.wire.json import Json

_STOCK = "37 crates of 23 bolts. It ships 148 bolts, receives 12 crates of 19, and packs all its bolts in bags of 17."
QUESTION = f"A depot has {_STOCK} How many full bags does it get? Check your work, then reply with just the number."
JOB = "Read the depot's stock. Work out how many full bags it gets, check your work, then order that many labels."
ANSWER = str((37 * 23 - 148 + 12 * 19) // 17)
_BAGS = {"type": "object", "properties": {"bags": {"type": "integer"}}, "required": ["bags"]}
_TOOLS: list[Json] = [
    {"name": "read_stock", "description": "Read the stock.", "parameters": {"type": "object", "properties": {}}},
    {"name": "order_labels", "description": "Order one label for each bag.", "parameters": _BAGS},
]
FORMAT = {"name": "result", "strict": True, "schema": _BAGS | {"additionalProperties": False}}
STEPS_BY_COST = ("nudge", "resume", "prefill", "raise_cap", "fallback", "resend")
MOST_RETRIES = 2 + MAX_STEP_DOWNS  # The default ladder's two, and each time that it may ask for less after a refusal.
DEFAULT_SWITCH = "default"  # Whichever the proxy chooses for the request.
UPSTREAM_FAILED = "failed: "
IMPOSSIBLE = "not possible here"

Task = Literal["question", "job", "replay"]


class Retry(NamedTuple):
    body: bytes
    response: httpx.Response


@dataclass(eq=False)
class Trial:
    api: Api
    task: Task
    step: str  # Or a name for a whole ladder, such as `defaults`.
    switch: str = ""
    settings: Json = field(default_factory=dict)
    limit: int = 1  # The most requests that it may send upstream.
    only: tuple[str, ...] = ()  # The steps that it is about. With none, any may be taken.
    retries: list[Retry] = field(default_factory=list)  # As the relay saw them.
    thought: bool | None = None  # None when nothing was generated.
    tokens: int = 0
    result: str = ""

    @property
    def row(self) -> tuple[str, ...]:
        thinks = {None: "", True: "yes", False: "no"}[self.thought]
        return self.api.name, self.task, self.step, self.switch, thinks, str(self.tokens or ""), self.result

    def may_send(self, step: str) -> bool:
        """The proxy takes another step when this trial's is impossible or was refused, but that is another trial."""
        has_begun = any(retry.response.is_success for retry in self.retries)
        return len(self.retries) < self.limit and (has_begun or not self.only or step == self.only[0])

    def count(self, generations: list[tuple[bool, int]]) -> None:
        """From each retry that came to an end: whether the model thought, and its tokens."""
        if generations:
            # A server echoes a prefill as if the model had thought it.
            self.thought = self.step != "prefill" and any(thought for thought, _ in generations)
            self.tokens = sum(tokens for _, tokens in generations)

    def in_job(self) -> Trial:
        """The settings that this trial would have the doctor advise, in mid-job, with a retry to spare."""
        if self.switch:
            return Trial(self.api, "job", self.step, self.switch, {"thinking_off": self.settings["thinking_off"]}, 2)
        return Trial(self.api, "job", self.step, "", self.settings | {"max_retries": 2}, 2)


def request(api: Api, task: Task, cap: int) -> Json:
    if task == "question":
        return api.ask([{"role": "user", "content": QUESTION}], cap)
    history = [{"role": "user", "content": JOB}, *api.ran("read_stock", f"The depot has {_STOCK}")]
    return api.ask(history, cap) | {"tools": [api.tool(tool) for tool in _TOOLS]}


def switches(api: Api) -> dict[str, Json]:
    return {f"effort {level}": api.effort(level) for level in ("none", "low")} | {s.name: s.off for s in SWITCHES}


def each_step(api: Api, fallback_model: str | None, *, has_format: bool, task: Task = "replay") -> list[Trial]:
    """One trial for each step and switch, the cheapest first."""

    def trial(*steps: str, switch: str = "", spare: int = 0, **more: object) -> Trial:
        ladders = {f"steps_after_{cause}": steps for cause in get_args(Cause)} | {"max_retries": len(steps)}
        return Trial(api, task, steps[0], switch, ladders | more, len(steps) + spare, steps)

    drafts = [trial("draft", "think_less")] if has_format else []  # A step must follow a draft that is not the answer.
    return [
        *drafts,
        trial("think_less", switch=DEFAULT_SWITCH, spare=2),  # Where one is refused, the proxy tries the next.
        *(trial("think_less", switch=name, thinking_off=patch) for name, patch in switches(api).items()),
        *(trial(step, fallback_model=fallback_model) for step in STEPS_BY_COST if fallback_model or step != "fallback"),
    ]


def plan(api: Api, fallback_model: str | None) -> list[Trial]:
    """The trials on the question."""
    defaults = Trial(api, "question", "defaults", limit=1 + MOST_RETRIES)
    return [defaults, *each_step(api, fallback_model, has_format=True, task="question")]


def is_right(text: str) -> bool:
    """Whether the reply's last line with a number in it gives the answer. The working above may pass through it."""
    lines = [numbers for line in text.splitlines() if (numbers := re.findall(r"\d+(?:\.\d+)?", line))]
    return bool(lines) and ANSWER in lines[-1] and str(int(ANSWER) + 1) not in lines[-1]  # Not rounded up after all.


def verdict(trial: Trial, reply: Reply, cut: bool) -> str:
    """What the client got from the trial's proxy, in a few words. `cut` says that the last attempt spent its cap."""
    report = reply.report
    if not report:
        return "no stall this time" if reply.text or reply.calls else "not taken for a stall"
    if report.get("outcome") != "recovered":
        return f"rejected: {report['reason']}" if "reason" in report else "stalled again"
    if trial.task == "job":
        return "went on" if "order_labels" in reply.calls else "called another tool" if reply.calls else "ended early"
    return "answered" if is_right(reply.text) else "answered until the cap" if cut else "answered wrongly"
