"""Models that users write."""

import gc
import weakref
from contextlib import aclosing
from dataclasses import dataclass

from fanjoin import Limits, Price, Throttled
from fanjoin.adapters import Model, Usage, WrapperModel
from support.models import Scripted
from support.runs import ask, solve


class Shouting(WrapperModel):
    async def stream(self, request):
        async with aclosing(self.wrapped.stream(request)) as parts:
            async for part in parts:
                yield part.upper() if isinstance(part, str) else part


@dataclass
class Constant(Model):
    """As a dataclass it is unhashable, and equal to others of its kind."""

    reply: object

    def __post_init__(self):
        super().__init__("constant", retries=0)

    async def stream(self, request):
        yield self.reply


async def test_a_wrapper_is_called_as_the_wrapped_model_would_be():
    limits, price = Limits(concurrency=1), Price(input=1_000_000, output=0)
    inner = Scripted([Throttled(retry_after=3)], ["hi", Usage(input_tokens=2)], limits=limits, price=price)
    result = await solve(ask, Shouting(inner))
    assert (result.answer, result.usage.cost, limits.stats().admitted, result.seconds >= 3) == (
        "HI",
        2,
        2,
        True,
    )


async def test_a_model_need_not_be_hashable():
    assert (await solve(ask, Scripted([RuntimeError("down")], fallbacks=[Constant("hi")]))).answer == "hi"


async def test_calls_leave_nothing_on_a_model_and_do_not_keep_it_alive():
    model = Constant("hi")
    before, alive = dict(vars(model)), weakref.ref(model)
    await solve(ask, model)
    assert vars(model) == before
    del model
    gc.collect()
    assert alive() is None
