"""Running sync tools in threads.

Nothing can stop a thread, so a tool that hangs keeps every one that it is given. Each tool therefore has an
allowance of its own, and the pool has no other limit. A call reserves its thread as it does its quota, before
it starts, so the wait is not the tool's time. Tools are told apart by name, since a service may make them
anew for each request.
"""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from fanjoin.dispatch.faults import Refused
from fanjoin.dispatch.limits.heap import Heap
from fanjoin.dispatch.limits.permit import Permit
from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.tools.tool import AnyTool

THREADS_PER_TOOL = 256


def threads_at_work() -> bool:
    """Whether a sync tool is running, perhaps long after its task ended. Python waits for those at exit."""
    return _pool.is_in_use()


class ThreadCall:
    """A call of a sync tool in a thread. It is acquired and released in place of the permit that it wraps."""

    turn: Future[None]
    """Only for a call that has to wait for a thread."""

    def __init__(self, tool: AnyTool, permit: Permit | None, priority: int) -> None:
        self._tool, self._permit, self._pool, self.priority = tool, permit, _pool, priority
        self._ended: asyncio.Future[tuple[Any, BaseException | None]] | None = None
        self._could_not_start = False
        self.has_waited = self.is_abandoned = False

    async def acquire(self, *, only_if_spare: bool = False) -> bool:
        # The quota comes first, or calls would reach it in order of arrival and not of urgency.
        if self._permit and not await self._permit.acquire(only_if_spare=only_if_spare):
            return False
        if turn := self._pool.reserve(self._tool.name, self):
            if only_if_spare:
                return False
            with self._permit.held_up() if self._permit else nullcontext():
                await self._wait(asyncio.wrap_future(turn))
        return True

    async def borrow(self, give_way: Callable[[], bool] | None) -> bool:
        if self._pool.reserve(self._tool.name, self):
            return False
        return self._permit is None or await self._permit.borrow(give_way)

    async def apply(self, args: dict[str, Any]) -> Any:
        in_context: Any = contextvars.copy_context().run
        try:
            self._ended = asyncio.get_running_loop().run_in_executor(
                self._pool.executor, in_context, self._run, args
            )
        except RuntimeError:  # the system has no thread to give, but the executor has queued the job
            self._could_not_start = True
            raise
        value, error = await asyncio.shield(self._ended)
        if error is not None:
            raise error
        return await awaited(value)

    def release(self) -> None:
        if self._ended is not None and not self._ended.done():  # it counts for as long as it works
            self.is_abandoned = True
            self._ended.add_done_callback(lambda _: self.release())
            return
        self._pool.free(self._tool.name, self)
        if self._permit:
            self._permit.release()

    async def _wait(self, turn: asyncio.Future[None]) -> None:
        self.has_waited = True
        while not turn.done():
            await asyncio.wait([turn], timeout=self._tool.timeout)
            if self._pool.is_stuck(self._tool.name):
                raise Refused(f"all {THREADS_PER_TOOL} of its threads are stuck in earlier calls")

    def _run(self, args: dict[str, Any]) -> tuple[Any, BaseException | None]:
        # An error is handed back as a value: a future cannot carry StopIteration, and nobody may be waiting.
        try:
            return None if self._could_not_start else self._tool.apply(args), None
        except BaseException as error:
            return None, error
        finally:
            self._pool.free(self._tool.name, self)  # here too, since the event loop may have closed


@dataclass(slots=True)
class _Allowance:
    """The calls of one tool that have a thread, and those that wait for one."""

    holders: set[ThreadCall] = field(default_factory=set)
    waiters: Heap[ThreadCall] = field(default_factory=Heap)


class _Pool:
    """The threads of a process, which all of its event loops share."""

    def __init__(self) -> None:
        # Not the loop's own executor: that is small, and stuck tools would starve the host's name lookups.
        self.executor = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="fanjoin-tool")
        self._lock = threading.RLock()  # the collector may finalize a call at any moment
        self._allowances: dict[str, _Allowance] = {}

    def is_in_use(self) -> bool:
        return bool(self._allowances)

    def reserve(self, name: str, call: ThreadCall) -> Future[None] | None:
        """Give the call a thread, or else a future that is done once it has one."""
        with self._lock:
            allowance = self._allowances.setdefault(name, _Allowance())
            if len(allowance.holders) >= THREADS_PER_TOOL:
                allowance.waiters.set(call, -call.priority)
                call.turn = Future()
                return call.turn
            allowance.holders.add(call)
            return None

    def free(self, name: str, call: ThreadCall) -> None:
        """Take back the call's thread or its place in the queue, if it has either."""
        with self._lock:
            if (allowance := self._allowances.get(name)) is None:
                return
            allowance.holders.discard(call)
            allowance.waiters.discard(call)
            if allowance.waiters and len(allowance.holders) < THREADS_PER_TOOL:
                allowance.waiters.discard(following := allowance.waiters.first())
                allowance.holders.add(following)
                following.turn.set_result(None)
            if not allowance.holders:
                del self._allowances[name]

    def is_stuck(self, name: str) -> bool:
        """Whether each of a tool's threads runs a call that has timed out or been cancelled."""
        with self._lock:
            return all(call.is_abandoned for call in self._allowances[name].holders)


def _renew_pool() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()

if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads, and would wait for them
    os.register_at_fork(after_in_child=_renew_pool)
