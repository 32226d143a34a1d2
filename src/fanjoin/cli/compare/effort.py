"""Having every planner reason alike on a GPT model that takes tools over chat only without reasoning."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from fanjoin import PlanAndExecute, Reflexion
from fanjoin.adapters.openai_chat.model import OpenAIChat
from fanjoin.cli.terminal import display
from fanjoin.kernel.models.model import Model


@asynccontextmanager
async def with_one_effort(
    serving: AbstractAsyncContextManager[Model | None], planners: Iterable[object]
) -> AsyncIterator[Model | None]:
    async with serving as model:
        if not (isinstance(model, OpenAIChat) and any(map(_offers_tools, planners))):
            yield model
            return
        model._use_one_effort()
        try:
            yield model
        finally:
            if model._effort_with_tools:  # it may have been learnt only from a refusal
                display.tell(
                    f"{model.name} takes tools over chat only without reasoning, so it was off for every "
                    f"planner. To compare them with it on, use --model openai-responses:{model.name}"
                )


def _offers_tools(planner: object) -> bool:
    if isinstance(planner, PlanAndExecute):
        return _offers_tools(planner.executor)
    if isinstance(planner, Reflexion):
        return _offers_tools(planner.inner)
    return getattr(planner, "protocol", None) == "native"
