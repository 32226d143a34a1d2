"""Logs, as a view of the event stream.

They name what ran and how it ended. Prompts, arguments, values and the messages of foreign
exceptions stay out, because any of those may hold a secret.
"""

import logging
import sys
from functools import partial
from typing import Any

from fanjoin.kernel.trace.events import Event, ModelCallEvent, ResultEvent, TaskEvent
from fanjoin.kernel.trace.recorder import Listener

_stdlib = logging.getLogger("fanjoin")


def log_listener(run_id: str) -> Listener | None:
    """A listener that logs to whatever the host configured, or `None` if it configured nothing."""
    # structlog is slow to import, and a host that never imported it cannot have configured it.
    if "structlog" not in sys.modules and not _stdlib.hasHandlers():
        return None
    import structlog

    if structlog.is_configured():
        log = structlog.get_logger("fanjoin")
    elif _stdlib.hasHandlers() and _stdlib.isEnabledFor(logging.WARNING):
        render = structlog.processors.LogfmtRenderer(key_order=["event"], bool_as_flag=False)
        log = structlog.wrap_logger(
            _stdlib, [structlog.stdlib.filter_by_level, render], wrapper_class=structlog.stdlib.BoundLogger
        )
    else:
        return None
    return partial(_log, log.bind(run_id=run_id))


def _log(log: Any, event: Event) -> None:
    match event:
        case TaskEvent(task=task) if task.state != "pending":
            is_sound = task.state == "done" or task.cause == "not_taken"
            write = log.debug if is_sound else log.warning if task.state == "unknown" else log.info
            seconds = _seconds(task.started, task.ended)
            write(
                "task ended",
                path=task.path,
                task=task.id,
                tool=task.tool,
                state=task.state,
                seconds=seconds,
                attempts=task.attempts,
                **({"cause": task.cause} if task.cause else {}),
            )
        case ModelCallEvent(call=call) if call.state != "pending":
            (log.warning if call.state == "failed" else log.debug)(
                "model call ended",
                path=call.path,
                model=call.model,
                purpose=call.purpose,
                state=call.state,
                seconds=_seconds(call.started, call.ended),
                attempts=call.attempts,
                input_tokens=call.usage.input_tokens,
                output_tokens=call.usage.output_tokens,
            )
        case ModelCallEvent(call=call) if call.error is not None:
            log.info(
                "model call goes on after a fault", path=call.path, model=call.model, attempts=call.attempts
            )
        case ResultEvent(result=result):
            (log.info if result.status in ("finished", "paused") else log.warning)(
                "run ended",
                status=result.status,
                seconds=round(result.seconds, 3),
                tasks=len(result.tasks),
                model_calls=result.usage.model_calls,
            )


def _seconds(started: float | None, ended: float | None) -> float | None:
    return None if started is None or ended is None else round(ended - started, 3)
