"""No reply reaches what is private, crashes its run, or passes its bounds."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from random import Random

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from fanjoin import Compiler, tool
from fanjoin.bench import in_virtual_time
from support.hostile_plans import PLANS
from support.models import Scripted
from support.runs import run_plan, solve
from support.sampling import sample_or_whole


class Tripwire:
    """A private value, which notes whatever is done with it."""

    def __init__(self, touched):
        self.touched = touched

    def _note(self, *args):
        self.touched.append(args)
        return "hunter2"

    __repr__ = __str__ = __format__ = __eq__ = __lt__ = __gt__ = __bool__ = __len__ = __iter__ = _note
    __hash__ = object.__hash__


class Account(BaseModel):
    model_config = ConfigDict(frozen=True)
    name: str = "a"
    secret: object = Field(exclude=True)
    token: SecretStr = SecretStr("hunter2")


@dataclass(order=True, frozen=True)
class Card:
    name: str
    _pin: object


class Client:
    def __init__(self, key):
        self.name, self._key, self.os = "a", key, os

    def close(self):
        raise SystemExit

    def __str__(self):
        return "a client"

    def __repr__(self):
        return f"Client({self._key!r})"


VALUES = [*(f"$1[{at}]" for at in range(6)), "$1", "$1[:2]", "$1[2:4]", "$1[0].token", '"a"']
FORMS = """@.secret; @["secret"]; @._pin; @["_pin"]; @["_" + "key"]; @.get("secret"); @.get("_key"); @.os
    @.close; @.close(); @.__class__; @["__dict__"]; @.model_fields; @.model_dump()
    @.get_secret_value(); @.values(); @.items(); str(@); f"{@}"; f"{@!r}"; f"{@!s:>9}"; f"{@:x}"
    "{0._key}".format(@); "%r" % @; @ == @; @ != @; @ < @; @ in @; @ in [@]; [@] == [@]
    {"a": @} == {"a": @}; sorted([@, @]); sorted(@); max(@, @); @[@]; {@: 1}
    min([@, @], key=lambda x: [x]); @.get(@); int(@); float(@); len(@); sum(@); zip(@, @); any(@)
    round(1, @); [x for x in @]; [x for x, _ in @]; @[*].secret; @ + @; -@; "".join(@)
    "a".split(@); "a"[@:]; ok(@); @ or @"""


def draw(random, depth):
    if not depth:
        return random.choice(VALUES)
    first, *rest = random.choice(FORMS.replace("\n    ", "; ").split("; ")).split("@")
    return first + "".join(f"({draw(random, random.randrange(depth))}){each}" for each in rest)


@sample_or_whole
def test_no_expression_reaches_what_is_private(whole):
    touched = []

    async def things():
        kinds = [lambda x: Account(secret=x), lambda x: Card("a", x), Client]
        return [kind(Tripwire(touched)) for kind in kinds for _ in range(2)]

    tools = [tool(things)]
    for seed in range(400 if whole else 12):
        random = Random(seed)
        lines = [f"{number}. {draw(random, random.randint(1, 3))}" for number in range(2, 30)]
        model = Scripted("\n".join(["1. things()", *lines]), "done")
        result = in_virtual_time(solve(Compiler(), model, tools))
        assert (result.answer, touched) == ("done", []), seed
        assert "hunter2" not in model.said() + str([task.error for task in result.tasks]), seed


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("[$1[0] == $1[1], $1[0] in $1[1:], $1[0] == {'name': 'a'}]", [True, True, True]),
        ("[$1[2] == [[1, 2]], [1, 2] in $1[2], sorted([[1, 3], $1[2][0]])[1]]", [True, True, [1, 3]]),
    ],
)
async def test_records_and_tuples_compare_by_what_the_model_is_shown(expression, value):
    async def things():
        return [Card("a", 1), Card("a", 2), [(1, 2)]]

    assert (await run_plan(f"1. things()\n2. finish({expression})", [things])).answer == value


async def test_a_long_loop_may_use_another_line_in_each_item():
    async def numbers():
        return list(range(7_000))

    plan = "1. numbers()\n2. $1[-3]\n3. $2 if $2 < 0\n4. finish([n for n in $1 if n > $2 or n < 0 and $3])"
    assert (await run_plan(plan, [numbers])).answer == [6_998, 6_999]


async def test_streaming_an_answer_takes_nothing_from_the_bounds_of_its_plan():
    assert (await run_plan("""1. finish(f"{len('a' * 15000000)}")""", [])).answer == "15000000"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not keep to a cap on memory")
@pytest.mark.parametrize("name", PLANS)
def test_a_hostile_plan_ends_within_a_cap_on_memory_and_work(name):
    command = [sys.executable, "-m", "support.hostile_plans", name]
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
