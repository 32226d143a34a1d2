"""Tools that remember their calls."""

import asyncio
import copy
from functools import cache
from typing import Any

from fanjoin import tool


def bound_to(owner, patterns):
    """Copies of the tools that call `owner`'s methods."""
    tools = [copy.copy(each) for each in patterns]
    for each in tools:
        each.fn = getattr(owner, each.fn.__name__)
    return tools


class Workshop:
    """The tools of `plan_cases.jsonl`, one that takes time, and a write."""

    def __init__(self):
        self.calls = []
        self.sent = []
        self.working = self.most_working = 0

    @property
    def tools(self):
        return bound_to(self, _patterns())

    async def search(self, query: str):
        """Find a fact."""
        return self._note("search", f"<{query}>", query=query)

    async def echo(self, value: Any):
        return self._note("echo", value, value=value)

    async def pair(self, a: Any, b: Any):
        return self._note("pair", [a, b], a=a, b=b)

    async def add(self, a: float, b: float):
        return self._note("add", a + b, a=a, b=b)

    async def record(self):
        return self._note("record", {"kg": 3, "tags": ["x", "y"], "owner": {"name": "Ada"}})

    async def price(self):
        return self._note("price", "$1 off")

    async def nothing(self):
        return self._note("nothing", None)

    async def boom(self):
        raise self._note("boom", RuntimeError("the password is hunter2"))

    async def weather(self, city: str):
        return self._note("get-weather", "ok", city=city)

    async def lookup(self, place: str):
        return self._note("geo.lookup", "ok", place=place)

    async def wait(self, seconds: float, needs: Any = None):
        self.working += 1
        self.most_working = max(self.most_working, self.working)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.working -= 1
        return seconds

    async def send(self, text: str, seconds: float = 1):
        await asyncio.sleep(seconds)
        if text == "fail":
            raise RuntimeError("the mail server said no")
        self.sent.append(text)
        return f"sent {text}"

    def _note(self, name, outcome, /, **args):
        self.calls.append([name, args])
        return outcome


@cache
def _patterns():
    """Built once and copied, since reading their type hints takes ten times as long as a run."""
    shop = Workshop()
    plain = [shop.search, shop.echo, shop.pair, shop.add, shop.record, shop.price, shop.nothing]
    tools = [
        *map(tool, [*plain, shop.boom, shop.wait]),
        tool(shop.weather, name="get-weather"),
        tool(shop.lookup, name="geo.lookup"),
        tool(shop.send, effect="write"),
    ]
    for each in tools:
        _ = each.parameters, each.returns  # so that the copies have them cached
    return tools
