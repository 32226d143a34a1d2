"""Large values, which a trace holds once however many tasks took them.

Each later place holds a note, and the trace's `repeats` say where the value stands. A marker within the
value could not be told from a tool's own data.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from fanjoin.kernel.values.convert import measured_json, to_json
from fanjoin.kernel.values.state import State

LARGE = 50_000
"""In characters. It is high so that an ordinary trace has no repeats for its readers to know of."""

Place = tuple[str | int, ...]


class RepeatFinder:
    """The writer of one trace's values, which leaves out each large one that it has written before."""

    def __init__(self) -> None:
        self.repeats: list[dict[str, list[str | int]]] = []
        self._converted: dict[State, tuple[Any, int]] = {}
        self._names: dict[
            int, tuple[Any, str, int]
        ] = {}  # holding a value keeps its id from being used again
        self._places: dict[str, Place] = {}

    def write(self, value: object, place: Place) -> Any:
        try:
            plain, length = measured_json(value, converted=self._converted)
        except Exception:  # `to_json` gives a note that says why
            return to_json(value)
        if length < LARGE:
            return plain
        self._name(plain)
        return self._without_repeats(plain, place)

    def _name(self, plain: Any) -> tuple[Any, int]:
        """Give a short form that is equal only for equal values, and a rough length. Note what is large."""
        if id(plain) in self._names:
            _, name, length = self._names[id(plain)]
            return [name], length
        short: Any = plain
        length = len(plain) + 3 if isinstance(plain, str) else 5
        if isinstance(plain, list | dict):
            parts = [self._name(each) for each in (plain.values() if isinstance(plain, dict) else plain)]
            keys = list(plain) if isinstance(plain, dict) else None
            short = [keys, [each for each, _ in parts]]
            length = 2 + sum(each for _, each in parts) + sum(map(len, keys or ()))
        if length < LARGE:
            return short, length
        self._names[id(plain)] = (plain, hashlib.sha256(json.dumps(short).encode()).hexdigest(), length)
        return self._name(plain)

    def _without_repeats(self, plain: Any, place: Place) -> Any:
        if id(plain) not in self._names:
            return plain
        if (first := self._places.setdefault(self._names[id(plain)][1], place)) != place:
            self.repeats.append({"at": list(place), "same_as": list(first)})
            return f"<the same as {'.'.join(map(str, first))}>"
        if isinstance(plain, dict):
            return {key: self._without_repeats(each, (*place, key)) for key, each in plain.items()}
        if isinstance(plain, list):
            return [self._without_repeats(each, (*place, index)) for index, each in enumerate(plain)]
        return plain


def with_repeats(trace: Mapping[str, Any]) -> dict[str, Any]:
    """The trace with each value back in all its places. `trace` is left as it is."""
    whole = dict(trace)
    for repeat in whole.pop("repeats", ()):
        value: Any = whole
        for key in repeat["same_as"]:
            value = value[key]
        holder: Any = whole
        *way, last = repeat["at"]
        for key in way:
            holder[key] = holder[key].copy()
            holder = holder[key]
        holder[last] = value
    return whole
