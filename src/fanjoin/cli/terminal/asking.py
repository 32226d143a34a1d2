"""Asking at the terminal whether a call may run."""

import asyncio
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from fanjoin.kernel.pausing.approvals import Decision, Edit
from fanjoin.kernel.records import Pending
from fanjoin.kernel.values.convert import to_json

IN_DOUBT = "IN DOUBT: it was started, and may have taken effect"
_HOW_TO_EDIT = 'Type e NAME = VALUE, with the value in JSON: e amount = 200, or e to = "Ann"'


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

    The kernel denies a call if an approver's edit is bad, whereas a resume leaves it pending. So an edit
    is kept here until the run pauses, and a mistyped one can be corrected.

    Args:
        suspended: Takes the live display off the screen for the length of a block.
    """

    def __init__(self, suspended: Callable[[], AbstractContextManager[None]]) -> None:
        self._suspended = suspended
        self._turn = asyncio.Lock()
        self._answers: dict[str, Decision | Edit | None] = {}
        """By id, until a resume has taken or refused them. `None` is "later"."""
        self._typed: Future[bytes] | None = None
        self._input_ended = False

    async def decide(self, pending: Pending, _context: object = None) -> Decision | None:
        answer = await self._answer(pending)
        return None if isinstance(answer, Mapping) else answer

    async def decide_all(self, calls: Iterable[Pending]) -> dict[str, Decision | Edit]:
        return {each.id: answer for each in calls if (answer := await self._answer(each)) is not None}

    def forget(self, ids: Iterable[str]) -> None:
        """Those calls are asked about again if they are still pending."""
        for id in ids:
            del self._answers[id]

    def unused_edits(self) -> list[str]:
        return [id for id, answer in self._answers.items() if isinstance(answer, Mapping)]

    async def _answer(self, pending: Pending) -> Decision | Edit | None:
        async with self._turn:
            if not (self._input_ended or pending.id in self._answers):
                with self._suspended():
                    try:
                        self._answers[pending.id] = await self._ask(pending)
                    except asyncio.CancelledError:
                        _say("\nThat question is withdrawn.\n")
                        raise
            return self._answers.get(pending.id)

    async def _ask(self, pending: Pending) -> Decision | Edit | None:
        edit: dict[str, Any] = {}
        while True:
            match await self._choose(pending, edit):
                case "yes", _ if edit:
                    _say("It is checked and run once no other task can go on.\n")
                    return edit
                case "yes", _:
                    return True
                case "no", reason:
                    return reason or False
                case "edit", _ if pending.reason == "unknown":
                    _say("It has been started, so it can run again only as it was.\n")
                case "edit", change:
                    name, _, value = change.partition("=")
                    try:
                        edit[name.strip()] = json.loads(value)
                    except ValueError:
                        _say(f"NOT CHANGED. {_HOW_TO_EDIT}\n")
                case _:
                    _say("Your changes are not kept.\n" * bool(edit))
                    return None

    async def _choose(self, pending: Pending, edit: Edit) -> tuple[str, str]:
        """Show the call as a "yes" would run it, and give the choice with the rest of its line."""
        in_doubt = pending.reason == "unknown"
        question = f"Run {pending.tool}{' AGAIN' * in_doubt}{' as edited' * bool(edit)}?"
        _discard_input()
        _say(f"\n{described(replace(pending, args={**pending.args, **edit}))}\n")
        while True:
            _say(f"{question} [y]es, [n]o and any reason, {'[e]dit, ' * (not in_doubt)}[l]ater: ")
            line = await self._read_line()
            if not line.endswith("\n"):
                self._input_ended = True
                _say("\n")
                return "later", ""
            word, _, rest = line.strip().partition(" ")
            match word.lower().rstrip(",:"), rest.strip():
                case "y" | "yes", "":
                    return "yes", ""
                case "n" | "no", reason:
                    return "no", reason
                case "e" | "edit", change:
                    return "edit", change
                case "l" | "later", "":
                    return "later", ""
            _discard_input()  # a "y" that was typed ahead may be meant for an edit that was not understood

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
