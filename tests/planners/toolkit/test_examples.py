"""Every planner is shown the same examples, each in its own form."""

import pytest

from fanjoin import Compiler, Example, ReAct, ReWOO
from support.models import Scripted
from support.runs import solve

OLDEST = Example(
    "Who is oldest?",
    '1. band = members("Abba")\n2. min(band.names, key=born)\n3. finish(f"It is {$2}.")',
    [{"names": ["Frida", "Agnetha"]}, 1945, 1950],
)


async def shown(planner):
    model = Scripted("Final Answer: ok")
    await solve(planner, model)
    return [each.text.partition("\n\n")[0] for each in model.requests[0].messages[2:-1]]


async def test_react_is_shown_the_calls_that_the_expressions_make():
    first = ['Action: members("Abba")', 'Observation: {"names": ["Frida", "Agnetha"]}']
    serial = ['Action: born("Frida")', "Observation: 1945", 'Action: born("Agnetha")', "Observation: 1950"]
    parallel = ["\n".join(serial[::2]), "\n".join(serial[1::2])]
    for turns, is_parallel in ((serial, False), (parallel, True)):
        react = ReAct(protocol="text", parallel=is_parallel, examples=[OLDEST])
        assert await shown(react) == [*first, *turns, "Final Answer: It is Frida."]


async def test_the_joiner_is_shown_the_value_of_each_line():
    example = Example("?", '1. size("a") + size("b")\n2. warn() if $1 > 9\n3. $1 * 2', [1, 2], "Six.")
    assert (await shown(Compiler(examples=[example])))[1:] == ["Results:\n$1 = 3\n$3 = 6", "Six."]


async def test_an_example_that_cannot_be_played_is_shown_as_it_was_written():
    example = Example("?", '1. look("a")\n2. sum($1, 3)\n3. join()', [1, 4], "Four.")
    assert "Results:\n$1 = 1\n$2 = 4" in await shown(Compiler(examples=[example]))
    assert "Action: sum(1, 3)" in await shown(ReAct(protocol="text", examples=[example]))


async def test_an_example_may_answer_without_a_tool():
    assert await shown(ReAct(protocol="text", examples=[Example("Hi", "Hello!")])) == ["Final Answer: Hello!"]


async def test_a_language_without_expressions_leaves_such_an_example_out():
    assert await shown(ReWOO(examples=[OLDEST])) == []


def test_react_refuses_an_example_that_lacks_a_result():
    with pytest.raises(ValueError, match="one result for each call"):
        ReAct(examples=[OLDEST._replace(results=OLDEST.results[:2])])
