"""The JSON file of a recording. Every change is merged into what is on disk, which it replaces at once."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fanjoin.adapters.recorded.replies import read_reply
from fanjoin.adapters.recorded.requests import key_of
from fanjoin.kernel.errors import list_faults, validation_faults

_VERSION = 1
_EMPTY = f'{{"version": {_VERSION}, "exchanges": []}}'


@dataclass(frozen=True)
class Exchange:
    """A request, and one model's replies to it in the order in which they were asked for. All are JSON."""

    model: str
    request: dict[str, Any]
    replies: list[dict[str, Any]]

    @cached_property
    def text(self) -> str:
        return _indented({"model": self.model, "request": self.request, "replies": self.replies}, 2)


class RecordingFile:
    """A recording, as it was when it was last read or written.

    Its I/O blocks, so that a reply can be saved while its call is being cancelled.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.models: dict[str, dict[str, Any]] = {}
        """The settings of each, by its name."""
        self.exchanges: dict[str, dict[str, Exchange]] = {}
        """By the request's key, then by the model's name."""
        self._target = path.resolve()
        self._content = b""
        self._read()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Read what others have recorded meanwhile, and save at the end of the block."""
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self._target.parent):
            self._read()
            yield
            self._write()

    def _read(self) -> None:
        content = self._target.read_bytes() if self._target.exists() else b""
        if content == self._content:
            return
        place = ""
        try:
            stored = json.loads(content if content.strip() else _EMPTY)
            if stored["version"] != _VERSION:
                raise ValueError(f"its version is {stored['version']!r}, and this fanjoin reads {_VERSION}")
            models = {name: dict(each) for name, each in stored.get("models", {}).items()}
            exchanges: dict[str, dict[str, Exchange]] = {}
            for number, each in enumerate(stored["exchanges"], 1):
                place = f"in exchange {number}, "
                for reply in each["replies"]:
                    read_reply(reply)
                alike = exchanges.setdefault(key_of(each["request"]), {})
                # Merging two branches may leave a request in the file twice.
                earlier = alike[each["model"]].replies if each["model"] in alike else []
                alike[each["model"]] = Exchange(each["model"], each["request"], [*earlier, *each["replies"]])
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"{self.path} cannot be read as a recording: {place}{_problem(error)}") from None
        self.models, self.exchanges, self._content = models, exchanges, content

    def _write(self) -> None:
        """In an order that does not depend on timing, so that recording again changes few lines."""
        exchanges = ",\n    ".join(
            alike[name].text for _, alike in sorted(self.exchanges.items()) for name in sorted(alike)
        )
        text = (
            f'{{\n  "version": {_VERSION},\n  "models": {_indented(dict(sorted(self.models.items())), 1)},\n'
            f'  "exchanges": [\n    {exchanges}\n  ]\n}}\n'
        )
        content = text.encode(errors="backslashreplace")  # which is also JSON's escape for a lone surrogate
        unfinished = self._target.with_name(f".{self._target.name}.{os.getpid()}")
        try:
            unfinished.write_bytes(content)
            unfinished.replace(self._target)
        finally:
            unfinished.unlink(missing_ok=True)
        self._content = content


def _indented(value: Any, depth: int) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2).replace("\n", "\n" + "  " * depth)


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return list_faults(validation_faults(error))
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return str(error) if isinstance(error, ValueError) else f"a value is of the wrong kind ({error})"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against other processes, except on Windows. The file cannot hold the lock, as it is replaced."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
