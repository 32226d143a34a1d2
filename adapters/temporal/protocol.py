"""All that passes through Temporal: these names, run ids, decisions and statuses."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

TASK_QUEUE = "fanjoin"
WORKFLOW = "fanjoin.run"
ACTIVITY = "fanjoin.work"
SIGNAL = "decide"

MAX_REASON_CHARS = 1000

Options = Callable[[str], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
"""Gives the options for resuming a run, by its id. They never pass through Temporal."""


@dataclass
class Job:
    """The input of the workflow and its activity: which run to work on, and decisions on its calls."""

    run_id: str
    failover_seconds: float
    verdicts: dict[str, bool | str] = field(default_factory=dict)


def workflow_id(run_id: str) -> str:
    return f"fanjoin:{run_id}"
