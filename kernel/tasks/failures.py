"""What a tool's exception means for its task."""

import re
from collections.abc import Iterator

from fanjoin.dispatch.faults import Fault, Throttled
from fanjoin.dispatch.http_faults import status_fault
from fanjoin.kernel.errors import (
    FINAL,
    ModelError,
    NotDelivered,
    OutcomeUnknown,
    RemoteError,
    RunError,
    TaskEnded,
    ToolError,
    Unanswered,
    leaf,
)
from fanjoin.kernel.records import Cause
from fanjoin.kernel.tools.tool import Effect

_MAY_HAVE = ", and may have taken effect"

# Few libraries derive their errors from Python's own, but nearly all name them alike.
_LOST_ANSWERS: dict[Cause, re.Pattern[str]] = {
    "timeout": re.compile("Timeout|TimedOut|DeadlineExceeded"),
    "interrupted": re.compile(
        "[Cc]onnect|Network|Transport|ProtocolError|Broken(Pipe|Resource)|EOF|EndOfStream|IncompleteRead|Cancelled"
    ),
}


def ending_after(raised: BaseException, effect: Effect) -> TaskEnded:
    error = leaf(raised)
    if isinstance(error, OutcomeUnknown):
        return _unknown(TaskEnded.of(error, "unknown", "interrupted"))
    if isinstance(error, Unanswered):
        return unanswered(str(error), "interrupted", effect)
    if isinstance(error, ToolError | NotDelivered) and not isinstance(error, RemoteError):
        return TaskEnded.of(error, "failed", "tool_error", fault=_fault_of(error))
    if effect == "write" and (cause := _lost_answer(error)):
        return _unknown(TaskEnded.of(error, "unknown", cause, fault=_fault_of(error)))
    cause = "model_error" if isinstance(error, ModelError) else "error"
    return TaskEnded.of(error, "failed", cause, fault=_fault_of(error))


def unanswered(message: str, cause: Cause, effect: Effect) -> TaskEnded:
    if effect == "write":
        return _unknown(TaskEnded("unknown", cause, message))
    return TaskEnded("failed", cause, message, fault=Fault("transient"))


def after_doubt(
    ending: TaskEnded, doubt: TaskEnded, note: str = "; an earlier attempt may have taken effect"
) -> TaskEnded:
    """The ending of a call's last attempt, given that an earlier one ended in `doubt`."""
    if ending.state != "failed" or (doubt.state == "failed" and ending.cause not in ("tool_error", "quota")):
        return ending
    return TaskEnded(doubt.state, doubt.cause, ending.error + note, feedback=ending.feedback + note)


def _unknown(ending: TaskEnded) -> TaskEnded:
    error, feedback = ending.error + _MAY_HAVE, ending.feedback + _MAY_HAVE
    return TaskEnded("unknown", ending.cause, error, feedback=feedback, fault=ending.fault)


def _lost_answer(error: BaseException) -> Cause | None:
    names = " ".join(kind.__name__ for each in _chain(error, set()) for kind in type(each).__mro__)
    return next((cause for cause, pattern in _LOST_ANSWERS.items() if pattern.search(names)), None)


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """The error, and those that it wraps."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        arguments = (each for each in error.args if isinstance(each, BaseException))
        for each in (error.__cause__ or error.__context__, *members, *arguments):
            yield from _chain(each, seen)


def _fault_of(error: BaseException) -> Fault:
    if isinstance(error, Throttled):
        return Fault("throttled", error.retry_after)
    if isinstance(error, ToolError | RunError):  # the tool's verdict, or a call that had its own retries
        return FINAL
    response = getattr(error, "response", None)  # as httpx, requests and most SDKs raise them
    if isinstance(status := getattr(response, "status_code", None), int) and status >= 400:
        return status_fault(status, getattr(response, "headers", None) or {})
    return Fault("transient")
