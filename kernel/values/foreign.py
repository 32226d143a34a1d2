"""Other libraries' tables, arrays, rows and numbers, read as lists, dicts and Python's own numbers.

A task's value stays as its tool gave it, since the next tool may want just that. Whatever looks into a value
asks `native` for its reading. A library is known by the names of its classes, so none is imported. A table
is read a slice at a time, so that a huge one costs no more than the part that is looked at.
"""

import array
import sys
from collections import UserString, deque
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence
from dataclasses import is_dataclass
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from numbers import Integral, Rational, Real
from operator import methodcaller
from typing import Any

MAX_CELLS = 400_000
"""A table with more is never read whole. Where it is written out or stored, its first rows stand for it."""

_MOST_CELLS_COMPARED = 20_000
_CELLS_IN_A_HEAD = 3000
_CELLS_IN_A_SLICE = 5000
_MOST_LABELS = 1000
_ITEMS_SAMPLED = 100
_PARTS_SAMPLED = 1000
_OWN = frozenset({str, int, float, bool, type(None), list, dict, tuple, bytes})


class Reading:
    """What a table, an array or a row is read as. After a resume it stands in for the original."""


class Labelled(Reading, dict[Any, Any]):
    """The values of a series by their labels."""


class Row(Reading, dict[Any, Any]):
    """A database's row. It can also be indexed by position and unpacked, as the original can."""


class NotKept(LookupError):
    """The error of reading further in a huge table than a journal has stored."""

    def __init__(self) -> None:
        super().__init__("only its first rows were kept while the run was stopped; fetch it again")


