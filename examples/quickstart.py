"""A streamed plan on the local model. Needs the `local` extra."""

import asyncio

from fanjoin import Compiler, Example, Kernel, tool
from fanjoin.adapters import local_model

STOCK = {"apples": 12, "pears": 7, "plums": 30}


@tool(effect="read")
async def stock(fruit: str) -> int:
    """Count the crates of one fruit in the warehouse."""
    return STOCK.get(fruit, 0)


# A small model needs to be shown; a large one does without.
EXAMPLE = Example(
    "How many figs and limes do we have?",
    '1. stock("figs")\n2. stock("limes")',
    results=[4, 9],
    answer="4 crates of figs and 9 of limes.",
)


async def main() -> None:
    planner = Compiler(examples=[EXAMPLE])
    async with local_model() as model, Kernel(planner, model=model, tools=[stock]) as kernel:
        result = await kernel.run("How many apples and plums do we have?")
    for task in result.tasks:
        print(task.tool, task.args, task.state, task.value)
    print(result.status, result.answer)


asyncio.run(main())
