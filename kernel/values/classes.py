"""Finding a stored value's class again."""

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_args, get_origin, get_type_hints
from weakref import WeakValueDictionary

from pydantic import BaseModel, TypeAdapter

_named: WeakValueDictionary[str, type] = WeakValueDictionary()


def name_class(kind: type) -> str:
    _named[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
    return name


def field_names(kind: type) -> Sequence[str] | None:
    """`None` unless it is a model, a dataclass or a named tuple."""
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


@lru_cache(maxsize=256)
def adapter_for(kind: type) -> TypeAdapter[Any] | None:
    with suppress(Exception):
        return TypeAdapter(kind)
    return None


class Classes:
    """A finder of classes by their stored names.

    Type hints come first, as they also find a class that has moved, or is local to a function.

    Args:
        results: Those of the hints that are of results.
        withholds: Whether a record of format 1 is hidden if its class is gone, as it must be from a model.
    """

    def __init__(
        self, hints: Iterable[Any], results: Iterable[Any] | None = None, *, withholds: bool = True
    ) -> None:
        self.withholds = withholds
        self.has_stand_ins = False
        """Whether a placeholder has had to stand for a record whose class is gone."""
        self._unread = list(hints)
        self._hinted: dict[type, None] = {}
        self._results = self if results is None else Classes(results)

    def find(self, name: str) -> type | None:
        module, _, qualname = name.partition(":")
        alike = [each for each in self._all_hinted() if f".{qualname}".endswith(f".{each.__name__}")]
        exact = (each for each in alike if (each.__module__, each.__qualname__) == (module, qualname))
        found = (
            next(exact, None) or _named.get(name) or _loaded(module, qualname) or _exported(module, qualname)
        )
        generic, bracket, _ = name.partition("[")  # `Page[Item]` exists only once the program has named it
        return found or next(iter(alike), None) or (self.find(generic) if bracket else None)

    def renamed(self, fields: Iterable[str], *, results_only: bool) -> type | None:
        """The only hinted class with just these fields, which is taken for a class that is gone."""
        hinted, wanted = (self._results if results_only else self)._all_hinted(), set(fields)
        alike = [each for each in hinted if (names := field_names(each)) and set(names) == wanted]
        return alike[0] if len(alike) == 1 else None

    def _all_hinted(self) -> Iterable[type]:
        while self._unread:
            self._read(self._unread.pop())
        return self._hinted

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
