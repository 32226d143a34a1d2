"""All that passes through Temporal: these names, run ids, decisions with their edits, and statuses."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

TASK_QUEUE = "fanjoin"
WORKFLOW = "fanjoin.run"
ACTIVITY = "fanjoin.work"
SIGNAL = "decide"
UPDATE = "edit"
"""Decisions that include an edit come as an update, since a signal cannot answer that the edit is bad."""
EDIT_REFUSED = "EditRefused"
"""The type of the activity's error for a bad edit."""

MAX_REASON_CHARS = 1000
MAX_UPDATE_CHARS = 250_000

Options = Callable[[str], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
"""Gives the options for resuming a run, by its id. They never pass through Temporal."""


@dataclass
class Job:
    """The input of the workflow and its activity: which run to work on, and decisions on its calls."""

    run_id: str
    failover_seconds: float
    verdicts: dict[str, bool | str] = field(default_factory=dict)
    edits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Their ids are not among the `verdicts`, so a worker that knows no edits approves none of them."""


def workflow_id(run_id: str) -> str:
    return f"fanjoin:{run_id}"
