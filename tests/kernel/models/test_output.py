from typing import Literal

import pytest
from pydantic import BaseModel

from fanjoin import Budget, Compiler, ReAct
from support.models import Scripted
from support.runs import solve


class City(BaseModel):
    name: str
    people: int


OSLO = '{"name": "Oslo", "people": 7}'


@pytest.mark.parametrize(
    ("output", "reply", "answer"),
    [
        (City, OSLO, City(name="Oslo", people=7)),
        (City, f"```json\n{OSLO}\n```", City(name="Oslo", people=7)),
        (list[City], f"Here it is: [{OSLO}]. Enjoy!", [City(name="Oslo", people=7)]),
        (int, "Final Answer: 42", 42),
        (Literal["yes", "no"], "yes", "yes"),
        (str, "42", "42"),
    ],
)
@pytest.mark.parametrize(
    "planner", [Compiler(), ReAct(), ReAct(protocol="text")], ids=["compiler", "native", "text"]
)
async def test_the_answer_is_validated_into_the_output_type(planner, output, reply, answer):
    result = await solve(planner, Scripted(reply), output=output)
    assert (result.answer, type(result.answer)) == (answer, type(answer))


async def test_the_model_is_shown_the_schema_and_then_its_fault():
    model = Scripted('{"name": "Oslo"}', OSLO)
    result = await solve(ReAct(), model, output=City)
    assert (result.answer.people, model.purposes) == (7, ["react", "repair"])
    assert ('"people"' in model.said(0), "people: Field required" in model.said(1)) == (True, True)


async def test_repair_is_bounded_and_keeps_the_last_attempt():
    result = await solve(
        lambda run, question: run.ask(question, output=City), Scripted("no", "nope", "never")
    )
    assert (result.status, result.answer, result.partial, result.usage.model_calls) == (
        "failed",
        None,
        "never",
        3,
    )


async def test_repair_counts_against_the_budget():
    result = await solve(ReAct(), Scripted("no"), output=City, budget=Budget(model_calls=1))
    assert (result.status, result.partial) == ("exhausted", "no")


async def test_finish_fills_the_output_without_another_call(shop):
    result = await solve(
        Compiler(),
        Scripted('1. record()\n2. finish({"name": "Oslo", "people": $1.kg})'),
        shop.tools,
        output=City,
    )
    assert (result.answer, result.usage.model_calls) == (City(name="Oslo", people=3), 1)
