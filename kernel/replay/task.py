"""A task in a resumed run, set against what the journal says of its path."""

from dataclasses import fields
from typing import Any

from fanjoin.kernel.errors import Rejected, TaskEnded
from fanjoin.kernel.journal.entries import ApprovalAsked, TaskEntry
from fanjoin.kernel.journal.index import PathHistory
from fanjoin.kernel.pausing.approvals import ApprovalRequest, denial
from fanjoin.kernel.records import EXPRESSION, IN_DOUBT, Pending, Task, asked_args
from fanjoin.kernel.replay.replay import Replay, is_effect
from fanjoin.kernel.tasks.lifecycle import LiveTask
from fanjoin.kernel.tasks.state import PlanState
from fanjoin.kernel.tools.arguments import Call
from fanjoin.kernel.tools.names import tool_named
from fanjoin.kernel.trace.recorder import Position
from fanjoin.kernel.values.codec import holds_lost
from fanjoin.kernel.values.convert import digest, earlier_digest, to_json, to_text
from fanjoin.kernel.values.digests import digest_arguments
from fanjoin.kernel.values.fingerprint import fingerprint


class ReplayedTask(LiveTask):
    """A task that ends as it is recorded to have ended. If it is not, it goes on from where it had come."""

    _history: PathHistory | None = None
    _called: TaskEntry | None = None
    _asked: Pending | None = None
    """The request for approval that it made before."""
    _has_outcome = _is_in_doubt = _is_orphan = False

    def __init__(self, replay: Replay, plan: PlanState, task: Task, position: Position) -> None:
        super().__init__(plan, task, position)
        self._replay = replay

    def may_yet_run(self) -> bool:
        return self.task.state == "pending" if self._is_in_doubt else super().may_yet_run()

    def confirm_write(self) -> None:
        if not self._is_in_doubt:  # that passed when it first started, and has been approved to run again
            super().confirm_write()

    def attempt_number(self) -> int:
        """A tool takes up its last attempt, so that the calls which that made are not repeated."""
        return super().attempt_number() + self._replay.index.last_attempt(self.task.path) - 1

    def record_request(self, request: ApprovalRequest) -> None:
        replay, pending = self._replay, request.pending
        if pending.id in replay.index.asked:
            replay.excuse(pending.path)
        else:
            super().record_request(request)
        if pending.reason == "unknown":
            histories = filter(None, map(replay.unclaimed.get, replay.index.under(pending.path)))
            request.within = [
                replay.decoder.pending(asked.pending)
                for asked in (history.last for history in histories)
                if isinstance(asked, ApprovalAsked) and asked.pending.id not in replay.index.decisions
            ]

    async def check_edit(self, request: ApprovalRequest) -> None:
        is_new = self._replay.unchecked_edits.pop(request.pending.id, None) is not None
        try:
            await super().check_edit(request)
        except TaskEnded as refusal:
            if is_new and not self.plan.scope.services.control.is_live:
                self._replay.refuse_edit(request.pending.id, refusal)
            raise

    def reject(self, error: Exception) -> None:
        """A deploy may have removed or changed its tool. What is recorded stands all the same."""
        history, called = self._claim(), self._called
        if history and not self._replay.index.has_lost_values:
            if called and is_effect(called):
                decoder, gate = self._replay.decoder, self.plan.origin.gate
                self._is_orphan = not decoder.has_stand_ins
                recorded = decoder.task(called.task)
                if self._is_in_doubt:
                    self._replay.restore_effects(called, recorded, gate, is_orphan=self._is_orphan)
                if not (self._is_written_like(recorded) or decoder.has_stand_ins):
                    self._diverge(f"can no longer run ({error}), and is not the recorded call")
            elif self._is_awaited(history):
                self._diverge(f"can no longer run ({error})")
            elif called and called.task.tool not in (self.task.tool, EXPRESSION):
                self._forget_outcome()
        if not self._has_outcome:
            self._keep_calls(error)
        super().reject(error)

    def _keep_calls(self, error: Exception) -> None:
        """An expression that can no longer run may have made calls, or have asked for their approval."""
        replay, path = self._replay, self.task.path
        within = [each for each in map(replay.unclaimed.get, replay.index.under(path)) if each is not None]
        if any(map(self._is_awaited, within)):
            self._diverge(f"can no longer run ({error})")
        self.task.items = tuple(
            replay.decoder.task(each.called.task)
            for each in sorted(within, key=lambda each: each.order)
            if each.called and each.called.position is None and each.last.path.rpartition("/")[0] == path
        )

    def succeed(self, value: Any) -> None:
        """An expression is always worked out again, from calls that are replayed one by one."""
        task = self.task
        called = self._called if self.is_expression and task.state == "pending" and self._claim() else None
        if called and called.task.state == "done" and all(each.replayed for each in task.items):
            self._restore(value=value)
        super().succeed(value)

    def end(self, ending: TaskEnded) -> None:
        task = self.task
        if task.state != "pending":
            return
        self._claim()
        decision = self._replay.index.decisions.get(self._asked.id) if self._asked else None
        if self._has_outcome or (self._called and ending.state == "cancelled" and not task.attempts):
            self._restore()  # whatever timing would make of it now
        elif self._is_in_doubt and not task.attempts:
            task.attempts = 1
            in_doubt = TaskEnded("unknown", "interrupted", IN_DOUBT)
            super().end(ending if (ending.state, ending.cause) == ("unknown", "denied") else in_doubt)
        elif ending.state == "skipped" and decision not in (None, True):
            super().end(denial(decision))
        else:
            super().end(ending)

    def _resolve(self) -> None:
        super()._resolve()
        if (self._replay.index.has_lost_values or self._replay.decoder.has_stand_ins) and self._needs_lost():
            raise Rejected(
                "it needs a result that could not be kept while the run was stopped; fetch that again"
            )

    def _needs_lost(self) -> bool:
        """The rows of a table are kept, so it is lost only to a tool that takes the table itself."""
        if not holds_lost(args := self.task.args):
            return False
        if holds_lost(args, or_reading=False):
            return True
        try:
            return not self.each and holds_lost(self.tool.signature.validate(args))
        except Rejected as error:
            return "instance of" in str(error)

    async def _authorize(self) -> None:
        if self.calls is None and not self.each:
            self._make_calls()
        if await self._ends_as_recorded():
            return
        plan, services, calls = self.plan, self.plan.scope.services, self.calls or ()
        with plan.gate, plan.origin.gate:
            try:
                if self._is_in_doubt:  # it must be shown, whatever its guard says now; that is asked later
                    await self._ask_approval(calls, "unknown")
                    return
                for call in calls:
                    self._take_what_was_shown(call)
                if self._asked:  # the request stands, whatever the tool's rule for approval says now
                    with services.idle.working():
                        await self._screen(self.own_call().identity)
                        await self._ask_approval(calls, "approval")
                else:
                    await super()._authorize()
            except Exception:
                # The journal has no such ending, so it must come after all that the journal has.
                self._replay.skip_subtree(self.task.path)
                await services.control.wait_until_live()
                raise

    async def _ends_as_recorded(self) -> bool:
        history, called = self._claim(), self._called
        if not (history and called and (self._has_outcome or self._is_in_doubt)):
            return False
        replay, self.arguments = self._replay, self.arguments or digest_arguments(self.task.args)
        if difference := self._difference_from(called):
            if is_effect(called):
                self._diverge(difference)
            self._forget_outcome()
        elif self._is_in_doubt:
            self._prepare_to_run_again(history, called)
        else:
            await replay.wait_turn(called, history.order, self.plan.scope.ledger)
            if self.task.state == "pending":
                self._restore()
        return self.task.state != "pending"

    def _difference_from(self, called: TaskEntry) -> str | None:
        if called.task.tool != self.task.tool:
            if called.task.state == "rejected" and tool_named(called.task.tool, [self.task.tool]):
                return None  # that spelling of its name was not understood then
            return f"calls {self.task.tool}, and the recorded one called {called.task.tool}"
        if called.arguments in ("", self.arguments) or called.written == self.written_digest != "":
            return None
        if called.arguments == earlier_digest(self.task.args):
            return None
        if self.each:  # each item is compared with its own record
            return "has other items"
        recorded = self._replay.decoder.task(called.task, self.tool)
        args = asked_args(recorded)
        if self._has_outcome and _is_renamed(args, self.task.args):
            self._is_orphan = True
            return None
        return _other_arguments(self.task.tool, self.own_call().differences(args, called.defaults))

    def _prepare_to_run_again(self, history: PathHistory, called: TaskEntry) -> None:
        """If it is approved, it runs with the arguments that it had, as its idempotency key is the same."""
        task, call, recorded = self.task, self.own_call(), self._replay.decoder.task(called.task, self.tool)
        self._replay.restore_effects(called, recorded, self.plan.origin.gate, call)
        self.doubt = TaskEnded("unknown", "interrupted", IN_DOUBT)
        if called.written == self.written_digest and call.differences(asked_args(recorded), called.defaults):
            call.take_generated(asked_args(recorded))
        is_as_shown = not call.take_defaults(recorded.args)
        if (original := recorded.original_args) is not None:
            changed = {
                name: each
                for name, each in recorded.args.items()
                if digest(each) != digest(original.get(name))
            }
            task.original_args, task.args = original, task.args | changed
        if (
            is_as_shown
            and isinstance(history.last, ApprovalAsked)
            and history.last.pending.reason == "unknown"
        ):
            call.request_ids[self.starts] = history.last.pending.id

    def _take_what_was_shown(self, call: Call) -> None:
        """An approval covers the arguments that were shown. If these are others, they are shown anew."""
        history = self._replay.index.histories.get(call.path)
        if history is None or (asked := _last_request(history)) is None:
            return
        shown = self._replay.decoder.arguments(asked.pending.args, self.tool)
        if asked.pending.tool != self.task.tool:
            difference: str | None = (
                f"calls {self.task.tool}, and the recorded one called {asked.pending.tool}"
            )
        elif asked.arguments == digest_arguments(call.args) or asked.arguments == earlier_digest(call.args):
            difference = None
            call.take_defaults(shown)  # a digest does not see an excluded field
        else:
            if asked.written == digest_arguments(call.written) and call.differences(shown, asked.defaults):
                call.take_generated(shown)
            differences = call.differences(shown, asked.defaults) or call.take_defaults(shown)
            difference = _other_arguments(self.task.tool, differences)
        if difference is None or is_effect(history.called):  # an item that has run needs no new approval
            call.request_ids[None] = asked.pending.id
        elif self._replay.index.decisions.get(asked.pending.id) is True and self._is_awaited(history):
            self._diverge(f"{difference}. A resume that does not approve it shows it anew")

    def _is_awaited(self, history: PathHistory) -> bool:
        """Whether somebody has been asked about it, and has not denied it."""
        last = history.last
        return isinstance(last, ApprovalAsked) and self._replay.index.decisions.get(last.pending.id) in (
            None,
            True,
        )

    def _is_written_like(self, recorded: Task) -> bool:
        """Compare what can be compared of a call that is not validated, and may hold references."""
        args = asked_args(recorded)
        return recorded.tool == self.task.tool and all(
            name not in args
            or "$" in to_text(value)
            or fingerprint(to_json(value)) == fingerprint(to_json(args[name]))
            for name, value in self.task.args.items()
        )

    def _forget_outcome(self) -> None:
        """The record is of another call, which had no effect. Only a denial of that call still counts."""
        if self._called is not None and self._called.task.cause == "denied":
            self._replay.restore_effects(
                self._called, self._replay.decoder.task(self._called.task), self.gate
            )
        self._called = None
        self._has_outcome = self._is_in_doubt = self.was_started_before = False

    def _claim(self) -> PathHistory | None:
        """It is claimed only when it is needed, so that a task which never gets that far is missed."""
        if history := self._replay.claim(self.task.path):
            self._history, self._called, self.starts = history, history.called, history.starts
            self._asked = asked.pending if (asked := _last_request(history)) else None
            if called := history.called:
                self._has_outcome = called.task.state not in ("pending", "cancelled")
                self.was_started_before = called.task.attempts > 0
                self._is_in_doubt = is_effect(called) and not self._has_outcome
        return self._history

    def _restore(self, **computed: Any) -> None:
        assert self._called is not None
        call = self.calls[0] if self.calls and not self.each else None
        recorded = self._replay.decoder.task(self._called.task, self.tool if self.task.effect else None)
        if self.arguments == self._called.arguments != "" and recorded.original_args is None:
            recorded.args = self.task.args
        for each in fields(Task):
            setattr(self.task, each.name, computed.get(each.name, getattr(recorded, each.name)))
        self._replay.restore_effects(
            self._called, self.task, self.plan.origin.gate, call, is_orphan=self._is_orphan
        )
        self._announce_end()

    def _announce_end(self) -> None:
        if not self.is_expression:  # its calls look for their own records, and may not have done so yet
            self._replay.restore_subtree(self.task.path)
        super()._announce_end()

    def _diverge(self, how: str) -> None:
        self._replay.diverge(f"the task {self.task.path} {how}")


def _last_request(history: PathHistory) -> ApprovalAsked | None:
    return next((each for each in reversed(history.asked) if each.pending.reason == "approval"), None)


def _is_renamed(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether only the names of some parameters differ."""
    is_moved = any(name in new and name != other for name, other in zip(old, new, strict=False))
    return (
        not is_moved and list(old) != list(new) and digest(list(old.values())) == digest(list(new.values()))
    )


def _other_arguments(tool: str, differences: list[str]) -> str | None:
    words = f"calls {tool} with other arguments than the recorded ones: {'; '.join(differences)}"
    return words if differences else None
