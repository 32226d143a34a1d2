"""The files that `view`, `tune` and `compare` read and write."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from fanjoin.kernel.trace.reading import Trace, parse_traces, read_traces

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


def is_source(path: Path, sources: Iterable[str | Path]) -> bool:
    """Whether writing to `path` would overwrite one of the command's inputs."""
    return os.path.exists(path) and any(os.path.exists(each) and path.samefile(each) for each in sources)


def check_target(path: Path, sources: Iterable[str]) -> None:
    """Refuse a path that cannot be written, or that might overwrite a trace, before any work is done."""
    if is_source(path, sources) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        raise ValueError(f"{path} is a name for traces; write the page to a file such as report.html")
    if not os.path.isdir(path.parent):
        raise ValueError(f"cannot write to {path}: there is no folder {path.parent}")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: str | Path, error: OSError) -> ValueError:
    return ValueError(f"cannot write to {path}: {error.strerror}")
