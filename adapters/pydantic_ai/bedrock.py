"""Sending through boto3, which blocks a thread and retries by itself."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from anyio.to_thread import current_default_thread_limiter

_is_ours: ContextVar[bool] = ContextVar("fanjoin_is_sending", default=False)


@contextmanager
def sending(client: Any, stack: AsyncExitStack) -> Iterator[None]:
    """Send one request without retries, and with a thread of its own until `stack` closes.

    A reply blocks one of anyio's threads for as long as it streams. There are 40 by default, so further
    replies would time out in a queue, along with the application's own work, such as FastAPI's sync routes.
    """
    client.meta.events.register_first("needs-retry.bedrock-runtime", _decline_retry, unique_id="fanjoin")
    stack.callback(_allow_another_thread())
    token = _is_ours.set(True)
    try:
        yield
    except asyncio.CancelledError:
        # Nothing can wake a thread that waits for the response to begin, and nothing tells when it has ended.
        asyncio.get_running_loop().call_later(client.meta.config.read_timeout or 0, _allow_another_thread())
        raise
    finally:
        _is_ours.reset(token)


def _allow_another_thread() -> Callable[[], None]:
    """Give the function that undoes it."""
    limiter = current_default_thread_limiter()
    limiter.total_tokens += 1
    return lambda: setattr(limiter, "total_tokens", limiter.total_tokens - 1)


def _decline_retry(**_: object) -> bool | None:
    """boto3 has no setting for one request's retries. To other code's requests, this handler says nothing."""
    return False if _is_ours.get() else None
