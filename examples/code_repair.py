"""Reflexion repairs a function until its unit tests pass.

The model's code is never executed. The function is one expression, which is walked by a small interpreter.
To test whole programs, run them in a sandbox from `evaluate`.
"""

import ast
import asyncio
import operator
import re

from _model import example_model

from fanjoin import Kernel, Reflexion, Verdict

TASK = """Repair this function. Reply with the function alone, as one return statement.

def is_leap(year):
    return year % 4 == 0"""
TESTS = {2024: True, 2023: False, 1900: False, 2000: True, 2100: False}
OPERATIONS = {ast.Mod: operator.mod, ast.Eq: operator.eq, ast.NotEq: operator.ne}


def value_of(node, year):
    match node:
        case ast.Name("year"):
            return year
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.Not(), operand):
            return not value_of(operand, year)
        case ast.BoolOp(op, operands):
            return (all if isinstance(op, ast.And) else any)(value_of(each, year) for each in operands)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATIONS:
            return OPERATIONS[type(op)](value_of(left, year), value_of(right, year))
    raise ValueError("use only year, whole numbers, %, ==, !=, and, or, not")


async def write_code(run, task):
    return await run.ask(task)


async def run_tests(run, question, attempt):
    try:
        if len(returns := re.findall(r"\breturn (.{1,500})", attempt.answer)) != 1:
            raise ValueError("write exactly one return statement")
        code = ast.parse(returns[0], mode="eval").body
        failed = [
            f"is_leap({year}) should be {leap}"
            for year, leap in TESTS.items()
            if value_of(code, year) != leap
        ]
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError) as error:
        return Verdict(False, 0, str(error))
    return Verdict(not failed, 1 - len(failed) / len(TESTS), "; ".join(failed))


async def main():
    async with (
        example_model() as model,
        Kernel(Reflexion(write_code, evaluate=run_tests), model=model) as kernel,
    ):
        result = await kernel.run(TASK)
    for number, trial in enumerate(result.details["run"]["trials"], 1):
        print(f"trial {number}:", "passed" if trial["passed"] else trial["feedback"])
    print(f"{result.status}: {result.answer or result.partial!r}")


asyncio.run(main())
