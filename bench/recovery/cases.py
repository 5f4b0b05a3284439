"""Cases: a task or job, the API that it goes by, and the stall that is made of the model's first reply."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from bench.recovery.jobs import JOB_KINDS, make_job
from bench.recovery.reply import Reply
from bench.recovery.results import Generation, Parameters, Results, digest, generation_name
from bench.recovery.tasks import TASK_KINDS, Json, Task, make_task

KINDS = JOB_KINDS | TASK_KINDS
SUITES = {"jobs": {"step": 40, "finished": 8, "silent": 8}, "tasks": dict.fromkeys(TASK_KINDS, 12)}
TRIES = 5
"""A slot whose tasks give no stall this many times is left empty, so that a run's cost is bounded."""
_STRIDE = 4200  # Divisible by every number up to 7, so a slot's next task has the same template.


@dataclass(frozen=True)
class Case:
    task: Task
    first: Generation
    """The model's reply with the ample cap."""
    stall: Reply

    @property
    def api(self) -> str:
        return self.first.api

    @property
    def cause(self) -> str:
        return "cap" if self.stall.finish == "length" else "stop"

    def digest(self) -> str:
        return digest([self.first.request, asdict(self.stall)])


@dataclass(frozen=True)
class Slot:
    """A place in the sample. Jobs take the two causes in turn, and the APIs; tasks all go by the first API."""

    parameters: Parameters
    kind: str
    index: int

    @property
    def api(self) -> str:
        names = self.parameters.apis
        return names[self.index // 2 % len(names) if self.kind in JOB_KINDS else 0]

    def candidates(self) -> Iterator[tuple[Task, Json]]:
        """Tasks with their requests, to be tried in order until one gives a stall."""
        make = make_job if self.kind in JOB_KINDS else make_task
        for index in range(self.index, self.index + TRIES * _STRIDE, _STRIDE):
            task = make(self.parameters.seed, self.kind, index)
            yield task, self.parameters.body(self.api, task, self.parameters.ample_cap)

    def case(self, task: Task, first: Generation) -> Case | None:
        reply, cap = first.reply(), self.parameters.cap
        if self.kind in TASK_KINDS:
            stall = reply.cut_at(cap)
            return Case(task, first, stall) if stall else None
        if not (reply.reasoning.strip() or reply.reasoning_tokens):
            return None
        return Case(task, first, reply.stopped(cap) if self.index % 2 else reply.spent(cap, 2 / 3))


def slots(parameters: Parameters, counts: dict[str, int]) -> list[Slot]:
    return [Slot(parameters, kind, index) for kind, count in counts.items() for index in range(count)]


def saved_cases(results: Results, counts: dict[str, int]) -> list[Case]:
    cases = []
    for slot in slots(results.parameters, counts):
        for task, request in slot.candidates():
            if (first := results.generation(generation_name(task, request))) and (case := slot.case(task, first)):
                cases.append(case)
                break
    return cases
