"""What the doctor asks the model, which settings it tries, and how it judges what comes back."""

from dataclasses import dataclass, field
from typing import Literal

from unstall.apis.switches import SWITCHES
from unstall.commands.client import Api, Reply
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
STEPS_BY_COST = ("nudge", "prefill", "raise_cap", "fallback", "resend")
# The default ladder's two retries, and the four times that it may ask for less after a refusal.
MOST_RETRIES = 6

Task = Literal["question", "job"]


@dataclass
class Trial:
    api: Api
    task: Task
    step: str  # Or `defaults`.
    switch: str = ""
    settings: Json = field(default_factory=dict)
    limit: int = 1  # The most requests that it may send upstream.
    retries: list[Reply] = field(default_factory=list)  # The upstream's replies, as the relay saw them.
    result: str = ""

    @property
    def thought(self) -> bool:
        # A server echoes a prefill as if the model had thought it.
        return self.step != "prefill" and any(retry.thought for retry in self.retries)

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


def plan(api: Api, fallback_model: str | None) -> list[Trial]:
    """The trials on the question."""

    def trial(*steps: str, switch: str = "", **more: object) -> Trial:
        ladder = {"steps_after_cap": steps, "steps_after_stop": steps, "max_retries": len(steps)}
        return Trial(api, "question", steps[0], switch, ladder | more, limit=len(steps))

    switches = {f"effort {level}": api.effort(level) for level in ("none", "low")} | {s.name: s.off for s in SWITCHES}
    return [
        Trial(api, "question", "defaults", limit=1 + MOST_RETRIES),
        *(trial("think_less", switch=name, thinking_off=patch) for name, patch in switches.items()),
        trial("draft", "think_less"),  # A draft is never shown, so a step must follow it.
        *map(trial, ["nudge", "resend", "raise_cap"] + ["prefill"] * api.prefills),
        *([trial("fallback", fallback_model=fallback_model)] if fallback_model else []),
    ]


def verdict(trial: Trial, reply: Reply, cut: bool) -> str:
    """What the client got from the trial's proxy, in a few words. `cut` says that the last attempt spent its cap."""
    report = reply.report
    if not report:
        return "no stall this time" if reply.text or reply.calls else "not taken for a stall"
    if report.get("outcome") != "recovered":
        return f"failed: {report['reason']}" if "reason" in report else "stalled again"
    if trial.task == "job":
        return "went on" if "order_labels" in reply.calls else "called another tool" if reply.calls else "ended early"
    if trial.step not in ("defaults", *report["steps"]):
        return "not tried: there is no reasoning to carry"
    return "answered" if ANSWER in reply.text else "answered until the cap" if cut else "answered wrongly"
