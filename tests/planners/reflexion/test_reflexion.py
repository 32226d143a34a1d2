from collections import defaultdict

import pytest

from fanjoin import Budget, Compiler, Exhausted, Lesson, Reflexion, Verdict
from fanjoin.bench import in_virtual_time
from support import data
from support.models import Roles, Scripted
from support.runs import solve


async def act(run, question):
    return await run.ask(question)


def verdicts(*given):
    remaining = iter(given)

    async def evaluate(run, question, attempt):
        return next(remaining)

    return evaluate


def cast(**scripts):
    return Roles(
        **{"ask": [f"try {n}" for n in range(1, 10)], "reflect": [f"lesson {n}" for n in range(1, 10)]}
        | scripts
    )


async def test_each_trial_starts_afresh_with_the_last_reflections_and_a_summary_of_the_rest():
    model = cast(summarise=["in short"])
    result = await solve(
        Reflexion(
            act, evaluate=verdicts(False, Verdict(False, feedback="too low"), False, True), trials=9, memory=2
        ),
        model,
    )
    last = model.said("ask")[-1]
    assert (result.answer, model.said("ask")[0], len(model.said("reflect"))) == ("try 4", "A question?", 3)
    assert ("in short" in last, "1. lesson 2\n2. lesson 3" in last, "lesson 1" in last, "try" in last) == (
        True,
        True,
        False,
        False,
    )
    assert ("lesson 1" in model.said("summarise")[0], "too low" in model.said("reflect")[1]) == (True, True)


async def test_a_model_judges_only_if_there_is_no_evaluator():
    result = await solve(Reflexion(act), model := cast(judge=["No: it is wrong.", '{"passed": true}']))
    assert (result.answer, "it is wrong" in model.said("reflect")[0]) == ("try 2", True)
    assert (
        await solve(Reflexion(act, evaluate=lambda *_: False, judge_model=Scripted("yes")), cast())
    ).answer is None


@pytest.mark.parametrize(
    ("given", "trials", "best", "reason"),
    [
        ([False] * 5, 5, "try 5", "none of 5 trials"),
        ([Verdict(False, score) for score in (1, 3, 2, 1, 9)], 4, "try 2", "stopped improving"),
        ([Verdict(False, score) for score in (1, 0, 2, 0, 0.5)], 5, "try 3", "stopped improving"),
    ],
)
async def test_giving_up_keeps_the_best_attempt(given, trials, best, reason):
    result = await solve(Reflexion(act, evaluate=verdicts(*given), trials=5, memory=5), model := cast())
    assert (result.status, result.partial, reason in result.reason) == ("exhausted", best, True)
    assert (len(model.said("ask")), len(model.said("reflect"))) == (trials, trials - 1)


async def test_an_exhausted_actor_is_a_failed_trial_and_an_empty_one_gets_no_reflection(shop):
    async def actor(run, question):
        if (trial := next(trials)) == 2:
            await run.call("search", {"query": "clue"})
        if trial < 3:
            raise Exhausted("out of ideas")
        return "found"

    trials, model = iter([1, 2, 3]), cast()
    result = await solve(Reflexion(actor, evaluate=verdicts(True)), model, shop.tools)
    (reflected,) = model.said("reflect")
    assert (result.answer, "<clue>" in reflected, "out of ideas" in reflected) == ("found", True, True)


async def test_the_evaluator_sees_its_own_trial_s_tasks_and_a_write_is_not_repeated(shop):
    seen = []

    async def evaluate(run, question, attempt):
        seen.append([task.state for task in attempt.tasks])
        return False

    model = Roles(plan=['1. send("hi")'], join=["sent"], reflect=["hm"])
    await solve(Reflexion(Compiler(), evaluate=evaluate, trials=2), model, shop.tools)
    assert (seen, shop.sent) == ([["done"], ["rejected"]], ["hi"])


@pytest.mark.parametrize("budget", [Budget(model_calls=3), Budget(seconds=5)])
async def test_a_spent_budget_keeps_the_best_attempt(budget):
    model = cast(reflect=["hm", [99, "hm"]])
    result = await solve(
        Reflexion(act, evaluate=verdicts(Verdict(False, 2), Verdict(False, 1))), model, budget=budget
    )
    assert (result.status, result.partial) == ("exhausted", "try 1")


async def test_a_provider_s_failure_is_no_trial_and_a_score_alone_is_no_verdict():
    assert (await solve(Reflexion(act), cast(ask=[[OSError()]]))).status == "failed"
    with pytest.raises(TypeError, match="a bool or a Verdict"):
        await solve(Reflexion(act, evaluate=verdicts(0.2)), cast())


class Shelf(list):
    async def recall(self, question, scope):
        return self

    async def remember(self, lessons):
        self.extend(lessons)


async def test_a_store_takes_only_lessons_that_preceded_a_success_and_gives_them_within_their_scope():
    shelf = Shelf()

    async def first_prompt(*given, user="ada", version="1"):
        planner = Reflexion(
            act, evaluate=verdicts(*given), trials=2, store=shelf, scope=str.upper, version=version
        )
        await solve(planner, model := cast(), context=user, run_id="r")
        return model.said("ask")[0]

    await first_prompt(False, False)
    assert shelf == []
    await first_prompt(False, True)
    assert shelf == [Lesson(text="lesson 1", question="A question?", run_id="r", version="1", scope="ADA")]
    assert [
        "lesson 1" in await first_prompt(True, **each) for each in ({}, {"user": "bob"}, {"version": "2"})
    ] == [True, False, False]


@pytest.mark.slow
def test_hotpotqa_replays():
    attempts = defaultdict(list)
    for row in data.public("reflexion_hotpotqa/reflexion.jsonl.gz"):
        if not row["carried_over"]:
            attempts[row["question"]].append(row)

    async def solved_in(rows):
        remaining = iter(rows)

        async def actor(run, question):
            if (row := next(remaining, None)) is None or row["outcome"] == "halted":
                raise Exhausted("halted", partial="no answer")
            return row["outcome"]

        planner = Reflexion(
            actor, evaluate=lambda run, question, attempt: attempt.answer == "correct", trials=5
        )
        result = await solve(planner, Scripted("A reflection."))
        return rows[len(result.details["run"]["trials"]) - 1]["trial"] if result.status == "finished" else 9

    trials = [in_virtual_time(solved_in(rows)) for rows in attempts.values()]
    assert [sum(each <= trial for each in trials) for trial in range(1, 6)] == [32, 42, 48, 50, 51]
