"""Taking a run as far as it goes, for `fanjoin run` and `fanjoin resume`."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

import typer

from fanjoin import Attachment, Kernel, ModelError, Result
from fanjoin.bench.pages.markup import printable
from fanjoin.cli.options import journals, toolkits
from fanjoin.cli.options.agent import Agent
from fanjoin.cli.terminal import asking, display
from fanjoin.cli.terminal.exits import BAD_INPUT, INTERRUPTED, NOT_FINISHED, PAUSED, stop
from fanjoin.kernel.errors import BadDecision
from fanjoin.kernel.kernel import Events
from fanjoin.kernel.pausing.approvals import Decision, Edit
from fanjoin.kernel.replay.stored_runs import as_decisions, read_state


class _Refused(Exception):
    """The kernel's refusal to begin, as the question or a decision does not fit the stored run."""

    def __init__(self, message: str, call_id: str | None = None) -> None:
        super().__init__(message)
        self.call_id = call_id


class RunDriver:
    """One run at the command line: its live display, its approvals and its exit code.

    Given a `question`, it starts the run or continues it. Given `decisions`, it prompts for no others.
    """

    def __init__(
        self,
        agent: Agent,
        run_id: str,
        *,
        question: str | None = None,
        attachments: Sequence[Attachment] = (),
        decisions: Mapping[str, Decision | Edit] | None = None,
    ) -> None:
        self._agent, self._run_id, self._question, self._decisions = agent, run_id, question, decisions or {}
        self._attachments = attachments
        self._screen = display.Screen()
        self._prompt = (
            asking.ApprovalPrompt(self._screen.suspended) if asking.at_terminal() and not decisions else None
        )

    def run(self, *, json: bool) -> None:
        """Work on the run and show how it ended. Exits with an error code unless it finished."""
        display.escape_unencodable()
        journal = None if self._agent.journal is None else journals.choose(self._agent.journal)
        with display.stdout_reserved(), journals.errors_as_exits():
            try:
                opening, notice = self._agent.prepare(journal)
            except (ValueError, toolkits.BadToolkit, ModelError) as error:
                stop(str(error), BAD_INPUT)
            try:
                result = asyncio.run(self._work(opening))
            except (_Refused, toolkits.BadToolkit, ModelError) as error:
                stop(str(error), BAD_INPUT)
            except KeyboardInterrupt:
                self._stop("interrupted", INTERRUPTED)

        if json:
            display.show_json(result.trace)
        else:
            display.show(result, self._screen.waterfall)
            for each in result.pending:
                print(f"\n{asking.described(each)}", flush=True)
        if result.status == "paused":
            self._stop(f"paused: {result.reason}", PAUSED)
        if result.status != "finished":
            self._stop(f"{result.status}: {result.reason}", NOT_FINISHED, can_go_on=result.status == "failed")
        if notice:
            display.tell(notice)

    async def _work(self, opening: AbstractAsyncContextManager[Kernel]) -> Result:
        async with opening as kernel:
            result = await self._follow(kernel, self._decisions)
            return await self._decide_pauses(kernel, self._prompt, result) if self._prompt else result

    async def _decide_pauses(self, kernel: Kernel, prompt: asking.ApprovalPrompt, result: Result) -> Result:
        """The run pauses on an edited call, and on one in doubt, which never reaches the approver."""
        while decisions := await prompt.decide_all(result.pending):
            try:
                result = await self._follow(kernel, decisions)
            except _Refused as refusal:
                if refusal.call_id is None:
                    raise
                display.tell(str(refusal))
                prompt.forget([refusal.call_id])
            else:
                prompt.forget(decisions)
        for id in prompt.unused_edits():
            display.tell(f"the edited call {id!r} was not run, as the run no longer waits for it")
        return result

    def _stream(self, kernel: Kernel, decisions: Mapping[str, Decision | Edit]) -> Events:
        approver = self._prompt.decide if self._prompt else None
        if self._question is not None and not decisions:
            return kernel.stream(
                self._question, attachments=self._attachments, run_id=self._run_id, approver=approver
            )
        approve, deny = as_decisions(decisions)
        return kernel.stream_resume(self._run_id, approve=approve, deny=deny, approver=approver)

    async def _follow(self, kernel: Kernel, decisions: Mapping[str, Decision | Edit]) -> Result:
        try:
            async with self._stream(kernel, decisions) as events:
                return await self._screen.watch(events)
        except BadDecision as error:
            raise _Refused(str(error), error.id) from error
        except ValueError as error:
            if self._screen.waterfall.has_rows or kernel.journal is None:
                raise  # a planner's bug, which deserves its traceback
            if (await read_state(kernel.journal, self._run_id)).needs_context:
                raise _Refused(
                    f"the run {self._run_id!r} had a context, which the command line cannot give: "
                    "resume it from the program that began it"
                ) from error
            raise _Refused(str(error)) from error

    def _stop(self, message: str, code: int, *, can_go_on: bool = True) -> NoReturn:
        if self._agent.journal is not None and can_go_on:
            how = " at a terminal, or with --approve ID, --edit ID=JSON or --deny ID" * (code == PAUSED)
            command = printable(self._agent.resume_command(self._run_id))
            display.tell(message)
            print(f"To go on{how}:\n  {command}", file=sys.stderr)
            raise typer.Exit(code)
        if code == PAUSED:
            message += (
                ". It was not kept: answer at a terminal, or run it with --journal FILE to decide later"
            )
        stop(message, code)
