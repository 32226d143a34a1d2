"""What a run did. Times are seconds since the run began, or `None` if that moment never came."""

from dataclasses import dataclass
from typing import Any, Literal

TaskState = Literal["pending", "done", "failed", "rejected", "skipped", "cancelled", "unknown"]

Cause = Literal[
    "invalid",  # it cannot run as it was written: an unknown tool, bad arguments, a cycle
    "guard",  # its tool's guard refused it
    "denied",  # approval was denied
    "repeat",  # it repeats a write of an earlier plan, or a call that was denied
    "budget",  # the budget of tool calls is spent
    "quota",  # its limits could not admit it in time
    "tool_error",  # the tool raised `ToolError`, and so says that nothing has happened
    "error",  # the tool raised any other exception
    "model_error",  # a model that the tool called has failed
    "timeout",  # the tool took longer than its timeout
    "interrupted",  # it was started, and its outcome was lost
    "dependency",  # a task that it waited for did not succeed
    "not_taken",  # its condition was false, or it uses the value of such a task; this is no fault
    "unsound_plan",  # it is a write, and its plan was cut short or holds a rejected task
    "stopped",  # its plan was stopped first
]

EXPRESSION = "expression"
"""The `tool` of a task that is computed from other tasks, and is no call itself."""

IN_DOUBT = "it was started, and was stopped before its outcome was recorded"


@dataclass(slots=True, kw_only=True)
class Task:
    """One call of a tool. It is "pending" until it ends; its times tell what it is waiting for."""

    id: int
    path: str
    tool: str
    args: dict[str, Any]
    """By parameter name. References stand as text, such as "$1", until their values exist."""
    original_args: dict[str, Any] | None = None
    """What was asked for, if an approver has changed it."""
    effect: str | None = None
    """Its tool's. A call that was rejected as it was written has none."""
    needs: tuple[str, ...] = ()
    """The paths of the tasks that it waited for, by data or by order."""
    state: TaskState = "pending"
    value: Any = None
    cause: Cause | None = None
    """Why it is not "done", for programs. `error` says it in words."""
    error: str | None = None
    feedback: str | None = None
    """The part of `error` that a model may see."""
    denial_reason: str | None = None
    """What the approver gave as the reason for denying it, if anything."""
    items: "tuple[Task, ...]" = ()
    """The single calls of an expression, or of a task with an `each` argument."""
    attempts: int = 0
    """With retries and hedges. None were needed if it shared the result of an identical read."""
    queued: float = 0
    """The seconds between `started` and `ended` that went on backoffs and on waiting for a limit again."""
    replayed: bool = False
    """Whether it ended before the run was resumed."""
    planned: float
    ready: float | None = None
    started: float | None = None
    ended: float | None = None


@dataclass(slots=True, kw_only=True)
class GuessedRead(Task):
    """A read that a prefetcher started before any model had asked for it."""

    chance: float = 0
    """How likely the model was thought to ask."""
    used_by: str | None = None
    """The path of the task that took its value, if any did."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pending:
    """A call that waits for a decision."""

    id: str
    tool: str
    args: dict[str, Any]
    path: str
    reason: Literal["approval", "unknown"]
    """An "unknown" call was started before, and may have taken effect. Approving runs it again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The tokens and money that one model call used, or several."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that the provider read from its cache."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that the provider wrote to its cache."""
    cost: float | None = None
    """Known only if every call's model has a price, or its provider reported the cost."""
    estimated: bool = False
    """Whether some tokens were counted from text, because the provider reported none."""


@dataclass(slots=True, kw_only=True)
class ModelCall:
    """One call of a model, with its retries, hedges and fallbacks.

    It is "cancelled" if the planner stopped reading before its end.
    """

    path: str
    model: str
    provider: str = ""
    purpose: str
    state: Literal["pending", "done", "cut", "failed", "cancelled"] = "pending"
    reply: str = ""
    commentary: str = ""
    """What the model marked as no part of its reply. No planner reads it."""
    response_id: str = ""
    response_model: str = ""
    """The provider's name for the model that answered, which may be more exact than `model`."""
    finish_reason: str = ""
    """In the provider's words."""
    address: str = ""
    """The server's host and port."""
    error: str | None = None
    usage: Usage = Usage()
    logprob: float | None = None
    """The mean over the reply's tokens, if it was asked for and given."""
    attempts: int = 0
    max_tokens: int | None = None
    """The model's own cap on the reply, which some providers charge against their quota."""
    queued: float = 0
    """The seconds between `started` and `ended` that went on backoffs and on waiting for a limit again."""
    replayed: bool = False
    """Whether it ended before the run was resumed."""
    ready: float
    started: float | None = None
    first_token: float | None = None
    ended: float | None = None


@dataclass(slots=True, kw_only=True)
class Step:
    """A value that a planner recorded with `run.step`."""

    path: str
    name: str
    value: Any
    ended: float


def is_expression(record: Task | ModelCall) -> bool:
    """It executes no tool, though its items may. A tool of the same name has an effect."""
    return isinstance(record, Task) and record.effect is None and record.tool == EXPRESSION


def has_cause(task: Task, cause: Cause) -> bool:
    """Whether the task, or any of its items, ended for this cause."""
    return task.cause == cause or any(item.cause == cause for item in task.items)


def asked_args(task: Task) -> dict[str, Any]:
    """Its arguments before any approver changed them."""
    return task.args if task.original_args is None else task.original_args


def mark_in_doubt(task: Task) -> None:
    task.state, task.cause, task.error, task.feedback = "unknown", "interrupted", IN_DOUBT, IN_DOUBT


def total_usage(made: list[Usage]) -> Usage:
    costs = [usage.cost for usage in made if usage.cost is not None]
    return Usage(
        model_calls=len(made),
        input_tokens=sum(usage.input_tokens for usage in made),
        output_tokens=sum(usage.output_tokens for usage in made),
        cached_tokens=sum(usage.cached_tokens for usage in made),
        cache_write_tokens=sum(usage.cache_write_tokens for usage in made),
        cost=sum(costs) if made and len(costs) == len(made) else None,
        estimated=any(usage.estimated for usage in made),
    )
