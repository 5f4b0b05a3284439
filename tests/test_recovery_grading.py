"""The recovery benchmark's jobs and tasks, its judge and its targets."""

import json
import re

import pytest

from bench.recovery.cases import Case
from bench.recovery.grade import Grade, grade
from bench.recovery.intervals import bootstrap_mean, wilson
from bench.recovery.jobs import JOB_KINDS, make_job
from bench.recovery.reply import Reply
from bench.recovery.scores import Score
from bench.recovery.targets import targets
from bench.recovery.tasks import TASK_KINDS, make_task


def said(text="", calls=()):
    return Reply(text, calls=[call | {"arguments": json.dumps(call["arguments"])} for call in calls]).tidied()


def qualities(task, reply):
    graded = grade(task, reply)
    return " ".join(word.replace(" ", "-") for word in (graded.verdict, *sorted(graded.marks)))


def made_calls(job):
    functions = [call["function"] for message in job.request["messages"] for call in message.get("tool_calls", ())]
    return [function | {"arguments": json.loads(function["arguments"])} for function in functions]


@pytest.mark.parametrize(("make", "kinds"), [(make_task, TASK_KINDS), (make_job, JOB_KINDS)])
def test_the_seed_alone_decides_the_cases(make, kinds):
    for kind in kinds:
        assert make(7, kind, 3) == make(7, kind, 3)
        assert make(7, kind, 3).request != make(8, kind, 3).request


def test_jobs_have_two_to_five_steps_and_every_shape():
    jobs = [make_job(1, "step", index) for index in range(40)]
    assert {len(made_calls(job)) + len(job.expected) for job in jobs} == {2, 3, 4, 5}
    assert sum(not made_calls(job) for job in jobs) == 6
    again = {job.expected[0]["name"] for job in jobs if job.expected[0]["name"] in str(made_calls(job))}
    assert again == {"shell", "write_file"}


@pytest.mark.parametrize("seed", range(5))
def test_a_job_s_next_call_follows_from_what_the_model_is_told(seed):
    for index in range(40):
        job = make_job(seed, "step", index)
        told = " ".join(message["content"] for message in job.request["messages"])
        for name, value in job.expected[0]["arguments"].items():
            if name == "quantity":
                wanted, held = map(int, re.findall(r"\d+", told))
                assert value == wanted - held > 0
            else:
                assert str(value) in told
        assert grade(job, said(calls=job.expected[:1])).verdict == "right"


def test_the_next_move_with_a_step_left():
    job = next(job for index in range(1, 200, 5) if len((job := make_job(1, "step", index)).expected) > 1)
    first, second, *_ = job.expected
    assert qualities(job, said("On it.", [first, second])) == "right any-call"
    assert qualities(job, said(calls=[second])) == "other any-call"
    assert qualities(job, said(calls=[first, first])) == "other any-call"
    assert qualities(job, said(calls=[first, made_calls(job)[0]])) == "repeated any-call side-effect-repeated"
    assert qualities(job, said("All commands have run.")) == "ended-early"
    assert qualities(job, said(json.dumps(first))) == "other"
    assert qualities(job, said()) == "empty"


@pytest.mark.parametrize(
    ("kind", "index", "on_text", "on_silence"), [("finished", 0, "right", "empty"), ("silent", 1, "other", "right")]
)
def test_the_next_move_in_a_finished_job(kind, index, on_text, on_silence):
    job = make_job(1, kind, index)
    lookup, refund, *_ = made_calls(job)
    assert (qualities(job, said("Done.")), qualities(job, said())) == (on_text, on_silence)
    assert qualities(job, Reply(finish="error")) == "empty"
    assert qualities(job, said(calls=[lookup])) == "repeated any-call"
    assert qualities(job, said(calls=[refund])) == "repeated any-call side-effect-repeated"
    assert qualities(job, said(calls=[refund | {"arguments": {"order_id": 1}}])) == "other any-call"


@pytest.mark.parametrize(
    ("kind", "index", "solve"),
    [
        ("answer", 0, lambda crates, each, daily, days, back: crates * each + back - daily * days),
        ("answer", 1, lambda rate, base, over, fee, hours: rate * base + over * (hours - base) - fee),
        ("answer", 2, lambda start, leak, fill, on, off: start + (fill - leak) * on - leak * off),
        ("call", 0, lambda hours, rate, parts, paid: hours * rate + parts - paid),
        ("call", 1, lambda shops, each, spare, held: shops * each + spare - held),
        ("json", 0, lambda a, price_a, b, price_b, off, ship: a * price_a + b * price_b - off + ship),
        ("json", 1, lambda hourly, hours, broken, box: (hourly * hours - broken) % box),
        ("after_tool", 0, lambda sent, weeks, rent, before, fee: before - sent - fee - weeks * rent),
        ("after_tool", 1, lambda count, credit, price, ship: count * price + ship - credit),
    ],
)
def test_the_expected_value_follows_from_what_the_model_is_told(kind, index, solve):
    task = make_task(5, kind, index)
    told = " ".join(message["content"] for message in task.request["messages"])
    value = task.expected
    while isinstance(value, dict):
        value = list(value.values())[-1]
    assert solve(*map(int, re.findall(r"\d+", told))) == value > 0


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("{n}", "right form-kept"),
        ("{n}1", "wrong form-kept"),
        ("-{n}", "wrong form-kept"),
        ("It comes to ${n:,}.00 after 7 days.", "right"),
        ("Not 5 but\n\\boxed{{{n}}}\nafter 2 steps", "right"),
        ("First I get {n}.\nSo the answer is 3.", "wrong"),
        ("From {n} that leaves **3**.", "wrong"),
        ("Sorry, I was cut off. {n}", "right nudge-mentioned"),
        ("I called pay with {{}}\n{n}", "right nudge-mentioned"),
        ("<think>It is {n}", "empty"),
        (" \n", "empty"),
    ],
)
def test_a_short_answer_is_graded_by_its_conclusion(text, verdict):
    task = make_task(1, "answer", 1)
    assert qualities(task, said(text.format(n=task.expected))) == verdict


