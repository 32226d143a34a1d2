"""Finding a stored value's class again."""

import dataclasses
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args, get_origin, get_type_hints
from weakref import WeakValueDictionary

from pydantic import BaseModel

_named: WeakValueDictionary[str, type] = WeakValueDictionary()


def name_class(kind: type) -> str:
    _named[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
    return name


class Classes:
    """Type hints come first, as they also find a class that has moved, or is local to a function."""

    def __init__(self, hints: Iterable[Any]) -> None:
        self._unread = list(hints)
        self._hinted: dict[type, None] = {}

    def find(self, name: str) -> type | None:
        while self._unread:
            self._read(self._unread.pop())
        module, _, qualname = name.partition(":")
        alike = [each for each in self._hinted if each.__name__ == qualname.rpartition(".")[2]]
        exact = (each for each in alike if (each.__module__, each.__qualname__) == (module, qualname))
        found = (
            next(exact, None) or _named.get(name) or _loaded(module, qualname) or _exported(module, qualname)
        )
        return found or next(iter(alike), None)

    def _read(self, hint: Any) -> None:
        self._unread += get_args(hint)
        kind = get_origin(hint) or hint
        if not isinstance(kind, type) or kind in self._hinted:
            return
        self._hinted[kind] = None
        if issubclass(kind, BaseModel):
            self._unread += [field.annotation for field in kind.model_fields.values()]
        elif dataclasses.is_dataclass(kind) or issubclass(kind, tuple | dict):
            with suppress(NameError):
                self._unread += get_type_hints(kind).values()


def _loaded(module: str, qualname: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _exported(module: str, qualname: str) -> type | None:
    """A class of our own may move between releases, but its public name stays."""
    if not module.startswith("fanjoin."):
        return None
    packages = map(sys.modules.get, ("fanjoin", "fanjoin.adapters", "fanjoin.bench"))
    return next(filter(None, (getattr(package, qualname, None) for package in packages)), None)
