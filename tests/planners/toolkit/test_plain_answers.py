"""A planner's reply that is no plan, under the strategies that plan first."""

import pytest

from fanjoin import PlanAndExecute, ReWOO
from fanjoin.adapters import TokenCap
from support.models import Scripted
from support.runs import solve

pytestmark = pytest.mark.parametrize("planner", [ReWOO(), PlanAndExecute()], ids=type)


@pytest.mark.parametrize("answer", ["Hello there!", "I would be glad to. Which order?", "3.5 kg [roughly]."])
@pytest.mark.parametrize("before", ["", "<think>1. Greet.</think>Final Answer: "])
async def test_plain_words_are_the_answer_in_one_call(shop, planner, before, answer):
    result = await solve(planner, model := Scripted(before + answer), shop.tools)
    assert (result.answer, len(model.requests)) == (answer, 1)


@pytest.mark.parametrize(
    "reply",
    [
        "Sure.\n1. Look it up.\n2. Send it.",
        "**Plan:** look it up",
        "Let me look that up.",
        '{"todo": "look"}',
        'search("a")',
        "<think>Hm.</think>",
        ["Hello th", TokenCap()],
    ],
)
async def test_an_attempt_at_a_plan_is_no_answer_and_nor_is_an_apology_for_it(shop, planner, reply):
    result = await solve(planner, model := Scripted(reply, "Sorry."), shop.tools)
    assert (result.status, len(model.requests)) == ("failed", 3)