@Sequence.register  # as a subclass, it would slow down each isinstance test for it
class Rows(Reading):
    """The items of a table or an array. `read(start, stop)` gives some of them."""

    source: object = None
    """The table itself."""
    stored_hash: str | None = None
    """What a journal has for it, if it stands in for a long table."""

    def __init__(self, length: int, read: Callable[[int, int], list[Any]]) -> None:
        self._length, self._read = length, read

    @classmethod
    def of(cls, items: Sequence[Any], length: int | None = None) -> "Rows":
        """With a `length`, the items are only the first of so many."""
        return cls(len(items) if length is None else length, partial(_read_sequence, items))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        places = range(self._length)[key]
        if isinstance(places, int):
            return self._read(places, places + 1)[0]
        if not places or places.step == 1:
            return self._read(places.start, places.stop) if places else []
        first, last = sorted((places[0], places[-1]))
        if (last - first) * self.width > MAX_CELLS:
            return [self[place] for place in places]
        return self._read(first, last + 1)[:: places.step]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.slices())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Rows) and len(self) == len(other) and self[:] == other[:]

    def __repr__(self) -> str:
        return f"<{self._length:,} rows>" if self.is_huge else repr(self[:])

    @cached_property
    def width(self) -> int:
        """The cells of an item, to judge by the first."""
        return _count_cells(self[0], 0) if self._length else 1

    @property
    def cells(self) -> int:
        return self._length * self.width

    @property
    def is_long(self) -> bool:
        """Whether it is compared by its hash, and not cell by cell."""
        return self.cells > _MOST_CELLS_COMPARED

    @property
    def is_huge(self) -> bool:
        return self.cells > MAX_CELLS

    def head(self) -> list[Any]:
        """The first items, which stand for a table where all would be too many."""
        return list(self[: max(_CELLS_IN_A_HEAD // self.width, 1)])

    def slices(self) -> Iterator[list[Any]]:
        step = max(_CELLS_IN_A_SLICE // self.width, 1)
        return (self[start : start + step] for start in range(0, self._length, step))


def native(value: Any) -> Any:
    """A `Reading` of `value`, or the number, date or `None` that it is. Any other value is given as it is."""
    kind: type = type(value)
    if kind in _OWN or (read := _reader_of(kind)) is None:
        return value
    try:
        reading = read(value)
    except Exception:  # it only looks like what the reader knows
        return value
    if isinstance(reading, Rows):
        reading.source = value
    return reading


def table_cells(value: Any) -> int | None:
    """`None` unless it is a table or an array."""
    return rows.cells if isinstance(rows := native(value), Rows) else None


def is_table(value: Any) -> bool:
    return isinstance(native(value), Rows)


def is_row(value: Any) -> bool:
    return isinstance(native(value), Row)


def all_native(value: Any) -> Any:
    """`native` at any depth, with tables as lists. A huge one is left as it is."""
    if isinstance(read := native(value), Rows):
        return value if read.is_huge else list(map(all_native, read))
    if type(read) in (dict, Row, Labelled):
        return {key: all_native(each) for key, each in read.items()}
    return type(read)(map(all_native, read)) if type(read) in (list, tuple) else read


def holds_foreign(value: Any) -> bool:
    """To judge by its first items, since a large value must not be gone through for every call."""
    found = [value]
    for each in islice(found, _PARTS_SAMPLED):
        if (kind := type(each)) is dict:
            found += islice(each.values(), _ITEMS_SAMPLED)
        elif kind is list or kind is tuple:
            found += each[:3]
        elif kind not in _OWN and is_foreign(each):
            return True
    return False


def is_foreign(value: object) -> bool:
    kind: type = type(value)
    return kind not in _OWN and (_reader_of(kind) is not None or isinstance(value, Reading))


@lru_cache(maxsize=512)
def _reader_of(kind: type) -> Callable[[Any], Any] | None:
    for base in kind.__mro__:
        if read := _READERS.get(f"{str(base.__module__).partition('.')[0]}.{base.__name__}"):
            return read
    if issubclass(kind, _READ_AS_THEY_ARE) or is_dataclass(kind):
        return None
    if hasattr(kind, "tolist") and hasattr(kind, "ndim"):  # numpy's, and those that imitate them
        return _array
    if hasattr(kind, "_mapping") and hasattr(kind, "_fields"):  # as SQLAlchemy's rows have
        return lambda row: _row(row._fields, row)
    if issubclass(kind, MappingView):
        return lambda view: Rows(len(view), lambda start, stop: list(islice(view, start, stop)))
    if issubclass(kind, Sequence | array.array):
        return Rows.of
    return next((read for base, read in _NUMBERS if issubclass(kind, base)), None)


def _count_cells(value: Any, depth: int) -> int:
    if isinstance(value := native(value), Rows):
        return max(value.cells, 1)
    if depth < 3 and isinstance(value, dict | list | tuple) and value:
        parts = value.values() if isinstance(value, dict) else value
        sample = [_count_cells(each, depth + 1) for each in islice(parts, _ITEMS_SAMPLED)]
        return len(value) * sum(sample) // len(sample)
    return 1


def _read_sequence(items: Sequence[Any], start: int, stop: int) -> list[Any]:
    if stop > len(items):
        raise NotKept
    return [items[place] for place in range(start, stop)]


def _cell(value: Any) -> Any:
    """Each library has marks of its own for a missing value. All of them are read as `None`."""
    if type(value) not in _OWN and not isinstance(read := native(value), Reading):
        value = read
    return None if type(value) is float and value != value else value


def _names(labels: Iterable[Any]) -> list[Any]:
    """A different key for each column, or one would hide another."""
    names: dict[Any, None] = {}
    for label in labels:
        if isinstance(label, tuple):
            label = "_".join(str(_label(part)) for part in label if part != "")
        name = label = _label(label)
        number = 1
        while name in names:
            name = f"{label}_{(number := number + 1)}"
        names[name] = None
    return list(names)


def _label(label: Any) -> Any:
    """A model is shown a date as text, so that is what it looks one up by."""
    if isinstance(label := _cell(label), str | int | float):
        return label
    return label.isoformat() if hasattr(label, "isoformat") else "null" if label is None else str(label)


def _table(length: int, labels: Iterable[Any], columns: Callable[[int, int], Iterable[list[Any]]]) -> Rows:
    names = _names(labels)

    def read(start: int, stop: int) -> list[Any]:
        rows = zip(*columns(start, stop), strict=True) if names else [()] * (stop - start)
        return [dict(zip(names, row, strict=True)) for row in rows]

    return Rows(length, read)


def _row(names: Iterable[str], values: Iterable[Any]) -> Row:
    return Row(zip(_names(names), values, strict=True))


# numpy


def _array(value: Any) -> Any:
    if value.ndim == 0:
        return value.tolist() if _is_exact(value) else _numpy_scalar(value[()])
    return Rows(len(value), lambda start, stop: _items(value[start:stop]))


def _items(part: Any) -> list[Any]:
    if part.ndim > 1 and _is_exact(part) and len(part[0].reshape(-1)) <= _CELLS_IN_A_SLICE:
        return list(map(_cells_within, part.tolist()))
    if part.ndim > 1:
        return list(part)
    return list(map(_cell, part.tolist() if _is_exact(part) else part))


def _cells_within(value: Any) -> Any:
    return list(map(_cells_within, value)) if type(value) is list else _cell(value)


def _is_exact(value: Any) -> bool:
    """Whether `tolist` will do. It makes integers of times, and 0.10000000149 of a short float's 0.1."""
    dtype = getattr(value, "dtype", None)
    kind = getattr(dtype, "kind", "")
    return kind not in ("M", "m", "V") and not (kind == "f" and getattr(dtype, "itemsize", 8) != 8)


def _numpy_scalar(value: Any) -> Any:
    match value.dtype.kind:
        case "f":
            return float(str(value))
        case "M" | "m" if value.dtype.name.endswith(("[ns]", "[ps]", "[fs]", "[as]")):
            return value.astype(f"{value.dtype.kind}8[us]").item()
        case "V" if value.dtype.names:
            return _row(value.dtype.names, map(_cell, value))
    return value.item()


# pandas


def _index_names(index: Any) -> list[Any]:
    """No names if it only numbers the rows, as it still does once some are filtered out."""
    if index.names == [None] and index.dtype.kind in "iu":
        return []
    several = index.nlevels > 1
    return [
        name if name is not None else f"level_{level}" if several else "index"
        for level, name in enumerate(index.names)
    ]


def _pandas_table(table: Any, labels: Iterable[Any]) -> Rows:
    index_names = _index_names(table.index)

    def columns(start: int, stop: int) -> Iterator[list[Any]]:
        part = table.iloc[start:stop]
        yield from (_column(part.index.get_level_values(level)) for level in range(len(index_names)))
        yield from [_column(part)] if part.ndim == 1 else (_column(each) for _, each in part.items())

    return _table(len(table), [*index_names, *labels], columns)


def _column(column: Any) -> list[Any]:
    return list(map(_cell, column.tolist() if _is_exact(column) else column.array))


def _pandas_series(series: Any) -> Any:
    """A list; or, with labels, a dict. If those are many, repeated or of several levels, it is a table."""
    index = series.index
    if not _index_names(index):
        return Rows(len(series), lambda start, stop: _column(series.iloc[start:stop]))
    if len(index) <= _MOST_LABELS and index.nlevels == 1 and index.is_unique:
        return Labelled(zip(_names(index), _column(series), strict=True))
    return _pandas_table(series, ["value" if series.name is None else series.name])


# polars and pyarrow


def _arrow_column(method: str, column: Any) -> Rows:
    def read(start: int, stop: int) -> list[Any]:
        items = getattr(column.slice(start, stop - start), method)()
        if str(getattr(column, "dtype", None) or column.type) in ("Float32", "float"):
            items = [each and _shortest(each) for each in items]
        return list(map(_cells_within, items))

    return Rows(len(column), read)


def _shortest(number: float) -> float:
    """A 32-bit float with the fewest digits that tell it from its neighbours: 0.1, not 0.10000000149."""
    rounded = (float(f"{number:.{digits}g}") for digits in range(6, 10))
    return next((each for each in rounded if array.array("f", [each])[0] == number), number)


def _arrow_table(labels: Iterable[str], columns: Sequence[Any], length: int) -> Rows:
    return _table(length, labels, lambda start, stop: [native(each)[start:stop] for each in columns])


_READ_AS_THEY_ARE = (
    Reading,
    Enum,
    str,
    bytes,
    bytearray,
    int,
    float,
    Fraction,
    list,
    tuple,
    deque,
    UserString,
)
_NUMBERS: list[tuple[type, Callable[[Any], Any]]] = [
    (Integral, int),
    (Rational, lambda number: Fraction(int(number.numerator), int(number.denominator))),
    (Real, float),
]
_READERS: dict[str, Callable[[Any], Any]] = {
    "builtins.memoryview": bytes,
    "builtins.range": lambda numbers: numbers if numbers[sys.maxsize :] else Rows.of(numbers),
    "numpy.generic": _numpy_scalar,
    "numpy.matrix": lambda matrix: _array(matrix.A),  # whose rows would be matrices, for ever
    "pandas.DataFrame": lambda frame: _pandas_table(frame, frame.columns),
    "pandas.Series": _pandas_series,
    "pandas.Timestamp": methodcaller("to_pydatetime", warn=False),
    "pandas.Timedelta": methodcaller("to_pytimedelta"),
    **dict.fromkeys(("pandas.NaTType", "pandas.NAType"), lambda _: None),
    **dict.fromkeys(("pandas.Period", "pandas.Interval"), str),
    "polars.DataFrame": lambda frame: _arrow_table(frame.columns, frame.get_columns(), len(frame)),
    "polars.Series": partial(_arrow_column, "to_list"),
    **dict.fromkeys(
        ("pyarrow.Table", "pyarrow.RecordBatch"),
        lambda table: _arrow_table(table.column_names, table.columns, len(table)),
    ),
    **dict.fromkeys(("pyarrow.Array", "pyarrow.ChunkedArray"), partial(_arrow_column, "to_pylist")),
    "pyarrow.Scalar": lambda scalar: native(scalar.as_py()),
    **dict.fromkeys(("sqlite3.Row", "asyncpg.Record"), lambda row: _row(row.keys(), row)),
}
