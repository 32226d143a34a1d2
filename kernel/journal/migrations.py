"""Reading the entries of earlier formats as today's.

A run that an earlier release began is continued in today's format, so each entry is judged by itself.
"""

import re
from collections import defaultdict
from typing import Any

from fanjoin.kernel.records import Cause
from fanjoin.kernel.values.classes import Classes
from fanjoin.kernel.values.codec import decode
from fanjoin.kernel.values.convert import digest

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


def upgrade_from_format_1(entry: dict[str, Any]) -> None:
    """Bring an entry, as JSON gives it, up to today's format."""
    if entry["kind"] == "replied":
        entry["written_in"] = 1
    if entry["kind"] == "called":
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


class RecordsInFormat1:
    """The records of one run that do not say which of their fields were excluded.

    A call's digest is of its arguments as they were shown. If all their fields give that digest, their
    classes excluded none, and the run's records of those classes can be shown even if the classes are gone.
    """

    def __init__(self) -> None:
        self._records: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._excluding_none: set[str] = set()

    def learn_from(self, entry: dict[str, Any]) -> None:
        call = entry.get("task") or entry.get("pending") or entry
        met: set[str] = set()
        in_args: set[str] = set()
        self._as_dicts([call.get("value"), call.get("items")], met)
        args = self._as_dicts(list(call.get("args", {}).values()), in_args)
        if in_args and entry.get("arguments"):
            shown = dict(zip(call["args"], decode(args, Classes([])), strict=True))
            if digest(shown) == entry["arguments"]:
                self._excluding_none |= in_args
        for name in (met | in_args) & self._excluding_none:
            for record in self._records.pop(name):
                record["shown_whole"] = True

    def _as_dicts(self, plain: Any, met: set[str]) -> Any:
        """A stored value with each record's fields in the record's place. The records are noted."""
        if isinstance(plain, list):
            return [self._as_dicts(each, met) for each in plain]
        if not isinstance(plain, dict):
            return plain
        if plain.get("$") == "record" and "excluded" not in plain:
            met.add(plain["class"])
            self._records[plain["class"]].append(plain)
            return self._as_dicts(plain["fields"], met)
        return {key: self._as_dicts(each, met) for key, each in plain.items()}
