"""Frames and arrays as files, so that a tool gets the same frame after a resume.

The formats are Arrow's and numpy's, which hold data and no code. A library is imported only for a file of
its own.
"""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from typing import Any, NamedTuple


class _Format(NamedTuple):
    """How one class is written to a file, and read from it."""

    write: Callable[[Any, BytesIO], object]
    read: Callable[[BytesIO], Any]


def to_file(table: object) -> tuple[str, bytes] | None:
    """The name of its class, and the file. `None` unless the file would give an equal table back."""
    kind = f"{type(table).__module__.partition('.')[0]}.{type(table).__name__}"
    with suppress(Exception):  # the class has no format, or the format has no form for some cell
        _FORMATS[kind].write(table, file := BytesIO())
        return kind, file.getvalue()
    return None


def from_file(kind: str, data: bytes) -> Any:
    """`None` if it cannot be read here, as where its library is not installed."""
    with suppress(Exception):
        return _FORMATS[kind].read(BytesIO(data))
    return None


def _write_arrow(table: Any, file: BytesIO) -> None:
    with import_module("pyarrow.ipc").new_file(file, table.schema) as writer:
        writer.write_table(table)


def _read_arrow(file: BytesIO) -> Any:
    return import_module("pyarrow.ipc").open_file(file).read_all()


def _write_frame(frame: Any, file: BytesIO) -> None:
    if len(set(map(type, frame.columns))) > 1:
        raise ValueError("its labels would all come back as text")
    table = import_module("pyarrow").Table.from_pandas(frame, nthreads=1)
    if any(each.type.num_fields for each in table.schema):
        raise ValueError("its lists would come back as arrays")
    _write_arrow(table, file)
    if not _read_frame(BytesIO(file.getvalue())).equals(frame):
        raise ValueError("it would come back changed")


def _read_frame(file: BytesIO) -> Any:
    table = _read_arrow(file)
    frame = table.to_pandas(use_threads=False).copy()  # or its columns would be read-only
    # From pandas 3, a column of objects that are all text comes back with a type for text.
    kinds = zip(frame.columns, table.schema.pandas_metadata["columns"], strict=False)
    return frame.astype({label: object for label, kind in kinds if kind["numpy_type"] == "object"})


def _read_series(file: BytesIO) -> Any:
    series = _read_frame(file).iloc[:, 0]
    return series.rename(None) if series.name == 0 else series


_FORMATS = {
    "numpy.ndarray": _Format(
        lambda array, file: import_module("numpy").save(file, array, allow_pickle=False),
        lambda file: import_module("numpy").load(file, allow_pickle=False),
    ),
    "pandas.DataFrame": _Format(_write_frame, _read_frame),
    "pandas.Series": _Format(lambda series, file: _write_frame(series.to_frame(), file), _read_series),
    "polars.DataFrame": _Format(
        lambda frame, file: frame.write_ipc(file), lambda file: import_module("polars").read_ipc(file)
    ),
    "pyarrow.Table": _Format(_write_arrow, _read_arrow),
}
