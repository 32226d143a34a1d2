"""Any strategy inside any other, under one budget and one permit."""

import pytest

import fanjoin
from fanjoin import Budget, Compiler, Limits, PlanAndExecute, ReAct, Reflexion, SelfConsistency, as_tool, tool
from fanjoin.adapters import ToolCall
from support.models import Roles
from support.runs import solve


def cast(limits):
    def plan(prompt):
        return {"top": '1. inner("a")\n2. inner("b")\n3. finish([$1, $2])'}.get(
            prompt, '["look"]\n#E1 = wait[1]\n1. wait(1)'
        )

    def react(prompt):
        return [1, "42" if prompt == "1.0" else ToolCall("wait", '{"seconds": 1}')]

    answers = {
        name: [[1, "Final Answer: 42"]] for name in ("reason", "join", "solve", "aggregate", "propose")
    }
    judges = {
        "check": ["yes"],
        "critique": ["Score: 10"],
        "judge": lambda prompt: "9" if "Score these" in prompt else "yes",
    }
    return Roles(limits, plan=plan, react=react, draft=["42"], reflect=["hm"], **answers, **judges)


NAMES = [
    "ChainOfThought",
    "Compiler",
    "PlanAndExecute",
    "PlanAndSolve",
    "ReAct",
    "ReWOO",
    "Reflection",
    "Reflexion",
    "SelfConsistency",
    "TreeOfThoughts",
]
AROUND = {
    "a vote": SelfConsistency,
    "trials": Reflexion,
    "a critic": fanjoin.Reflection,
    "a step": lambda inner: PlanAndExecute(executor=inner),
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("name", NAMES)
async def test_every_strategy_works_with_a_model_alone_inside_every_other_and_as_a_tool(shop, name, around):
    one = Limits(concurrency=1)
    inner = as_tool(
        AROUND[around](getattr(fanjoin, name)()),
        name="inner",
        description="",
        tools=[tool(shop.wait, limits=one)],
    )
    result = await solve(Compiler(), cast(one), [inner], question="top")
    assert result.answer == ["42", "42"]
    paths = [record["path"] for record in result.trace["tasks"] + result.trace["model_calls"]]
    assert len(set(paths)) == len(paths)


async def test_reflexion_around_plan_and_execute_around_react_holds_one_budget_at_every_size(shop):
    async def outcome(model_calls):
        one, passes = Limits(concurrency=1), iter([False, True])
        planner = Reflexion(PlanAndExecute(executor=ReAct()), evaluate=lambda *_: next(passes))
        result = await solve(
            planner, model := cast(one), [tool(shop.wait, limits=one)], budget=Budget(model_calls=model_calls)
        )
        return result.status, len(model.requests)

    assert [await outcome(calls) for calls in range(1, 13)] == [
        *(("exhausted", n) for n in range(1, 11)),
        *[("finished", 11)] * 2,
    ]


@pytest.mark.parametrize(("calls", "status"), [(4, "exhausted"), (11, "finished")])
async def test_votes_inside_a_compiled_plan_share_its_budget(calls, status):
    vote = as_tool(SelfConsistency(), name="inner", description="")
    result = await solve(
        Compiler(),
        model := cast(Limits(concurrency=1)),
        [vote],
        question="top",
        budget=Budget(model_calls=calls),
    )
    assert (result.status, len(model.requests) <= calls) == (status, True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SelfConsistency", {"samples": 0}),
        ("SelfConsistency", {"stop": "early"}),
        ("SelfConsistency", {"inner": ReAct}),
        ("TreeOfThoughts", {"search": "a*"}),
        ("TreeOfThoughts", {"propose": 3}),
        ("Reflexion", {"store": []}),
        ("Reflection", {"min_gain": -1}),
        ("PlanAndExecute", {"step_budget": 5}),
        ("ReWOO", {"solver_model": "gpt"}),
        ("ChainOfThought", {"prompt": None}),
    ],
)
def test_bad_settings_raise_at_construction(name, settings):
    with pytest.raises((TypeError, ValueError), match="must"):
        getattr(fanjoin, name)(**settings)
