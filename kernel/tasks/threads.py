"""Running sync tools in threads."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fanjoin.kernel.callbacks import awaited

MAX_THREADS = 256

# Not the loop's own pool: that is small, and stuck tools would starve the host's name lookups.
_pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="fanjoin-tool")
_at_work: set["ThreadCall"] = set()


def threads_at_work() -> bool:
    """Whether a sync tool is running, perhaps long after its task ended. Python waits for those at exit."""
    return bool(_at_work)


class ThreadCall:
    """A call of a sync function in a thread. Once it has begun, nothing can stop it."""

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._fn, self._is_wanted = fn, True
        in_context: Any = contextvars.copy_context().run
        self.ended: asyncio.Future[Any] = asyncio.get_running_loop().run_in_executor(
            _pool, in_context, self._run
        )

    async def value(self) -> Any:
        try:
            value, error = await asyncio.shield(self.ended)
        finally:
            self._is_wanted = False
        if error is not None:
            raise error
        return await awaited(value)

    def _run(self) -> tuple[Any, BaseException | None]:
        # An error is handed back as a value: a future cannot carry StopIteration, and nobody may be waiting.
        _at_work.add(self)
        try:
            return self._fn() if self._is_wanted else None, None
        except BaseException as error:
            return None, error
        finally:
            _at_work.remove(self)
