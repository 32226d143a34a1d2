"""Asking a batch's questions that have not finished, and writing their results."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from typing import Any, Unpack

from fanjoin import JournalError, Kernel, Result, RunBusy, RunError
from fanjoin.cli.batch.progress import BatchProgress
from fanjoin.cli.batch.results import ResultsFile
from fanjoin.cli.batch.turns import Turn
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BUSY, JOURNAL_FAILED, NOT_FINISHED, PAUSED
from fanjoin.dispatch.concurrency import Notifier
from fanjoin.kernel.options import RunOptions
from fanjoin.kernel.values.previews import shorten

_MOST_REASONS_TOLD, _REASON_CHARS = 5, 500


class BatchDriver:
    """A turn is asked once the turn before it has finished, and is skipped if that does not."""

    def __init__(self, turns: list[Turn], file: ResultsFile, name: str) -> None:
        self._file, self._name = file, name
        done = file.finished
        self.progress = BatchProgress(len(turns), sum(turn.id in done for turn in turns))
        self.ready = deque(
            turn for turn in turns if turn.id not in done and (turn.before is None or turn.before.id in done)
        )
        self.paused_run: str | None = None
        self._codes: set[int] = set()
        self._running: dict[int, Turn] = {}
        self._ended = Notifier()
        self._reasons: set[str | None] = set()

    @property
    def exit_code(self) -> int:
        """That of the gravest ending."""
        return next((code for code in (JOURNAL_FAILED, BUSY, NOT_FINISHED, PAUSED) if code in self._codes), 0)

    async def run(self, kernel: Kernel, **options: Unpack[RunOptions]) -> None:
        async with self.progress.shown(), aclosing(self._items()) as items:
            batch, results = kernel.run_many(items, **options), None
            try:
                async with batch as results:
                    async for index, result in results:
                        self._record(self._running.pop(index), result)
            except asyncio.CancelledError:
                if results is not None:
                    async for index, result in results:  # those that ended just before Ctrl-C
                        self._record(self._running.pop(index), result)
                raise

    async def _items(self) -> AsyncGenerator[dict[str, Any], None]:
        for index in count():
            while self._running and not self.ready:  # a follow-up may yet become ready
                await self._ended.wait()
            if not self.ready:
                return
            turn = self._running[index] = self.ready.popleft()
            history = self._file.history(turn.before)
            yield {"question": turn.question.text, "history": history, "run_id": f"{self._name}-{turn.id}"}

    def _record(self, turn: Turn, result: Result) -> None:
        self._file.add(turn, result)
        self.progress.counts[result.status] += 1
        if result.status != "finished":
            self._report(turn, result)
        after = turn.after
        while after and after.id not in self._file.finished:
            if result.status == "finished":
                self.ready.appendleft(after)
                break
            self.progress.counts["skipped"] += 1
            after = after.after
        self._ended.notify_all()

    def _report(self, turn: Turn, result: Result) -> None:
        self._codes.add(_exit_code(result))
        if result.status == "paused":
            self.paused_run = self.paused_run or result.run_id
        if result.reason not in self._reasons and len(self._reasons) < _MOST_REASONS_TOLD:
            self._reasons.add(result.reason)  # a wrong key should not take an hour to find out
            question, reason = shorten(turn.question.text, 60), shorten(result.reason or "", _REASON_CHARS)
            display.tell(f"{question!r} {result.status}: {reason}")


def _exit_code(result: Result) -> int:
    try:
        result.raise_for_status()
    except RunError as error:
        if isinstance(error.__cause__, JournalError):
            return BUSY if isinstance(error.__cause__, RunBusy) else JOURNAL_FAILED
    return PAUSED if result.status == "paused" else NOT_FINISHED
