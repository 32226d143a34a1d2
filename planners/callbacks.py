"""Calling the functions that a planner's user gave it."""

import inspect
from collections.abc import Callable
from typing import Any

from fanjoin.kernel.run import Run


async def awaited(outcome: Any) -> Any:
    return await outcome if inspect.isawaitable(outcome) else outcome


async def call_apart(run: Run, name: object, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(run, *args)`, sync or async, with a `Run` of its own whose path is made from `name`."""
    (outcome,) = await run.map(lambda child, _: awaited(fn(child, *args)), [name])
    return outcome
