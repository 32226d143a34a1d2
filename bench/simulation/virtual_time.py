"""Running the real scheduler on a clock that jumps whenever every task is waiting."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import looptime

T = TypeVar("T")


def in_virtual_time(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but waiting takes no real time. Not for work that uses sockets or threads."""
    with asyncio.Runner(loop_factory=lambda: looptime.new_event_loop(noop_cycles=0)) as runner:
        return runner.run(work)
