"""A workflow is a plain async function. This one routes a question, verifies the answer, and escalates.

fanjoin run "What is the capital of Peru?" --planner examples/workflow.py:answer
"""

from typing import Literal

from fanjoin import (
    Budget,
    ChainOfThought,
    Compiler,
    Exhausted,
    InvalidOutput,
    PlanAndExecute,
    ReAct,
    SelfConsistency,
)

# From the cheapest planner to the most thorough.
LADDERS = {
    "tools": [Compiler(), PlanAndExecute(executor=ReAct(protocol="text"))],
    "reasoning": [ChainOfThought(), SelfConsistency()],
}


async def answer(run, question):
    names = ", ".join(tool.name for tool in run.tools)
    route = await run.ask(
        f"Does this need tools ({names}), or only reasoning?\n{question}",
        output=Literal["tools", "reasoning"],
    )
    for planner in LADDERS[route]:
        run.note(route=route, planner=type(planner).__name__)
        try:
            draft = await run.solve(planner, question, budget=Budget(model_calls=20))
        except (Exhausted, InvalidOutput):
            continue
        run.keep(draft)
        if await run.ask(
            f"Does this answer the question?\nQuestion: {question}\nAnswer: {draft}", output=bool
        ):
            return draft
    raise Exhausted("no answer passed the check; hand it to a person")
