"""Arguments whose values do not exist yet."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from operator import methodcaller
from types import ModuleType
from typing import Any

from fanjoin.kernel.errors import Rejected, TaskEnded
from fanjoin.kernel.tasks.nodes import Node
from fanjoin.kernel.tools.names import known_name
from fanjoin.kernel.values.convert import data_fields
from fanjoin.kernel.values.foreign import NotKept, Reading, Row, Rows, is_table, native
from fanjoin.kernel.values.previews import shorten
from fanjoin.kernel.values.state import is_root_model

LISTS = (list, tuple, deque, Rows)
"""What a model is shown as a list, in the same order."""

_MAX_FIELDS_SHOWN = 20


class NotTaken(TaskEnded):
    """The ending of a task whose condition was false, and of all that use its value."""

    def __init__(self, reason: str) -> None:
        super().__init__("skipped", "not_taken", reason)


class Reference:  # not an ABC, whose isinstance is slow
    """A stand-in for a value in a task's arguments, at any depth. Index it for a part of the value."""

    __slots__ = ()
    __iter__ = None  # or Python would iterate by indexing, for ever

    def __getitem__(self, key: str | int) -> "Reference":
        return Derived(lambda value: field_of(value, key, self), (self,), f"{self}{_step(key)}")

    @abstractmethod
    def __str__(self) -> str:
        """How it is shown until the value exists."""

    @abstractmethod
    def _resolve(self) -> Any:
        """The value. Called only once every source has succeeded."""

    @abstractmethod
    def _sources(self) -> list[Node]: ...


class Derived(Reference):
    """A reference to what a function makes of other references."""

    __slots__ = ("_args", "_fn", "_label")

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], label: str) -> None:
        self._fn, self._args, self._label = fn, args, label

    def __str__(self) -> str:
        return self._label

    def _resolve(self) -> Any:
        return self._fn(*resolve(self._args))

    def _sources(self) -> list[Node]:
        return sources(self._args)


@dataclass(frozen=True, slots=True)
class Each:
    """An argument that calls its tool once for each item of a list."""

    items: Any
    limit: int

    def __str__(self) -> str:
        return f"each({shown(self.items)})"

    def resolve(self) -> list[Any]:
        items = unwrapped(resolve(self.items))
        if not isinstance(items, LISTS):
            raise Rejected(f"each() needs a list, and {shown(self.items)} is {kind_of(items)}")
        if len(items) > self.limit:
            raise Rejected(f"each() got {len(items):,} items, and the limit is {self.limit:,}")
        return list(part_of(items, slice(None)) if isinstance(items, Rows) else items)


_SCALARS = frozenset({str, int, float})
_STAND_INS = (Reference, Each)
_value_of = methodcaller("_resolve")


def substitute(value: Any, replacement: Callable[[Any], Any]) -> Any:
    """Replace each reference in `value`. What it is replaced with is not looked into."""
    kind = type(value)
    if kind is dict:
        copy = {}
        for key, each in value.items():
            if type(each) not in _SCALARS:
                each = replacement(each) if isinstance(each, _STAND_INS) else substitute(each, replacement)
            copy[key if type(key) is str else substitute(key, replacement)] = each
        return copy
    if kind is list or kind is tuple:
        return kind([each if type(each) in _SCALARS else substitute(each, replacement) for each in value])
    return replacement(value) if isinstance(value, _STAND_INS) else value


def resolve(value: Any) -> Any:
    return substitute(value, _value_of)


def shown(value: Any) -> Any:
    return substitute(value, str)


def sources(value: Any) -> list[Node]:
    """The tasks and promises that `value` needs."""
    found: list[Node] = []
    _copy(value, found)
    return found


def read_arguments(args: dict[str, Any]) -> tuple[dict[str, Any], list[Node], tuple[str, Each] | None]:
    """Give a copy that is safe from later edits, its sources, and its `each`."""
    template, each = args.copy(), None
    found: list[Node] = []
    for name, value in args.items():
        if type(value) in _SCALARS:
            continue
        if isinstance(value, Reference):
            found += value._sources()
        elif each is None and type(value) is Each:
            each, template[name] = (name, value), _copy(value.items, found)
        else:
            template[name] = _copy(value, found)
    return template, found, each


def fill_in(template: dict[str, Any]) -> dict[str, Any]:
    """Resolve, in place, the copy that `read_arguments` gave."""
    for name, value in template.items():
        if type(value) not in _SCALARS:
            template[name] = value._resolve() if isinstance(value, Reference) else resolve(value)
    return template


def _copy(value: Any, found: list[Node]) -> Any:
    """Its sources are added to `found`."""

    def collect(reference: Any) -> Any:  # a union here would be built anew at every call
        if isinstance(reference, Each):
            raise Rejected("each() must be a whole argument, and only one argument of a call")
        found.extend(reference._sources())
        return reference

    return substitute(value, collect)


def field_of(value: Any, key: Any, owner: object) -> Any:
    """An item or a field of `value`. `owner` stands for the value in an error."""
    value = unwrapped(value)
    if isinstance(value, Row) and isinstance(key, int):
        value = list(value.values())
    if isinstance(value, (str, *LISTS)) and isinstance(key, int):
        if -len(value) <= key < len(value):
            return part_of(value, key)
        raise Rejected(f"missing field: {owner} has no item {key}; its length is {len(value)}")
    fields = readable_fields(value)
    for spelling in (key, str(key)):  # JSON turns every key into text
        if spelling in fields:
            return fields[spelling]
    if isinstance(key, str) and (name := known_name(key, [each for each in fields if isinstance(each, str)])):
        return fields[name]
    names = ", ".join(map(str, islice(fields, _MAX_FIELDS_SHOWN)))
    hint = f"it has {shorten(names, 500)}" if names else f"it is {kind_of(value)}"
    raise Rejected(f"missing field: {owner} has no {shorten(repr(key), 200)}; {hint}")


def part_of(items: Any, key: int | slice) -> Any:
    try:
        return items[key]
    except NotKept as error:
        raise Rejected(f"it needs a table, and {error}") from None


def unwrapped(value: Any) -> Any:
    return native(value.root if is_root_model(type(value)) else value)


def readable_fields(value: Any) -> Mapping[Any, Any]:
    """Data only: a path must never reach a method, a module or anything private."""
    if (fields := data_fields(value)) is not None:
        return fields
    if _is_code(value) or is_table(value):
        return {}
    attributes = getattr(value, "__dict__", {}).items()
    return {name: each for name, each in attributes if not name.startswith("_") and not _is_code(each)}


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def _step(key: str | int) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def kind_of(value: object) -> str:
    kind = list if isinstance(value, Rows) else dict if isinstance(value, Reading) else type(value)
    return "None" if value is None else f"of type {kind.__name__}"
