"""Calling the functions that a planner's user gave it."""

from collections.abc import Callable
from typing import Any

from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.run import Run

# Journals hold this name, so it must never change.
_STORED_NAME = "call_apart.<locals>.<lambda>"


async def run_callback(
    run: Run, name: object, fn: Callable[..., Any], *args: Any, record: bool = True
) -> Any:
    """`fn(run, *args)`, sync or async, with a `Run` of its own whose path is made from `name`.

    Its result is recorded, since a user's function may be slow, have effects, or be non-deterministic.
    """
    (outcome,) = await run.map(
        lambda child, _: awaited(fn(child, *args)), [name], name=_STORED_NAME, record=record
    )
    return outcome
