"""Plans that try to take all the memory or time there is. As a program, it runs one under a cap on both."""

import asyncio
import re
import resource
import sys
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from fanjoin import Budget, Compiler, Kernel
from support.journals import Notebook
from support.models import Scripted


class Page(BaseModel):
    text: str


async def things(names: list[str]):
    every = {
        "decimal": Decimal("9e99"),
        "fraction": Fraction(7, 3),
        "pages": [Page(text="a" * size) for size in (2_000_000, 2_000_000)],
        "set": set(range(100_000)),
        "tuple": tuple(range(200_000)),
        "bytes": [bytes(size) for size in (2_000_000, 2_000_000)],
    }
    return {name: every[name] for name in ["decimal", *names]}


async def echo(value: Any):
    return value


def repeated(first, line, times, last="finish(@)"):
    """`@` is the line before."""
    lines = [first, *[line] * times, last]
    return [each.replace("@", f"${number}") for number, each in enumerate(lines, 1)]


BIG = "0x" + "f" * 1000
MANY = '"a" * 100000'
# Each follows `1. things(...)`, which gives those that it names.
PLANS = {
    "squared ints": repeated("len($1) + 1", "@ * @", 40),
    "squared fractions": repeated("$1.fraction + 1", "@ * @", 40),
    "continued fractions": repeated("$1.fraction + 1", "@ + 1 / @", 40),
    "decimals as ints": repeated("$1.decimal + 1", "@ * @", 13, "[int(@) for _ in 'abcdefgh']"),
    "rounded decimals": repeated("$1.decimal + 1", "@ * @", 13, "[round(@) for _ in 'abcdefgh']"),
    "long division": [f"[0x{'f' * 12000} // 0x{'f' * 6000} > 0 for _ in {MANY}] + $1"],
    "big ints as text": [f"len(str([{BIG}] * 900000))"],
    "big ints as an answer": [f"finish([{BIG}] * 900000)"],
    "floats as text": ["len(str([1 / 3e300] * 5000000))"],
    "doubled lists": repeated("[$1.decimal]", "[@, @]", 60),
    "doubled arguments": repeated("echo(1)", "echo([@, @])", 40, "@ == @[::-1]"),
    "added lists": repeated("[$1.decimal]", "@ + @", 60),
    "added texts": repeated("str($1.decimal)", "@ + @", 60),
    "escaped texts": repeated("str($1.decimal)", "str([@, '\\\\'])", 60),
    "quoted texts": repeated("str($1.decimal) + '\\\\'", 'f"{@!r}"', 60),
    "deep lists": repeated("[$1.decimal]", "[[[[[@]]]]]", 400),
    "deep dicts": repeated("[$1.decimal]", '{"a": @} if 0 == 0 else []', 900),
    "a long flow": repeated("[echo(1)]", "ok(@)[:9]", 900),
    "a wide format": ['len(f"{1:٩٩٩٩٩٩٩٩٩}")'],
    "half a character": ['echo(f"{55296:c}")', 'finish(f"{55296:c}")'],
    "split": ['len(("ab " * 3000000).split())'],
    "split at commas": ['len(("ab," * 3000000).split(","))'],
    "join": [f"len(({MANY}).join({MANY}))"],
    "strip": ['len(("a" * 900000).strip("é" * 20000 + "a"))'],
    "in a text": ['[len($1) for _ in "a" * 9000 if "a" * 999 + "b" in "a" * 2400]'],
    "in a set": [f"[1 in $1.set for _ in {MANY}]"],
    "less a set": [f"[len(s - s) for s in [$1.set] for _ in {MANY}]"],
    "a tuple": [f"[t == 1 for t in [$1.tuple] for _ in {MANY}]"],
    "equal records": ["[$1.pages[0]] * 900000 == [$1.pages[1]] * 900000"],
    "equal bytes": ["[$1.bytes[0]] * 900000 == [$1.bytes[1]] * 900000"],
    "in records": ["$1.pages[0] in [$1.pages[1]] * 900000 + [0]"],
    "many records": ["echo([$1.pages[0]] * 3000000)"],
    "sorted": ["len(sorted($1.tuple[::-1] * 2))"],
    "sorted texts": ['len(sorted(["a" * 90 + str(n % 7) for n in $1.tuple[:99]] * 2000))'],
    "sum": ["sum([$1.decimal] * 9000000)"],
    "zip": ['len(zip("a" * 900000, "b" * 900000))'],
    "a line in a loop": ["len($1)", "len([n + $2 for n in $1.tuple])"],
    "a line in nested loops": ["len($1)", "len([$2 for a in 'a' * 900 for b in 'b' * 900])"],
    "many calls": [f"[echo(a) for a in 'a' * 900 for b in {MANY}]"],
    "many lines of calls": ["[echo(n) for n in $1.tuple[:1000] if n + len($1)]"] * 30,
    "many previews": ['finish(f"' + "{len('a' * 9000000)}" * 2000 + '")'],
    "many references": ["str($1.tuple)", 'finish("' + "${2}" * 5000 + '")'],
    "long chains": ["$1" + ".a" * 9000, "-" * 9000 + "$1", "$1" + " + 1" * 4000, "$1" + " or 1" * 3000],
    "nested strings": ["echo(" + 'f"{' * 500, "[" * 5000 + "$1", "not " * 4000 + "$1"],
}


async def run(lines):
    first = f"things({re.findall(r'[$]1[.]([a-z]{2,})', ''.join(lines))})"
    plan = "".join(f"{number}. {line}\n" for number, line in enumerate([first, *lines], 1))
    model, tools, budget = Scripted(plan, "done"), [things, echo], Budget(seconds=None, tool_calls=None)
    result = await Kernel(Compiler(), model=model, tools=tools, journal=Notebook(), budget=budget).run("?")
    assert result.status == "finished", result.reason
    assert not [task.error for task in result.tasks if "MemoryError" in str(task.error)]
    str(result.answer)[:1000].encode()
    return result


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (700 << 20, 700 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
    asyncio.run(run(PLANS[sys.argv[1]]))
