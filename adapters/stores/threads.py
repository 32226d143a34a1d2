"""Threads for a store's blocking calls.

They belong to no event loop. Every wait is a `run_in_executor`, because a virtual clock does not jump
while one of those is open.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fanjoin.dispatch.concurrency import shielded

T = TypeVar("T")


class Threads:
    """A store's own thread pool, since the loop's default one may be full of the application's work."""

    def __init__(self, count: int) -> None:
        self._count, self._swapping = count, threading.Lock()
        self._pool = ThreadPoolExecutor(count, "fanjoin-journal")

    async def run(self, job: Callable[[], T]) -> T:
        """Run `job` in the pool. It always runs to its end, and a cancelled caller still waits for it."""
        with self._swapping:
            done = asyncio.get_running_loop().run_in_executor(self._pool, job)
        return await shielded(_result_of(done))

    async def close(self, last_job: Callable[[], None]) -> None:
        """Run `last_job`, and let the threads end once they are idle. Later jobs get a new pool."""
        with self._swapping:
            pool, self._pool = self._pool, ThreadPoolExecutor(self._count, "fanjoin-journal")
        done = asyncio.get_running_loop().run_in_executor(pool, last_job)
        pool.shutdown(wait=False)
        await shielded(_result_of(done))
        if self._count == 1:
            pool.shutdown()  # that was its last job, so this does not block


async def _result_of(job: asyncio.Future[T]) -> T:
    return await job
