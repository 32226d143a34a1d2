"""The tools of `expression_cases.jsonl`, and some more that take time. They remember their calls."""

import asyncio
from functools import cache
from typing import Any

from pydantic import BaseModel

from fanjoin import ToolError, tool
from support.tools import bound_to

STOCK = {"A": 500, "B": 3, "C": 40}


class Hit(BaseModel):
    url: str
    score: float


class Store:
    """`seconds` says how long a call takes, by its first argument."""

    def __init__(self, seconds=None):
        self.calls, self.seconds, self.started = [], seconds or {}, {}

    @property
    def tools(self):
        return bound_to(self, _patterns())

    @property
    def ordered(self):
        return [args["sku"] for name, args in self.calls if name == "reorder"]

    async def hits(self) -> list[Hit]:
        await self._note("hits")
        return [Hit(url=url, score=score) for url, score in (("a", 0.9), ("bad", 0.2), ("c", 0.7))]

    async def fetch(self, url: str):
        await self._note("fetch", url=url)
        if url == "bad":
            raise ToolError("404")
        return f"page {url}"

    async def summarise(self, text: str):
        await self._note("summarise", text=text)
        return f"about {text}"

    async def stock(self, sku: str):
        await self._note("stock", sku=sku)
        return STOCK[sku]

    async def orders(self):
        await self._note("orders")
        return [{"id": "o1", "total": 30, "items": ["A", "B"]}, {"id": "o2", "total": 12.5, "items": ["C"]}]

    async def echo(self, value: Any):
        self.calls.append(["echo", {"value": value}])
        return value

    async def reorder(self, sku: str, qty: int):
        await self._note("reorder", sku=sku, qty=qty)
        return "ordered"

    async def _note(self, name, /, **args):
        first = next(iter(args.values()), name)
        self.calls.append([name, args])
        self.started[f"{name} {first}"] = asyncio.get_running_loop().time()
        if first in self.seconds:
            await asyncio.sleep(self.seconds[first])


@cache
def _patterns():
    """Built once and copied, since reading their type hints takes ten times as long as a run."""
    store = Store()
    plain = [store.hits, store.fetch, store.summarise, store.stock, store.orders, store.echo]
    tools = [*map(tool, plain), tool(store.reorder, effect="write")]
    for each in tools:
        _ = each.parameters, each.returns  # so that the copies have them cached
    return tools
