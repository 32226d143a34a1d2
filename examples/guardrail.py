"""A hook that keeps card numbers from the model and from its replies, while the answer still streams."""

import asyncio
import re
from dataclasses import replace

from fanjoin import Kernel, ReAct
from fanjoin.adapters import FunctionModel

CARD = re.compile(r"\d(?:[ -]?\d){12,18}")
OPEN_NUMBER = re.compile(r"\d[\d -]*\Z")


def redact(text: str) -> str:
    return CARD.sub("[card]", text)


class RedactCards:
    async def around_model(self, request, context, call):
        messages = tuple(replace(message, text=redact(message.text)) for message in request.messages)
        held = ""
        async for part in call(replace(request, messages=messages)):
            if not isinstance(part, str):
                yield part
                continue
            # A number may go on in the next part, so only that is held back.
            text = held + part
            cut = found.start() if (found := OPEN_NUMBER.search(text)) else len(text)
            held = text[cut:]
            yield redact(text[:cut])
        yield redact(held)


async def scripted(request):
    print(f"the model saw: {request.messages[-1].text}")
    for piece in ("No, ", "your card is 4111 11", "11 1111 1111", ", and it ends in 2029"):
        await asyncio.sleep(0.2)
        yield piece


async def main() -> None:
    async with (
        Kernel(ReAct(), model=FunctionModel(scripted), hooks=[RedactCards()]) as kernel,
        kernel.stream("Is my card 5500-0000-0000-0004?") as events,
    ):
        async for event in events:
            if event.type == "answer_delta":
                print(f"{event.time:.1f} s  {event.text!r}")
            elif event.type == "result":
                print(event.result.answer)


asyncio.run(main())
