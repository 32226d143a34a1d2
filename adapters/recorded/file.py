"""The JSON file of a recording. Each change is merged into what is on disk, so that others can share it."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from fanjoin.adapters.recorded.replies import Reply, reply_json
from fanjoin.adapters.recorded.requests import key_of
from fanjoin.kernel.errors import list_faults, validation_faults
from fanjoin.kernel.models.price import Price


@dataclass(frozen=True)
class Settings:
    """What budgets and results need to know of the model that was recorded."""

    name: str = "recorded"
    provider: str = "unknown"
    max_tokens: int | None = None
    price: Price | None = None


@dataclass
class Exchange:
    """A request, and its replies in the order in which they were asked for."""

    request: dict[str, Any]
    replies: list[Reply]


@dataclass
class _Content:
    version: Literal[1]
    exchanges: list[Exchange]
    model: Settings = field(default_factory=Settings)


class RecordingFile:
    """Its I/O blocks, so that a reply can be saved while its call is being cancelled."""

    def __init__(self, path: Path) -> None:
        self.path, self._target, self._bytes = path, path.resolve(), b""
        self.settings = Settings()
        self.exchanges: dict[str, Exchange] = {}
        """By the keys of their requests."""
        self.read()

    def read(self) -> None:
        found = self._target.read_bytes() if self._target.exists() else b""
        if found == self._bytes:
            return
        try:
            content = TypeAdapter(_Content).validate_python(json.loads(found))
            self.exchanges = {key_of(each.request): each for each in content.exchanges}
        except (ValueError, TypeError) as error:
            problem = list_faults(validation_faults(error)) if isinstance(error, ValidationError) else error
            raise ValueError(f"{self.path} cannot be read as a recording: {problem}") from None
        self.settings, self._bytes = content.model, found

    def save(self, exchange: Exchange, settings: Settings) -> None:
        """The order does not depend on timing, so that recording again changes few lines."""
        self._target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self._target.parent):
            self.read()
            self.exchanges[key_of(exchange.request)] = exchange
            exchanges = [each for _, each in sorted(self.exchanges.items()) if each.replies]
            content = {"version": 1, "model": settings, "exchanges": exchanges}
            text = json.dumps(content, ensure_ascii=False, indent=2, default=_fields) + "\n"
            written = text.encode(errors="backslashreplace")  # which is JSON's escape for a lone surrogate
            unfinished = self._target.with_name(f".{self._target.name}.{os.getpid()}")
            unfinished.write_bytes(written)
            unfinished.replace(self._target)
            self._bytes = written


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, Reply):
        return reply_json(record)
    return {name: value for name, value in vars(record).items() if value is not None}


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
