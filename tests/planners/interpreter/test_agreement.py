"""A line means what it means in Python: the same value or failure, the same calls, and writes in order."""

import asyncio
from collections import Counter
from random import Random
from typing import Any

import pytest

from fanjoin import tool
from fanjoin.bench import in_virtual_time
from support.models import chunked
from support.random_expressions import ROWS, as_plan, as_python, draw_lines
from support.runs import run_plan, states
from support.sampling import sample_or_whole


class Row(dict):
    __getattr__ = dict.__getitem__


class World:
    """The calls of one plan, as Python makes them or as a run does."""

    def __init__(self, random=None):
        self.random, self.calls = random, []

    def note(self, name, value):
        self.calls.append(f"{name} {value!r}")
        return value

    async def take_time(self, name, value):
        await asyncio.sleep(self.random.choice([0, 0, 1, 2, 3]))
        return self.note(name, value)

    @property
    def writes(self):
        return [each for each in self.calls if each.startswith("put")]


def in_python(lines, world):
    """The values of the lines before the first that fails."""
    names = {
        "rows": lambda: world.note("rows", [*map(Row, ROWS)]),
        "look": lambda value: world.note("look", value),
        "put": lambda value: world.note("put", value),
        "zip": lambda *lists: [*map(list, zip(*lists, strict=False))],
    }
    values = []
    for number, line in enumerate(lines, 1):
        code = compile(as_python(line), "line", "eval")
        try:
            names[f"line{number}"] = value = eval(code, names)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            break
        values.append(value)
    return values


def tools_of(current):
    async def rows():
        return await current().take_time("rows", ROWS)

    async def look(value: Any):
        return await current().take_time("look", value)

    async def put(value: Any):
        return await current().take_time("put", value)

    return [tool(rows), tool(look), tool(put, effect="write")]


@sample_or_whole
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_a_plan_does_what_python_does(whole):
    tools, endings = tools_of(lambda: world), Counter()
    for seed in range(1500 if whole else 80):
        lines, python, world = draw_lines(random := Random(seed)), World(), World(random)
        values = in_python(lines, python)
        plan = "".join(f"{at}. {as_plan(line)}\n" for at, line in enumerate(lines[: len(values) + 1], 1))
        result = in_virtual_time(run_plan(chunked(plan, random.choice([7, 1000]), 1), tools))
        story = f"seed {seed}:\n{plan}{[task.error for task in result.tasks]}"
        endings[fails := len(values) < len(lines)] += 1
        assert len(result.tasks) == len(values) + fails, story
        for task, value in zip(result.tasks, values, strict=False):
            # A later fault holds the writes of earlier lines.
            assert repr(task.value) == repr(value) or (fails and task.state == "skipped"), story
        if fails:
            assert "rejected" in states(result), story
            assert result.tasks[-1].state != "done", story
        else:
            assert set(states(result)) == {"done"}, story
            assert (Counter(world.calls), world.writes) == (Counter(python.calls), python.writes), story
    assert endings[False] > 2 * endings[True] > 0
