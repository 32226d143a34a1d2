"""A refund waits for approval, and a second kernel finishes the run. The model is scripted."""

import asyncio
import tempfile
from pathlib import Path

from fanjoin import Compiler, Kernel, tool
from fanjoin.adapters import FunctionModel, SQLiteJournal


@tool(effect="read")
async def total(order: str) -> float:
    """Give what an order cost."""
    print(f"looked up {order}")
    return {"A-1": 20.0, "A-2": 450.0}[order]


@tool(effect="write", approval=lambda args: args["amount"] > 100)
async def refund(order: str, amount: float) -> str:
    """Pay an order back."""
    print(f"refunded {amount} for {order}")
    return "refunded"


async def reply(request):
    if request.purpose == "plan":
        yield '1. total("A-1")\n2. total("A-2")\n3. refund("A-1", $1)\n4. refund("A-2", $2)'
    else:
        yield "Both orders are refunded."


def open_kernel(path):
    return Kernel(Compiler(), model=FunctionModel(reply), tools=[total, refund], journal=SQLiteJournal(path))


async def main(path):
    async with open_kernel(path) as kernel:
        paused = await kernel.run("Refund the orders A-1 and A-2.")
    for call in paused.pending:
        print(f"{paused.status} on {call.tool} {call.args}")

    async with open_kernel(path) as kernel:  # this could be days later, and in another process
        result = await kernel.resume(paused.run_id, approve=[call.id for call in paused.pending])
    print(result.answer)


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(Path(folder) / "runs.db"))
