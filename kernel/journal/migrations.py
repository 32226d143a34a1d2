"""Reading the entries of earlier formats as today's.

A run that an earlier release began is continued in today's format, so each entry is judged by itself.
"""

import re
from typing import Any

from fanjoin.kernel.records import Cause

# Format 1 stored no causes. These are the states and the words that its release gave to each.
_CAUSES_IN_FORMAT_1: list[tuple[str, str, Cause]] = [
    ("rejected", r"approval was denied", "denied"),
    ("rejected", r"the budget of \S+ tool calls is spent", "budget"),
    ("rejected", r"not allowed: ", "guard"),
    ("rejected", r"not repeated: |not asked again: ", "repeat"),
    ("rejected", r"", "invalid"),
    ("failed", r"timed out after \S+ s\Z", "timeout"),
    ("failed", r"ModelError\Z", "model_error"),
    ("failed", r"[A-Z]\w*\Z", "error"),  # of any other exception, a model was told only the class
    ("failed", r"", "tool_error"),
    ("unknown", r"timed out after ", "timeout"),
    ("unknown", r".*running it again was denied", "denied"),
    ("unknown", r"", "interrupted"),
    ("skipped", r"writes need a sound plan", "unsound_plan"),
    ("skipped", r"", "dependency"),
    ("cancelled", r"", "stopped"),
]
_ITEM = re.compile(r"\Aitem \d+: ")


def upgrade(entry: dict[str, Any]) -> None:
    """Bring an entry, as JSON gives it, up to today's format."""
    if entry["kind"] == "called" and "cause" not in entry["task"]:
        for task in (entry["task"], *entry["task"]["items"]):
            _add_cause(task)
        for flag, cause in (("denied", "denied"), ("over_budget", "budget")):
            if entry.pop(flag) and not entry["task"]["items"]:
                entry["task"]["cause"] = cause


def _add_cause(task: dict[str, Any]) -> None:
    words = _ITEM.sub("", task["feedback"] or "")
    for state, start, cause in _CAUSES_IN_FORMAT_1:
        if task["state"] == state and re.match(start, words):
            task["cause"] = "tool_error" if cause == "error" and _is_message(task) else cause
            if words.startswith("approval was denied: ") and cause == "denied":
                task["denial_reason"] = words.partition(": ")[2]
            return


def _is_message(task: dict[str, Any]) -> bool:
    """Whether a single word was a `ToolError`'s message, and not the class of an exception without one."""
    return task["error"] == task["feedback"] and not re.search("Error|Exception|Timeout", task["error"])
