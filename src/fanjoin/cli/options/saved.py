"""The files that `view` and `tune` read and write."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from fanjoin.bench.traces.reading import Trace, parse_traces, read_traces

STANDARD_INPUT = "-"
HELP = "A .json or .jsonl file, a folder of those, or - for standard input."


def read(sources: Sequence[str]) -> list[Trace]:
    return read_traces(
        each
        for source in sources
        for each in (
            parse_traces(sys.stdin.buffer.read(), "standard input") if source == STANDARD_INPUT else [source]
        )
    )


def check_target(path: Path, sources: Iterable[str]) -> None:
    """Before any work is done. A slip of the hand must not cost a trace."""
    is_source = os.path.exists(path) and any(os.path.exists(each) and path.samefile(each) for each in sources)
    if is_source or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        raise ValueError(f"{path} is a name for traces; write the page to a file such as report.html")
    if not os.path.isdir(path.parent):
        raise ValueError(f"cannot write to {path}: there is no folder {path.parent}")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write to {path}: {error.strerror}") from None
