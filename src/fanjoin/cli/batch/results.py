"""The file of results, which is also the record of how far a batch has got.

Lines are only ever added, so a kill can spoil none but the last. A question's last line counts.
"""

import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from fanjoin import Message, Result
from fanjoin.cli.batch.turns import Turn
from fanjoin.cli.options import saved
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, BUSY, stop
from fanjoin.kernel.conversation.reading import History
from fanjoin.kernel.values.convert import to_json, to_text

Line = dict[str, Any]


class ResultsFile:
    """It holds in memory only where each question's last line is, and which have finished."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.offsets: dict[str, int] = {}
        self.finished: set[str] = set()
        self._name = ""

    def load(self) -> None:
        """Read what is there, and mend a last line that was cut short."""
        self._file.seek(offset := 0)
        for number, text in enumerate(self._file, 1):
            if (line := _parse(text)) is not None:
                self._note(line, offset)
                self._name = self._name or line["run_id"].partition("-")[0]
                if not text.endswith(b"\n"):
                    self._file.write(b"\n")
            elif not text.endswith(b"\n") and (self.offsets or b'{"id": "'.startswith(text[:8])):
                self._file.truncate(offset)
                display.tell(f"dropped the half-written last line of {self.path}")
            elif text.strip():
                advice = "mend or delete that line" if self.offsets else "give another --out"
                stop(f"{self.path}, line {number}: this is not a result of a batch; {advice}", BAD_INPUT)
            offset += len(text)
        self._file.flush()

    def batch_name(self, *, is_new: bool, has_journal: bool) -> str:
        """The start of its runs' ids, by which a journal finds those that were under way.

        They may be under way before there is any result, so it is also kept in a file of its own.
        """
        kept = self.path.with_name(f"{self.path.name}.batch")
        if is_new:
            kept.unlink(missing_ok=True)
        if not kept.exists():
            name = self._name or secrets.token_hex(6)
        elif has_journal:
            name = self._name or kept.read_text("ascii", "ignore").strip() or secrets.token_hex(6)
        else:
            stop(
                f"{self.path} was begun with --journal: give it again, or delete {kept} "
                "to ask the unfinished questions afresh",
                BAD_INPUT,
            )
        if has_journal and not (kept.exists() and kept.stat().st_size):
            kept.write_text(f"{name}\n", "ascii", "ignore")
        return name

    def add(self, turn: Turn, result: Result) -> None:
        line = {
            "id": turn.id,
            "index": turn.index,
            "question": turn.question.text,
            "expected": turn.question.answer,
            "status": result.status,
            "answer": to_json(result.answer),
            "partial": to_json(result.partial),
            "reason": result.reason,
            "pending": [to_json(each) for each in result.pending],
            "run_id": result.run_id,
            "seconds": round(result.seconds, 3),
            "usage": to_json(result.usage),
        }
        if turn.after and result.status == "finished":
            line["messages"] = to_json([asdict(each) for each in result.messages])
        last = self._last(turn)
        if any(last.get(name) != line[name] for name in ("status", "partial", "reason", "pending")):
            offset = self._file.seek(0, os.SEEK_END)
            try:
                self._file.write(f"{json.dumps(line)}\n".encode())
                self._file.flush()
            except OSError as error:
                raise CannotWrite(saved.cannot_write(self.path, error)) from None
            self._note(line, offset)

    def history(self, turn: Turn | None) -> History:
        """The conversation up to the end of this turn, which has finished."""
        if turn is None:
            return []
        line = self._last(turn)
        return line.get("messages") or [  # it has none if its follow-up was added later
            *self.history(turn.before),
            Message("user", turn.question.text),
            Message("assistant", to_text(line.get("answer"))),
        ]

    def _last(self, turn: Turn) -> Line:
        if turn.id not in self.offsets:
            return {}
        self._file.seek(self.offsets[turn.id])
        return _parse(self._file.readline()) or {}

    def _note(self, line: Line, offset: int) -> None:
        if line["id"] not in self.finished:
            self.offsets[line["id"]] = offset
        if line["status"] == "finished":
            self.finished.add(line["id"])


class CannotWrite(Exception):
    """A failure to store a result. Its message is written for the user."""


@contextmanager
def opened(path: Path, *, has_journal: bool) -> Iterator[tuple[ResultsFile, str]]:
    """Give the file, locked against other batches, and its batch's name."""
    file = None
    try:
        try:
            is_new = not path.exists()
            if str(path) == "-" or not (is_new or path.is_file()):
                stop(f"--out must be a file that can be read back, and {path} is not", BAD_INPUT)
            _lock(file := path.open("a+b"))
            (results := ResultsFile(path, file)).load()
            name = results.batch_name(is_new=is_new, has_journal=has_journal)
        except BlockingIOError:
            stop(f"another batch is writing to {path}", BUSY)
        except OSError as error:
            stop(str(saved.cannot_write(error.filename or path, error)), BAD_INPUT)
        yield results, name
    finally:
        if file is not None:
            with suppress(OSError):  # it repeats a write that failed, which has been reported
                file.close()


def _lock(file: BinaryIO) -> None:
    """The system lets go of the lock when the process dies."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _parse(text: bytes) -> Line | None:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"id": str(), "status": str(), "run_id": str()} as line:
                return dict(line)
    return None
