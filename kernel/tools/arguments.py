"""Telling what a call asked for from what validation filled in.

A default is no part of what was asked. It may be generated afresh each time, as an id or a timestamp is,
and a deploy may change it. So two calls are the same if they are equal apart from their defaults.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tools.mending import parsed
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.codec import holds_lost
from fanjoin.kernel.values.convert import data_fields, digest
from fanjoin.kernel.values.fingerprint import fingerprint
from fanjoin.kernel.values.previews import preview

Place = Sequence[str | int]
"""Where a value stands in a call's arguments: a parameter's name, and then keys and indexes."""

_ABSENT: Any = object()
_EMPTY = (list, dict, set, tuple)


class Identity(NamedTuple):
    """What tells a call from other calls."""

    tool: str
    args: dict[str, Any]
    defaults: Sequence[Place] = ()
    written: Mapping[str, Any] | str | None = None
    """The arguments before validation, or the digest of them that a journal has."""


@dataclass(slots=True)
class Call:
    """One call of a tool, with its arguments before and after validation."""

    path: str
    tool: AnyTool
    written: dict[str, Any]
    args: dict[str, Any]
    defaults: Sequence[Place] = dataclasses.field(init=False)
    request_ids: dict[int | None, str] = dataclasses.field(default_factory=dict)
    """The ids of its requests for approval: to run it again after so many starts, or (`None`) at all."""

    def __post_init__(self) -> None:
        self.defaults = list(_defaults_among(self.args, self.written, self.tool.signature.defaults, ()))

    @property
    def identity(self) -> Identity:
        return Identity(self.tool.name, self.args, self.defaults, self.written)

    def differences(self, args: dict[str, Any], defaults: Sequence[Place] | None) -> list[str]:
        """In words, how it differs from what an earlier call asked for, whose `defaults` may be unknown."""
        old = without(args, self.defaults if defaults is None else defaults)
        new = without(self.args, self.defaults)
        return [
            f"{name} was {_shown(args, name)}, and is now {_shown(self.args, name)}"
            for name in old | new
            if not (_is_same(old, new, name) or _is_same(args, self.args, name))
        ]

    def take_defaults(self, args: dict[str, Any]) -> list[str]:
        """Use the defaults that an earlier call had. Give, in words, those that it did not have."""
        lacking = []
        for *outer, last in self.defaults:
            ours, theirs = self.args, args
            for step in outer:
                ours, theirs = _part(ours, step), _part(theirs, step)
            if (value := _part(theirs, last)) is _ABSENT:
                lacking.append(f"{'.'.join(map(str, [*outer, last]))} is new")
            elif digest(value) == digest(_part(ours, last)):
                continue
            elif isinstance(ours, dict):
                ours[str(last)] = value
            else:
                object.__setattr__(ours, str(last), value)  # validation has only just made it
        return lacking

    def take_generated(self, args: dict[str, Any]) -> None:
        """Use the values of an earlier call that was written alike, where validators have made others."""
        for name, value in self.args.items():
            if type(args.get(name, _ABSENT)) is type(value) and not _is_same(args, self.args, name):
                self.args[name] = value if holds_lost(args[name]) else args[name]

    def edited(self, edit: Mapping[str, Any]) -> dict[str, Any]:
        """Its arguments with some of them replaced. Raises `Rejected`."""
        valid = self.tool.signature.validate({**self.written, **edit})
        if unknown := [name for name in edit if name not in valid]:
            raise Rejected(f"bad arguments: {unknown[0]} is unknown")
        return self.args | {name: valid[name] for name in edit}


def without(value: Any, places: Sequence[Place]) -> Any:
    """A copy of `value` without what stands at those places. A record that loses a field becomes a dict."""
    within: dict[str | int, list[Place]] = {}
    for first, *rest in places:
        within.setdefault(first, []).append(rest)
    if within and isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [without(each, within.get(index, ())) for index, each in enumerate(value)]
    if not within or (fields := _fields(value)) is None:
        return value
    return {
        name: without(each, within.get(name, ()))
        for name, each in fields.items()
        if [] not in within.get(name, ())
    }


def _defaults_within(valid: Any, written: Any, place: Place) -> Iterator[Place]:
    if valid is written:  # it came whole, by reference
        return
    if type(written) is str:
        with suppress(ValueError):
            written = parsed(written)
    if type(written) is dict:
        if isinstance(valid, BaseModel):
            yield from _defaults_of_model(valid, written, place)
        elif isinstance(valid, dict):
            yield from _defaults_among(valid, written, {}, place)
        elif dataclasses.is_dataclass(valid):
            declared = {each.name: _declared_default(each) for each in dataclasses.fields(valid)}
            yield from _defaults_among(_fields(valid) or {}, written, declared, place)
    elif isinstance(written, list | tuple) and type(valid) in (list, tuple) and len(written) == len(valid):
        for index, each in enumerate(written):
            if isinstance(each, dict | list | tuple | str) and type(valid[index]) is not str:
                yield from _defaults_within(valid[index], each, (*place, index))


def _defaults_of_model(valid: BaseModel, written: dict[Any, Any], place: Place) -> Iterator[Place]:
    fields = type(valid).model_fields
    names = {
        field.validation_alias: name for name, field in fields.items() if type(field.validation_alias) is str
    }
    written = {names.get(key, key): each for key, each in written.items()}
    if not written.keys() <= (values := dict(valid)).keys():  # a validator has reshaped it, or dropped a key
        written = {name: written.get(name, values[name]) for name in valid.model_fields_set}
    declared = {name: _declared_default(field) for name, field in fields.items()}
    return _defaults_among(values, written, declared, place)


def _defaults_among(
    valid: Mapping[Any, Any], written: Mapping[Any, Any], declared: Mapping[str, Any], place: Place
) -> Iterator[Place]:
    """A field counts as a default if it was left out, or was given null or its default's very value."""
    keys_are_known = written.keys() <= valid.keys()
    for name, value in valid.items():
        if type(name) is not str:
            continue
        is_left_out = (name not in written and keys_are_known) or (
            written.get(name, _ABSENT) is None and value is not None
        )
        if is_left_out or (name in declared and _equal(value, declared[name])):
            yield (*place, name)
        elif isinstance(written.get(name), dict | list | tuple | str) and type(value) is not str:
            yield from _defaults_within(value, written[name], (*place, name))


def _declared_default(field: Any) -> Any:
    return field.default_factory() if field.default_factory in _EMPTY else field.default


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Unlike `data_fields`, it has a model's excluded fields and not its computed ones."""
    return dict(value) if isinstance(value, BaseModel) else data_fields(value)


def _part(value: Any, key: str | int) -> Any:
    if isinstance(key, int) and isinstance(value, list | tuple):
        return value[key] if key < len(value) else _ABSENT
    return (_fields(value) or {}).get(key, _ABSENT)


def _equal(one: Any, other: Any) -> bool:
    with suppress(Exception):  # an array has no truth value
        return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)
    return False


def _is_same(old: Mapping[str, Any], new: Mapping[str, Any], name: str) -> bool:
    """A digest sees through a class that is gone, and a fingerprint through a field that reads the clock."""
    if name not in old or name not in new:
        return False
    return digest(old[name]) == digest(new[name]) or fingerprint(old[name]) == fingerprint(new[name])


def _shown(args: Mapping[str, Any], name: str) -> str:
    return preview([args[name]], 200).removeprefix("[").removesuffix("]") if name in args else "not given"
