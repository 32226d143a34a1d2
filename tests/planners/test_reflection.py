import pytest

from fanjoin import Reflection
from support.models import Roles
from support.runs import solve


@pytest.mark.parametrize(
    ("scores", "answer", "calls"),
    [([9.5], "draft", 2), ([3, 6, 8, 9], "second", 6), ([5, 5.2], "first", 4), ([5, 4], "draft", 4)],
    ids=["good enough", "the cap", "too little gain", "worse"],
)
async def test_reflection_revises_while_it_gains_and_gives_the_best(scores, answer, calls):
    model = Roles(
        draft=["draft"],
        critique=[f"Too long, by 3 words. Score: {each}/10" for each in scores],
        revise=["first", "second"],
    )
    result = await solve(Reflection(), model)
    assert (result.answer, result.usage.model_calls) == (answer, calls)
    assert all("Too long" in each for each in model.said("revise"))


async def test_a_critique_that_never_fits_is_a_named_failure_that_keeps_the_draft():
    result = await solve(Reflection(), Roles(draft=["draft"], critique=["Hm."], repair=["Hm."]))
    assert (result.status, result.partial, "'critique' reply" in result.reason) == ("failed", "draft", True)
