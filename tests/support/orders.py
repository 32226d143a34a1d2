"""A shop whose reads may be guessed, a model that is always right, and a prefetcher that knows both."""

import asyncio
import json
import re

from fanjoin import Kernel, Prefetcher, ReAct, tool
from fanjoin.adapters import FunctionModel, ToolCall
from support.runs import now

QUESTION = "Where is order A-500?"
OPENING = '1. order("A-500")\n2. parcel($1.parcel)'


class Orders:
    """An order names its parcel. Each call takes a second."""

    def __init__(self):
        self.calls, self.status = [], "packed"

    def tools(self, **options):
        reads = {"effect": "read", "prefetch": True} | options
        return [tool(self.order, **reads), tool(self.parcel, **reads), tool(self.cancel, effect="write")]

    @property
    def starts(self):
        return [(name, round(time - self.calls[0][2], 3)) for name, _, time in self.calls]

    async def order(self, id: str):
        return await self._answer("order", id, {"parcel": id.replace("A", "P"), "status": self.status})

    async def parcel(self, code: str):
        return await self._answer("parcel", code, f"{code} is in Oslo")

    async def cancel(self, id: str):
        await self._answer("cancel", id, None)
        self.status = "cancelled"

    async def _answer(self, name, argument, value):
        self.calls.append((name, argument, now()))
        await asyncio.sleep(1)
        return value


class Clerk(FunctionModel):
    """Asks for the order and then for its parcel, unless it sees their results. A reply takes two seconds."""

    def __init__(self):
        super().__init__(self._reply)
        self.requests = []

    async def _reply(self, request):
        self.requests.append(request)
        seen = "\n".join(each.text for each in request.messages)
        number = re.findall(r"order A-(\d+)", seen)[-1]
        await asyncio.sleep(2)
        if f"P-{number} is in" in seen:
            yield "In Oslo."
        elif f"P-{number}" in seen:
            yield self._call(request, 2, "parcel", {"code": f"P-{number}"})
        else:
            yield self._call(request, 1, "order", {"id": f"A-{number}"})

    def _call(self, request, number, name, args):
        if request.tools:
            return ToolCall(name, json.dumps(args), id=f"call_{number}")
        label = "Action:" if request.purpose == "react" else f"{number}."
        return f"{label} {name}({json.dumps(*args.values())})"


_traces = []


async def taught(**options):
    """A new prefetcher that has learnt from forty questions to the clerk."""
    if not _traces:
        kernel = Kernel(ReAct(), model=Clerk(), tools=Orders().tools())
        _traces.extend([(await kernel.run(f"Where is order A-{100 + 7 * n}?")).trace for n in range(40)])
    prefetcher = Prefetcher(**options)
    prefetcher.learn(_traces)
    return prefetcher


def calling(*calls, after=2):
    """A planner that thinks for some seconds, and then makes these calls in turn. It gives the last value."""

    async def planner(run, question):
        await asyncio.sleep(after)
        values = [await run.call(name, args) for name, args in calls]
        return values[-1] if values else "Nothing."

    return planner


async def guessed(planner, *, tools=None, show=False, **options):
    """The clerk's run with a prefetcher that has been taught."""
    kernel = Kernel(planner, model=Clerk(), tools=tools or Orders().tools(), **options)
    return await kernel.run(QUESTION, prefetcher=await taught(show=show))
