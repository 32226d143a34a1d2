"""A stored record as an object again, whatever has become of its class.

Tools get an instance of the class as it is today. The model gets the view that was stored.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import EnumType
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel

from fanjoin.kernel.values.classes import Classes, adapter_for, field_names
from fanjoin.kernel.values.convert import Lost, readable_names
from fanjoin.kernel.values.memo import View, current
from fanjoin.kernel.values.state import is_root_model

_AS_USUAL: Any = object()


class StoredRecord(NamedTuple):
    """What a journal holds of a record. The names of these fields are stored, so they must not change."""

    fields: dict[str, Any]
    hidden: Mapping[str, Any] = {}
    unset: Sequence[str] = ()
    excluded: Sequence[str] | None = None
    """The fields that a model may not see. Format 1 does not say."""
    computed: Mapping[str, Any] = {}
    root: bool = False
    """Whether it is a `RootModel`, which is written as its one field."""
    written: Any = _AS_USUAL
    """Its JSON form, if that is not simply its other fields and the computed ones."""
    note: str | None = None
    """What stood for it, if it could not be written out."""
    shown_whole: bool = False
    """For format 1: whether the rest of its run proves that its class excluded nothing."""


def restore_record(name: str, stored: StoredRecord, classes: Classes) -> Any:
    # With format 1 the class decides what is shown, so one that merely has the same fields will not do.
    kind = classes.find(name) or classes.renamed(stored.fields, results_only=stored.excluded is None)
    record = None
    with suppress(Exception):
        record = None if kind is None else _build(kind, stored)
    if stored.excluded is None:
        return _without_view(name, record, stored, classes)
    fields = {name: each for name, each in stored.fields.items() if name not in stored.excluded}
    fields |= stored.computed
    usual = fields.get("root") if stored.root else fields
    if stored.note is not None:  # a view would give all such records one digest
        return _stand_in(stored.note, fields, classes) if record is None else record
    if record is None:
        return usual if stored.written is _AS_USUAL else _stand_in(stored.written, fields, classes)
    _fix(record, fields, usual if stored.written is _AS_USUAL else stored.written)
    return record


def restore_scalar(kind: Any, value: Any, written: Any) -> Any:
    with suppress(Exception):
        if isinstance(kind, EnumType):
            return kind(value)
        if kind is not None and (adapter := adapter_for(kind)):
            return adapter.validate_python(value)
    return written


def _without_view(name: str, record: Any, stored: StoredRecord, classes: Classes) -> Any:
    """Format 1 stored excluded fields like any other, so only the class can tell which may be shown."""
    if record is None:
        if stored.shown_whole or not classes.withholds:
            return stored.fields
        short = name.rpartition(":")[2].rpartition("<locals>.")[2]
        return _stand_in(
            f"<{short}: not shown, as its class is gone and may have excluded fields>", {}, classes
        )
    if gained := set(field_names(type(record)) or ()) - stored.fields.keys():
        with suppress(Exception):
            fields = {
                each: getattr(record, each) for each in readable_names(record) or () if each not in gained
            }
            is_model = isinstance(record, BaseModel)
            written = (
                record.model_dump(exclude=gained, by_alias=False, warnings=False) if is_model else fields
            )
            _fix(record, fields, written)
    return record


def _stand_in(written: Any, fields: dict[str, Any], classes: Classes) -> Lost:
    classes.has_stand_ins = True
    return Lost(written, fields)


def _fix(record: Any, fields: dict[str, Any], written: Any) -> None:
    if (memo := current.get()) is not None:
        memo.fix(record, View(fields, written, is_restored=True))


def _build(kind: Any, stored: StoredRecord) -> Any:
    """Validators and `__post_init__` have run once, and might change the value if they ran again."""
    fields = stored.fields
    if issubclass(kind, BaseModel):
        return _build_model(kind, stored)
    if dataclasses.is_dataclass(kind):
        record = object.__new__(kind)  # type: ignore[arg-type]
        for field in dataclasses.fields(kind):
            if field.name not in fields and field.default is not dataclasses.MISSING:
                object.__setattr__(record, field.name, field.default)
            elif field.name not in fields and field.default_factory is not dataclasses.MISSING:
                object.__setattr__(record, field.name, field.default_factory())
        for name, each in {**fields, **stored.hidden}.items():
            with suppress(AttributeError):  # it has slots, and has lost this one
                object.__setattr__(record, name, each)
        return record
    if issubclass(kind, tuple):
        return kind(**{name: each for name, each in fields.items() if name in kind._fields})
    return kind(**fields) if kind is SimpleNamespace else None


def _build_model(kind: Any, stored: StoredRecord) -> Any:
    declared = {name: each for name, each in stored.fields.items() if name in kind.model_fields}
    if is_root_model(kind):
        model = kind.model_construct(declared["root"])
    else:
        model = kind.model_construct(**declared)
    vars(model).update(declared)  # `model_construct` takes a name for another field's alias
    if model.model_extra is not None:  # an excluded field that the class has lost must not become an extra
        extra = stored.fields.keys() - declared.keys() - set(stored.excluded or ())
        model.model_extra.update({name: each for name, each in stored.fields.items() if name in extra})
    model.model_fields_set.clear()
    model.model_fields_set.update({*declared, *(model.model_extra or ())} - set(stored.unset))
    if model.__pydantic_private__ is not None:
        model.__pydantic_private__.update(stored.hidden)
    return model
