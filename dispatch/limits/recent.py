"""A mapping of bounded size, for what is learned about keys that callers choose."""

from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MOST_KEYS = 256


class Recent(Generic[K, V]):
    """The values of the keys that were used last. A missing one is made afresh."""

    def __init__(self, make: Callable[[], V]) -> None:
        self._make = make
        self._values: dict[K, V] = {}

    def __getitem__(self, key: K) -> V:
        self[key] = value = self._values.pop(key) if key in self._values else self._make()
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._values[key] = value
        if len(self._values) > _MOST_KEYS:
            del self._values[next(iter(self._values))]
