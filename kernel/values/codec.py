"""Values as JSON that gives their types back.

What JSON has no form for is written as `{"$": tag, ...}`. A class is stored by name, and is looked for
only among those that the program has loaded: reading imports nothing. A record is stored with its view
(see `memo.py`), so what a model sees of it later does not depend on its class.
"""

import base64
import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from fanjoin.kernel.values.attachment import Attachment, read_attachment
from fanjoin.kernel.values.classes import Classes, adapter_for, name_class
from fanjoin.kernel.values.convert import (
    EXACT,
    MAX_DEPTH,
    Lost,
    data_fields,
    encode_json,
    measured_json,
    readable_names,
    to_json,
)
from fanjoin.kernel.values.foreign import Labelled, Reading, Row, Rows, native
from fanjoin.kernel.values.large import Reader
from fanjoin.kernel.values.memo import View, current
from fanjoin.kernel.values.restore import StoredRecord, restore_record, restore_scalar
from fanjoin.kernel.values.shared import LARGE, SharedParts, WithShared
from fanjoin.kernel.values.state import (
    MAX_STORED_CHARS,
    is_bulky,
    is_root_model,
    plain_attributes,
    record_extras,
    record_fields,
    state_of,
)
from fanjoin.kernel.values.table_files import from_file, to_file
from fanjoin.kernel.values.table_hash import table_hash

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_BASES: tuple[Any, ...] = (str, int, float, list, tuple, set)
_REFERENCE_CHARS = 50


