"""Large values, which a run's journal holds once however many entries hold them.

A large part of a value is named by the hash of its stored form, and `{"$": "shared", "id": hash}` stands in
its place. So copies are stored once too, and a value that has changed is another value.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

LARGE = 1000
"""The characters from which a part is shared."""


@dataclass(frozen=True, slots=True)
class WithShared:
    """A stored value that may refer to shared parts, with all those of its run by their ids."""

    plain: Any
    parts: dict[str, Any]


class SharedParts:
    """The writer's record of the large parts that a run has stored.

    Args:
        kept: Takes what has no lasting form, instead of its being lost.
        stored: The ids of the parts that the run's journal holds already.
    """

    def __init__(self, kept: list[Any] | None = None, stored: Iterable[str] = ()) -> None:
        self.encoded: dict[object, tuple[Any, int, int]] = {}
        """The work that the encoder need not do again."""
        self._kept, self._stored = kept, set(stored)
        self._kept_at = {id(each): index for index, each in enumerate(kept or ())}
        self._new: dict[str, str] = {}

    def share(self, plain: Any) -> dict[str, str]:
        text = json.dumps(plain, separators=(",", ":"), check_circular=False)
        name = hashlib.sha256(text.encode()).hexdigest()[:32]
        if name not in self._stored:
            self._stored.add(name)
            self._new[name] = text
        return {"$": "shared", "id": name}

    def take_new(self) -> dict[str, str]:
        """The parts that no entry holds yet, as JSON. The next one must."""
        new, self._new = self._new, {}
        return new

    def keep(self, value: object) -> dict[str, Any] | None:
        if self._kept is None:
            return None
        if id(value) not in self._kept_at:
            self._kept_at[id(value)] = len(self._kept)
            self._kept.append(value)
        return {"$": "kept", "index": self._kept_at[id(value)]}
