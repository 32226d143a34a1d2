"""Tree of Thoughts on the Game of 24. The model suggests and judges moves; the arithmetic is checked exactly.

The local model will seldom solve it. Set MODEL to a better one.
"""

import asyncio
import operator
import re
import sys
from fractions import Fraction

from _model import example_model

from fanjoin import Kernel, TreeOfThoughts

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MOVE = re.compile(r"(-?\d{1,6}(?:/[1-9]\d{0,5})?) ([-+*/]) (-?\d{1,6}(?:/[1-9]\d{0,5})?)")
PUZZLE = sys.argv[1:] or ["4", "5", "6", "10"]


def left_after(path):
    return [Fraction(each) for each in (path[-1].rpartition("left: ")[2].split() if path else PUZZLE)]


def play(numbers, a, sign, b):
    """The thought for a move, or None if the move is not legal."""
    left = list(numbers)
    try:
        left.remove(Fraction(a))
        left.remove(Fraction(b))
        result = OPERATIONS[sign](Fraction(a), Fraction(b))
    except (ValueError, ZeroDivisionError):
        return None
    return f"{a} {sign} {b} = {result}, left: {' '.join(map(str, sorted([*left, result])))}"


async def propose(run, question, path):
    numbers = left_after(path)
    reply = await run.ask(
        f"Numbers: {' '.join(map(str, numbers))}\n"
        "The aim is 24. List up to five ways to combine two of the numbers, one per line, such as: 3 * 8"
    )
    return [thought for move in MOVE.findall(reply)[:5] if (thought := play(numbers, *move))]


async def main():
    planner = TreeOfThoughts(
        propose=propose, solved=lambda path: left_after(path) == [24], depth=len(PUZZLE) - 1
    )
    async with example_model() as model, Kernel(planner, model=model) as kernel:
        result = await kernel.run(f"Use each of {' '.join(PUZZLE)} once, with + - * /, to make 24.")
    if result.status == "finished":
        print(*result.details["run"]["beam"][0]["path"], sep="\n")
    print(f"{result.status} after {result.usage.model_calls} model calls", result.reason or "")


asyncio.run(main())