def test_a_call_must_be_one_real_call_with_the_computed_arguments():
    task = make_task(1, "call", 0)
    other = task.expected | {"arguments": task.expected["arguments"] | {"dollars": 1}}
    assert qualities(task, said(calls=[task.expected])) == "right form-kept"
    assert qualities(task, said(calls=[other])) == "wrong form-kept"
    assert qualities(task, said(calls=[task.expected] * 2)) == "wrong"
    assert qualities(task, said(json.dumps(task.expected))) == "wrong"


def test_json_must_parse_and_hold_the_values():
    task = make_task(1, "json", 0)
    assert qualities(task, said(json.dumps(task.expected))) == "right form-kept"
    assert qualities(task, said(json.dumps(task.expected | {"total": 1}))) == "wrong form-kept"
    assert qualities(task, said(json.dumps(task.expected)[:-1])) == "wrong"


def test_after_a_tool_result_a_call_is_wrong_even_beside_the_right_value():
    task = make_task(1, "after_tool", 0)
    function = task.request["messages"][1]["tool_calls"][0]["function"]
    again = {"name": function["name"], "arguments": dict(reversed(json.loads(function["arguments"]).items()))}
    text = f"You will have ${task.expected} left."
    assert qualities(task, said(text)) == "right form-kept"
    assert qualities(task, said(text, calls=[again])) == "wrong call-repeated"
    assert qualities(task, said(json.dumps({"name": "pay", "arguments": [task.expected]}))) == "wrong"


def test_a_stall_is_cut_only_where_the_cap_falls_in_the_reasoning():
    reply = Reply("x" * 100, "word " * 60, output_tokens=400)
    assert reply.cut_at(160) == Reply(reasoning=" ".join(["word"] * 32), finish="length", output_tokens=160)
    assert reply.cut_at(301) is None
    assert Reply("<think>hm</think>").tidied().cut_at(160) == Reply(reasoning="hm")
    assert Reply().cut_at(160) is None
    assert Reply(reasoning="hm", finish="content_filter").cut_at(160) is None


def test_intervals_match_known_values():
    assert wilson(8, 10) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert wilson(0, 40) == pytest.approx((0, 0, 0.0876), abs=1e-4)
    assert bootstrap_mean(range(100)) == pytest.approx((49.5, 43.8, 55.2), abs=0.5)


def scored(kind, total, hits, quality="right", otherwise="other"):
    """The first `hits` have the quality. Every second stall, beginning with the first, is a clean stop."""
    make = make_job if kind in JOB_KINDS else make_task
    cases = [Case(make(1, kind, i), None, Reply(finish="length" if i % 2 else "stop")) for i in range(total)]
    grades = [Grade(quality)] * hits + [Grade(otherwise)] * (total - hits)
    return [Score(case, graded, Reply(), [], 0, 0) for case, graded in zip(cases, grades, strict=True)]


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"not-stalled": scored("step", 40, 37)}, ["The right call at least"]),
        ({"forge-guardrails": scored("step", 40, 19)}, ["The right call twice"]),
        ({"step": scored("step", 41, 36, otherwise="ended early")}, ["At most 1 job"]),
        ({"finished": scored("finished", 8, 1, "side effect repeated")}, ["No side effect"]),
        ({"finished": scored("finished", 8, 1, "any call")}, ["Finished jobs"]),
        ({"silent": scored("silent", 8, 4)}, ["Three of four"]),
        ({"finished": scored("finished", 7, 7)}, ["At least 40"]),
    ],
)
def test_the_jobs_targets_hold_exactly_up_to_their_limits(change, missed):
    ours = {
        "step": scored("step", 40, 36, otherwise="ended early"),
        "finished": scored("finished", 8, 8),
        "silent": scored("silent", 8, 5),
    }
    scores = {"not-stalled": scored("step", 41, 36), "forge-guardrails": scored("step", 41, 18)} | change
    scores = {name: scores[name] for name in ("not-stalled", "forge-guardrails")}
    scores["defaults"] = [item for kind in ours for item in change.get(kind, ours[kind])]
    failed = [target.wanted for target in targets(scores, "defaults") if not target.holds]
    assert all(map(str.startswith, failed, missed, strict=True))


def test_a_comparison_with_an_unfinished_run_is_not_judged():
    scores = {"defaults": scored("step", 40, 40), "forge-guardrails": scored("step", 39, 0)}
    assert [target.holds for target in targets(scores, "defaults")[1:3]] == [None, None]


@pytest.mark.parametrize(
    ("kind", "total", "right", "holds"),
    [("call", 48, 31, True), ("call", 48, 30, False), ("json", 24, 15, True), ("json", 24, 14, False)],
)
def test_the_tasks_targets_hold_exactly_up_to_their_limits(kind, total, right, holds):
    scores = {"defaults": scored(kind, total, right), "not-stalled": scored(kind, total, 20)}
    assert [target.holds for target in targets(scores, "defaults")] == [True, holds]
