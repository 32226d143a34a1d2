"""Asking at the terminal whether a call may run."""

import asyncio
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import Any

from fanjoin.kernel.pausing.approvals import Decision
from fanjoin.kernel.records import Pending
from fanjoin.kernel.values.convert import to_json

IN_DOUBT = "IN DOUBT: it was started, and may have taken effect"


def at_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def described(pending: Pending) -> str:
    state = IN_DOUBT if pending.reason == "unknown" else "needs approval"
    return call_text(f"{pending.tool} ({pending.id}) {state}", pending.args)


def call_text(heading: str, args: Mapping[str, Any]) -> str:
    """A call with its arguments in full, escaped so that no value can fake a line or hide any text."""
    lines = [heading]
    for name, value in args.items():
        first, *rest = json.dumps(to_json(value), indent=2, ensure_ascii=False).split("\n")
        lines += [f"  {name} = {first}", *(f"  {line}" for line in rest)]
    return "\n".join(
        "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines
    )


class ApprovalPrompt:
    """The terminal's prompt for approvals. It asks about one call at a time, while the run goes on.

    Args:
        aside: Takes the live display off the screen for the length of a block.
    """

    def __init__(self, suspended: Callable[[], AbstractContextManager[None]]) -> None:
        self._suspended = suspended
        self._turn = asyncio.Lock()
        self._deferred: set[str] = set()
        self._typed: Future[bytes] | None = None
        self._input_ended = False

    async def decide(self, pending: Pending, _context: object = None) -> Decision | None:
        async with self._turn:
            if self._input_ended or pending.id in self._deferred:
                return None
            with self._suspended():
                try:
                    decision = await self._ask(pending)
                except asyncio.CancelledError:
                    _say("\nThat question is withdrawn.\n")
                    raise
            if decision is None:
                self._deferred.add(pending.id)
            return decision

    async def decide_all(self, calls: Iterable[Pending]) -> dict[str, Decision]:
        return {each.id: decision for each in calls if (decision := await self.decide(each)) is not None}

    async def _ask(self, pending: Pending) -> Decision | None:
        question = f"Run {pending.tool}{' AGAIN' * (pending.reason == 'unknown')}?"
        _discard_input()
        _say(f"\n{described(pending)}\n")
        while True:
            _say(f"{question} [y]es, [n]o and any reason, [l]ater: ")
            line = await self._read_line()
            if not line.endswith("\n"):
                self._input_ended = True
                _say("\n")
                return None
            word, _, rest = line.strip().partition(" ")
            match word.lower().rstrip(",:"), rest.strip():
                case "y" | "yes", "":
                    return True
                case "n" | "no", reason:
                    return reason or False
                case "l" | "later", "":
                    return None

    async def _read_line(self) -> str:
        """Read a line in a daemon thread. A read whose question was withdrawn serves the next question."""
        if self._typed is None or self._typed.done():
            self._typed = Future()
            self._typed.set_running_or_notify_cancel()
            threading.Thread(target=_read_into, args=[self._typed], daemon=True).start()
        return (await asyncio.wrap_future(self._typed)).decode(errors="replace")


def _read_into(typed: Future[bytes]) -> None:
    try:
        typed.set_result(os.read(0, 4096))
    except OSError:  # the terminal is gone
        typed.set_result(b"")


def _discard_input() -> None:
    """Drop what was typed before the call was shown, so that it cannot count as an answer."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        with suppress(termios.error):  # the terminal is gone, as reading will find
            termios.tcflush(0, termios.TCIFLUSH)


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