class Encoder:
    """The writer of the values of one entry. Without `shared`, each is written whole."""

    def __init__(self, shared: SharedParts | None = None) -> None:
        self._shared, self.memo = shared, current.get()
        self._seen: dict[int, tuple[Any, Any, int, int]] = {}
        self._chars = 0
        """Roughly how much a reader must build of the value so far."""
        self._inline = 0
        """Roughly how much has been written outside shared parts."""

    def encode(self, value: Any) -> Any:
        self._chars = 0
        try:
            return self._encode(value, 0)
        except Exception:  # it holds itself, is huge, or ran code that failed
            self._chars = 0
            return self._keep(value) or self._lost(value, {}, 0)

    def renew(self, result: Any, args: dict[str, Any]) -> None:
        if self.memo is not None:
            self.memo.renew(result, args)

    def reader(self) -> Reader:
        version = self.memo and self.memo.version

        def read(value: Any, depth: int) -> None:
            if version == (self.memo and self.memo.version):
                self._chars = 0
                self._encode(value, depth)

        return Reader(read, read)

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is not str or len(value) < LARGE:
            length = len(value) + 3 if kind is str else 5
            self._chars += length
            self._inline += length
            if kind is str or kind is bool or value is None:
                return value
            if kind is int:
                return value if value.bit_length() < 64 else {"$": "int", "hex": hex(value)}
            if kind is float:
                return value if math.isfinite(value) else {"$": "float", "text": str(value)}
        if id(value) not in self._seen:  # a plan can double a value at every task by naming it twice
            self._seen[id(value)] = (value, *self._part(value, depth + 1))
        _, plain, chars, inline = self._seen[id(value)]
        self._chars += chars
        self._inline += inline
        if self._chars > MAX_STORED_CHARS or depth > MAX_DEPTH:
            raise OverflowError
        return plain

    def _part(self, value: Any, depth: int) -> tuple[Any, int, int]:
        """Give the stored form of a long text or a composite, and what it adds to the two counts."""
        shared, key = self._shared, None
        if type(value) is str:  # its readers share it, so it does not count
            return self._shared_text(value)
        if shared is not None and is_bulky(value) and (state := state_of(value)):
            key = (state, self.memo and self.memo.version)
            if key in shared.encoded:
                return shared.encoded[key]
        before = self._chars, self._inline
        plain = self._composite(value, depth)
        chars, inline = self._chars - before[0], self._inline - before[1]
        self._chars, self._inline = before
        if shared is not None and inline >= LARGE:
            plain, inline = shared.share(plain), _REFERENCE_CHARS
        if shared is not None and key and chars >= LARGE:
            shared.encoded[key] = (plain, chars, inline)
        return plain, chars, inline

    def _shared_text(self, text: str) -> tuple[Any, int, int]:
        if (shared := self._shared) is None:
            return text, 0, len(text)
        if text not in shared.encoded:
            shared.encoded[text] = (shared.share(text), _REFERENCE_CHARS, _REFERENCE_CHARS)
        return shared.encoded[text]

    def _composite(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is list:
            return [self._encode(each, depth) for each in value]
        if kind is dict:
            if "$" not in value and all(type(key) is str for key in value):
                self._inline += sum(map(len, value))
                return {key: self._encode(each, depth) for key, each in value.items()}
            return {
                "$": "dict",
                "items": [[self._encode(each, depth) for each in pair] for pair in value.items()],
            }
        if kind in _COLLECTIONS.values():
            return {"$": kind.__name__, "items": self._composite(list(value), depth)}
        if kind is bytes:
            return {"$": "bytes", "base64": self._encode(base64.b64encode(value).decode(), depth)}
        if isinstance(value, Attachment):
            data = value.base64 and self._shared_text(value.base64)[0]
            return {"$": "attachment", **asdict(value), "base64": data}
        if (fields := record_fields(value)) is not None:
            return self._record(value, fields, depth)
        if isinstance(value, Enum):
            return {"$": "enum", "class": name_class(kind), "value": self._encode(value.value, depth)}
        return self._keep(value) or self._foreign(value, depth)

    def _record(self, record: Any, fields: dict[str, Any], depth: int) -> dict[str, Any]:
        stored = {"$": "record", "class": name_class(type(record)), "fields": self._composite(fields, depth)}
        rest = {name: each for name, each in record_extras(record, fields).items() if each}
        return stored | {
            name: self._encode(each, 0 if name == "written" else depth)
            for name, each in (rest | self._view(record, fields)).items()
        }

    def _view(self, record: Any, fields: dict[str, Any]) -> dict[str, Any]:
        """What a model sees of a record, as far as that is not simply all its fields."""
        view = self.memo.view(record) if self.memo else None
        if view is None and not isinstance(record, BaseModel):
            return {"excluded": [name for name in fields if name.startswith("_")]}
        try:
            written = measured_json(record, style=EXACT)[0]
            view = view or View(data_fields(record) or {}, written)
        except Exception:  # it is too large, or a computed field failed
            readable = readable_names(record) or ()
            return {"excluded": [name for name in fields if name not in readable], "note": to_json(record)}
        stored: dict[str, Any] = {"excluded": [name for name in fields if name not in view.fields]}
        if computed := {name: each for name, each in view.fields.items() if name not in fields}:
            stored["computed"] = computed
        if is_root_model(type(record)):
            stored["root"] = True
        # As text, since equality overlooks the order of keys, and takes 1 for 1.0.
        usual = view.fields.get("root") if "root" in stored else view.fields
        if encode_json(to_json(usual, style=EXACT)) != encode_json(written):
            stored["written"] = written
        if self.memo and (computed or "written" in stored):
            self.memo.fix(record, view)
        return stored

    def _keep(self, value: Any) -> dict[str, Any] | None:
        return None if self._shared is None else self._shared.keep(value)

    def _foreign(self, value: Any, depth: int) -> Any:
        if isinstance(read := native(value), Reading):
            return self._reading(value, read, depth)
        if read is not value:
            return self._encode(read, depth)
        for base in _BASES:
            if isinstance(value, base):
                return self._encode(base(value), depth)
        if isinstance(value, Mapping):
            return self._encode(dict(value), depth)
        if type(value) is datetime and isinstance(zone := value.tzinfo, ZoneInfo):
            return {"$": "zoned", "time": value.isoformat(), "zone": zone.key}
        kind: Any = type(value)
        with suppress(Exception):  # dates, decimals, paths, URLs and the like; a secret fails the comparison
            adapter = adapter_for(kind)
            if adapter and adapter.validate_python(plain := adapter.dump_python(value, mode="json")) == value:
                stored = {"$": "scalar", "class": name_class(kind), "value": self._encode(plain, depth)}
                written = to_json(value)
                return stored if written == plain else stored | {"written": self._encode(written, 0)}
        return self._lost(value, plain_attributes(value), depth)

    def _reading(self, value: Any, read: Any, depth: int) -> dict[str, Any]:
        """What it reads as, which stands in for it if it has no file, or that cannot be read again."""
        file = None if isinstance(read, Rows) and read.is_huge else to_file(value)
        parts: dict[str, Any] = {"file": list(file)} if file else {}
        if not isinstance(read, Rows):
            parts["row" if isinstance(read, Row) else "labelled"] = dict(read)
        elif not read.is_long:
            parts |= {"rows": list(read), "length": len(read)}
        else:
            rows = read.head() if file or read.is_huge else list(read)
            parts |= {"rows": rows, "length": len(read), "hash": table_hash(read)}
        return {"$": "lost", **self._composite(parts, depth)}

    def _lost(self, value: Any, fields: dict[str, Any], depth: int) -> dict[str, Any]:
        written = self._encode(to_json(value, style=EXACT), 0)
        return {"$": "lost", "written": written, "fields": self._composite(fields, depth)}


class _LostFinder(Encoder):
    """An encoder that only looks for stand-ins."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        super().__init__()
        self._kinds, self.found = kinds, False

    def _keep(self, value: Any) -> dict[str, Any]:
        self.found |= isinstance(value, self._kinds)
        return {"$": "kept"}


def decode(
    stored: Any, classes: Classes, kept: list[Any] | None = None, built: dict[str, Any] | None = None
) -> Any:
    """`restore.py` says what becomes of a value whose class has changed or is gone.

    Args:
        built: Shared parts by their ids, for values that may hold the very same lists and records. Without
            it only text is shared, since two lists that were equal may yet be changed apart.
    """
    parts: dict[str, Any] = {}
    if isinstance(stored, WithShared):
        stored, parts = stored.plain, stored.parts

    def read(plain: Any) -> Any:
        if isinstance(plain, list):
            return [read(each) for each in plain]
        if not isinstance(plain, dict):
            return plain
        match plain.get("$"):
            case None:
                return {key: read(each) for key, each in plain.items()}
            case "shared":
                if built is None:
                    return read(parts[plain["id"]])
                if plain["id"] not in built:
                    built[plain["id"]] = read(parts[plain["id"]])
                return built[plain["id"]]
            case "int":
                return int(plain["hex"], 16)
            case "float":
                return float(plain["text"])
            case "bytes":
                return base64.b64decode(read(plain["base64"]))
            case "attachment":
                return read_attachment(plain | {"base64": read(plain["base64"])})
            case "dict":
                return dict(read(plain["items"]))
            case "record":
                known = {name: read(plain[name]) for name in StoredRecord._fields if name in plain}
                return restore_record(plain["class"], StoredRecord(**known), classes)
            case "zoned":
                return datetime.fromisoformat(plain["time"]).astimezone(ZoneInfo(plain["zone"]))
            case "enum" | "scalar":
                value = read(plain["value"])
                written = read(plain["written"]) if "written" in plain else value
                return restore_scalar(classes.find(plain["class"]), value, written)
            case "kept" if kept is not None:
                return kept[plain["index"]]
            case "lost" if "file" in plain and (table := from_file(*read(plain["file"]))) is not None:
                return table
            case "lost" if "rows" in plain:
                rows = Rows.of(read(plain["rows"]), plain["length"])
                rows.stored_hash = plain.get("hash")
                return rows
            case "lost" if "row" in plain:
                return Row(read(plain["row"]))
            case "lost" if "labelled" in plain:
                return Labelled(read(plain["labelled"]))
            case "lost":
                written = read(plain["written"]) if "written" in plain else plain["shown"]  # format 1
                return Lost(written, read(plain["fields"]))
            case tag:
                return _COLLECTIONS[tag](read(plain["items"]))

    return read(stored)


def holds_lost(value: Any, *, or_reading: bool = True) -> bool:
    """Whether it holds a stand-in. A `Reading` is one only to a tool that would have got the original."""
    (finder := _LostFinder((Lost, Reading) if or_reading else (Lost,))).encode(value)
    return finder.found
