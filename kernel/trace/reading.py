"""Traces as people keep them: in memory, one to a file, many to a file, or in a folder."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from fanjoin.kernel.records import GuessedRead, ModelCall, Pending, Step, Task, Usage
from fanjoin.kernel.trace.recorder import ROOT
from fanjoin.kernel.trace.repeats import with_repeats
from fanjoin.kernel.trace.result import TRACE_VERSION, Result

Source = Result | Mapping[str, Any] | str | os.PathLike[str]
"""A result, its `trace`, or the path of a file or folder."""

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NOT_BLANK = re.compile(r"\S")
_LONGEST_RUN = 1e9
_CONFIG = ConfigDict(allow_inf_nan=False, defer_build=True)
_STEPS = TypeAdapter(list[Step], config=_CONFIG)


class Trace(BaseModel):
    """A saved `result.trace`. Fields added in later versions have defaults; unknown ones are ignored."""

    model_config = _CONFIG

    run_id: str
    question: str
    status: str
    answer: Any = None
    partial: Any = None
    reason: str | None = None
    seconds: float = Field(ge=0, le=_LONGEST_RUN)
    queued: NonNegativeFloat = 0
    usage: Usage
    tasks: list[Task]
    model_calls: list[ModelCall]
    pending: list[Pending] = []
    opening: Any = Field(default=None, validation_alias="steps")
    """The run's opening plan, if it had one. That of a nested planner is left out."""
    guesses: list[GuessedRead] = []
    follows: str | None = None
    """The `turn_key` of the turn before this one in its conversation."""

    @field_validator("opening")
    @classmethod
    def _opening_among(cls, steps: Any) -> Any:
        own = (step for step in _STEPS.validate_python(steps) if step.path.rpartition("/")[0] == ROOT)
        return next((step.value for step in own if step.name == "opening"), None)

    @property
    def simulated(self) -> bool:
        return any(call.model == "simulated" for call in self.model_calls)


def read_traces(
    sources: Source | Trace | Iterable[Source | Trace], *, may_be_none: bool = False
) -> list[Trace]:
    """Raises `ValueError`, naming the place and the fault."""
    if isinstance(sources, Result | Mapping | str | os.PathLike | Trace):
        sources = [sources]
    traces: list[Trace] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, str | os.PathLike):
            traces += (trace for path in _files(Path(source)) for trace in _load(path))
        elif isinstance(source, Trace):
            traces.append(source)
        else:
            traces.append(_checked(source.trace if isinstance(source, Result) else source, f"item {number}"))
    if not (traces or may_be_none):
        raise ValueError("there are no traces")
    return traces


def parse_traces(data: bytes, name: str) -> list[Trace]:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not a trace: it is not text in UTF-8 or UTF-16") from None
    traces = []
    for place, value in _values(text, name):
        if isinstance(value, list):
            traces += [_checked(each, f"{place}, item {number}") for number, each in enumerate(value, 1)]
        else:
            traces.append(_checked(value, place))
    if not traces:
        raise ValueError(f"{name} holds no trace")
    return traces


def _files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    found = (each for each in path.glob("[!.]*") if each.suffix.lower() in _SUFFIXES)
    if files := sorted(found):
        return files
    raise ValueError(f"the folder {path} holds no .json or .jsonl file")


def _load(path: Path) -> list[Trace]:
    try:
        return parse_traces(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """One JSON value after another, however they are laid out, each with the place where it starts."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        place = name if line == 1 else f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{place} {_fault(text, found.start(), error)}") from None
        except (RecursionError, ValueError):
            raise ValueError(f"{place} is not a trace: a value in it is too deep or too long") from None
        yield place, value


def _fault(text: str, start: int, error: json.JSONDecodeError) -> str:
    if text.startswith("{'", start):
        return "is a printed Python dict; save a trace with json.dump"
    if text[start] not in "{[":
        return f"is not a trace: it is not JSON, and begins {text[start : start + 30]!r}"
    problem = error.msg.removesuffix(" at")
    return f"is cut short or damaged: {problem} at line {error.lineno}, column {error.colno}"


def _checked(value: Any, place: str) -> Trace:
    version = value.get("version") if isinstance(value, Mapping) and "run_id" in value else None
    if not isinstance(version, int | float):
        raise ValueError(f"{place} is not a trace, as `result.trace` or `fanjoin run --json` gives one")
    if version > TRACE_VERSION:
        raise ValueError(
            f"{place} is a trace of format version {version}, and this fanjoin reads up to "
            f"version {TRACE_VERSION}; upgrade fanjoin"
        )
    try:
        whole = with_repeats(value)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ValueError(f"{place} is a damaged trace: repeats: one names a place that it lacks") from None
    try:
        return Trace.model_validate(whole)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise ValueError(f"{place} is a damaged trace: {field}: {first['msg'].lower()}") from None
