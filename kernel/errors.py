"""What can go wrong in a run, by whose doing.

    RunError            ends a run with a status, unless a planner catches it
        Exhausted           a budget or a cap was reached              -> "exhausted"
            CutOff              a reply reached its size cap
        ModelError          the provider failed                        -> "failed"
        InvalidOutput       a reply never fitted the type asked for    -> "failed"
        Paused              only approvals are left                    -> "paused"
        TaskFailed          an awaited task did not succeed            -> "failed"
    ToolError           a tool's message to the model
        Unanswered          its request went out, and no answer came back
        RemoteError         its server reported an error, perhaps after it had acted
    OutcomeUnknown      a tool's message that its call may have taken effect
    NotDelivered        an adapter's message that its call cannot have
    Rejected            the kernel's message to the model, about a call that it wrote
    Throttled           a tool's or model's message to its quota
    Overloaded          the kernel's refusal of a run
    JournalError        a journal failed, or does not fit the run

A caller's mistake is a `TypeError` or `ValueError` at construction. A planner's bug propagates.
"""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import ValidationError

from fanjoin.dispatch.faults import Fault, Refused
from fanjoin.kernel.records import Cause, Task, TaskState
from fanjoin.kernel.values.previews import shorten

FINAL = Fault("final")

_MAX_FAULTS_SHOWN = 8


class RunError(Exception):
    """The end of a run, or of a part of one, without its answer. `partial` is the best that it had."""

    path: str | None = None
    """Of the model call that it came from, if any."""

    def __init__(self, reason: str, *, partial: Any = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.partial = partial


class Exhausted(RunError):
    """The end of work that reached a budget or a cap before it was complete."""


class CutOff(Exhausted):
    """The end of a reply that reached its token or size cap. `partial` is its text so far."""


class ModelError(RunError):
    """A provider's failure: it could not be reached, refused the request, or broke off its reply."""

    def __init__(self, reason: str, *, partial: Any = None, fault: Fault | None = None) -> None:
        super().__init__(reason, partial=partial)
        self.fault = fault or Fault("transient")


class InvalidOutput(RunError):
    """A reply that could not be made to fit the `output` type. `partial` is the last attempt."""


class Paused(RunError):
    """The error of a run that waits for decisions. Only `raise_for_status` raises it; no planner sees it."""


class TaskFailed(RunError):
    """The error of awaiting a task that ended in a state other than "done"."""

    def __init__(self, task: Task) -> None:
        super().__init__(f"{task.tool} {task.state}: {task.error}")
        self.task = task


class ToolError(Exception):
    """A tool's or guard's message to the model. From a write, it also says that nothing has happened."""


class Unanswered(ToolError):
    """The loss of the answer to a tool's request. As after a timeout, the call may have taken effect."""


class RemoteError(ToolError):
    """The error that a remote tool reports. The model is shown it, but the tool may have acted first."""


class OutcomeUnknown(Exception):
    """A tool's word that its call may have taken effect. The task is "unknown", and the model is told."""

    def __init__(self, message: str = "the call was made") -> None:
        super().__init__(message)


class NotDelivered(Exception):
    """The failure of a request that its service never took. Unlike a `ToolError`, it may be retried."""


class BadDecision(ValueError):
    """The refusal of what a caller has decided about the pending call `id`.

    Its `feedback` leaves out the message of a guard's exception, which may hold secrets.
    """

    def __init__(self, id: str, problem: str, *, feedback: str | None = None) -> None:
        super().__init__(f"the call {id!r} {problem}")
        self.id, self.feedback = id, f"the call {id!r} {feedback or problem}"


class Rejected(Exception):
    """The fault of a call that cannot run as it was written. The message is fit for the model."""


class TaskEnded(Exception):
    """The ending of a task in a state other than "done". Its `fault` may allow another attempt first."""

    def __init__(
        self,
        state: TaskState,
        cause: Cause,
        error: str,
        *,
        feedback: str | None = None,
        fault: Fault = FINAL,
        denial_reason: str | None = None,
    ) -> None:
        super().__init__(error)
        self.state, self.cause, self.error, self.feedback = state, cause, error, feedback or error
        self.fault, self.denial_reason = fault, denial_reason

    @classmethod
    def of(
        cls, error: BaseException, state: TaskState, cause: Cause, *, prefix: str = "", fault: Fault = FINAL
    ) -> Self:
        error = leaf(error)
        return cls(state, cause, prefix + describe(error), feedback=prefix + feedback(error), fault=fault)

    @classmethod
    def like(cls, task: Task, *, prefix: str = "") -> Self:
        """The ending that another task has had."""
        assert task.cause is not None
        error, told = f"{prefix}{task.error}", f"{prefix}{task.feedback}"
        return cls(task.state, task.cause, error, feedback=told, denial_reason=task.denial_reason)


def leaf(error: BaseException) -> BaseException:
    """Unwrap the group that a task group puts around a single error, or around several of ours."""
    while isinstance(error, BaseExceptionGroup) and (
        len(error.exceptions) == 1 or not error.split(RunError)[1]
    ):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """All that an error says, for the caller."""
    if isinstance(error, ToolError | OutcomeUnknown | Rejected | Refused | RunError) and str(error):
        return str(error)
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def as_failure(error: Exception) -> RunError:
    """What `run` would raise ends a run of a batch as "failed" instead, so that the others go on."""
    failure = RunError(describe(error))
    failure.__cause__ = error
    return failure


def feedback(error: BaseException) -> str:
    """What a model may be told of an error. A foreign message may hold secrets, so only its class is."""
    if isinstance(error, TaskFailed):
        return f"{error.task.tool} {error.task.state}: {error.task.feedback}"
    if isinstance(error, ToolError | OutcomeUnknown | Rejected | Refused | Exhausted | InvalidOutput):
        return describe(error)
    return type(error).__name__


def validation_faults(error: ValidationError) -> list[str]:
    return [fault_at(fault["loc"], fault["msg"]) for fault in error.errors(include_input=False)]


def fault_at(path: Iterable[object], message: str) -> str:
    return f"{'.'.join(map(str, path))}: {message}".removeprefix(": ")


def list_faults(faults: list[str]) -> str:
    shown = [shorten(fault, 300) for fault in faults[:_MAX_FAULTS_SHOWN]]
    if len(faults) > len(shown):
        shown.append(f"and {len(faults) - len(shown)} more")
    return "; ".join(shown)
