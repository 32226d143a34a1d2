"""Events as they happen, with a scripted model, so that it runs anywhere."""

import asyncio

from fanjoin import Compiler, Kernel, tool
from fanjoin.adapters import FunctionModel

PLAN = '1. forecast("Oslo")\n2. forecast("Lima")\n3. notify("Oslo: ${1}. Lima: ${2}.")'
ANSWER = "I sent you both forecasts."


async def scripted(request):
    for word in (PLAN if request.purpose == "plan" else ANSWER).split(" "):
        await asyncio.sleep(0.05)
        yield f"{word} "


@tool(effect="read", timeout=5)
async def forecast(city: str) -> str:
    """Give tomorrow's weather."""
    await asyncio.sleep(0.3)
    return {"Oslo": "snow", "Lima": "fog"}[city]


@tool(effect="write")
async def notify(text: str) -> None:
    """Send the user a message."""
    print(f"        (sent: {text})")


async def main() -> None:
    async with (
        Kernel(Compiler(), model=FunctionModel(scripted), tools=[forecast, notify]) as kernel,
        kernel.stream("Send me the forecasts for Oslo and Lima.") as events,
    ):
        async for event in events:
            if event.type == "task" and event.task.started is not None:
                print(f"{event.time:.2f} s  task {event.task.id}, {event.task.tool}: {event.task.state}")
            elif event.type == "answer_delta":
                print(event.text, end="", flush=True)
            elif event.type == "result":
                print(f"\n{event.result.status} after {event.result.usage.model_calls} model calls")


asyncio.run(main())
