"""Calling the functions that users give: guards, approval rules, approvers and steps."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.kernel.errors import TaskEnded


async def awaited(outcome: Any) -> Any:
    """The value of what a function gave, whether the function is sync or async."""
    return await outcome if inspect.isawaitable(outcome) else outcome


async def consult(rule: Callable[[Any, Any], Any], subject: Any, context: Any, nursery: Nursery) -> Any:
    """Ask one of the user's functions about a call. If the function fails, the call is rejected."""
    try:
        return await awaited(rule(subject, context))
    except BaseException as error:
        if is_interruption(error, stopping=nursery.stopping):
            raise
        raise TaskEnded.of(error, "rejected", "guard", prefix="not allowed: ") from None


def is_interruption(error: BaseException, *, stopping: bool) -> bool:
    """A `CancelledError` that we did not cause is the function's own failure, like any other exception."""
    if isinstance(error, asyncio.CancelledError):
        return stopping
    return isinstance(error, KeyboardInterrupt | GeneratorExit)


def name_of(code: object) -> str:
    """A name for a function or planner that is the same in every process."""
    return str(getattr(code, "__qualname__", type(code).__qualname__))
