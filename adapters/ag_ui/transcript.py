"""A run's events as AG-UI's. No I/O."""

import secrets
from collections import deque
from collections.abc import Sequence

from ag_ui import core

from fanjoin.adapters.ag_ui.client import Client
from fanjoin.adapters.ag_ui.conversation import content_of, text_of
from fanjoin.adapters.ag_ui.errors import report
from fanjoin.adapters.ag_ui.interrupts import call_id, interrupt_for
from fanjoin.kernel.errors import BadDecision
from fanjoin.kernel.records import Pending, Task, is_expression
from fanjoin.kernel.trace.events import Event
from fanjoin.kernel.trace.result import Result
from fanjoin.kernel.values.convert import to_json, to_text

_ENDINGS = {"failed": "The run has failed.", "exhausted": "The run has reached a limit before its answer."}


class Transcript:
    """The messages that a client has, and the events that bring them up to date."""

    def __init__(self, run_input: core.RunAgentInput, client: Client) -> None:
        self.run_id, self.has_ended = "", False
        self.unread = deque[core.BaseEvent]()
        self._input, self._client = run_input, client
        self._messages = {each.id: each for each in run_input.messages}
        # What the client says that it has only decides what it is sent again.
        calls = (each.tool_calls or () for each in run_input.messages if each.role == "assistant")
        self._announced = {call.id: call.function.arguments for each in calls for call in each}
        """The arguments of each call, as the client has them."""
        self._had_results = {each.tool_call_id for each in run_input.messages if each.role == "tool"}
        self._sends_its_calls = True
        """If it does not, it is taken to have seen all that a resumed run replays."""
        self._decided: dict[str, Pending] = {}
        self._answered: set[str] = set()
        """The calls whose results have been sent in this stream."""
        self._parallel: core.AssistantMessage | None = None
        """The message of the calls that have started since the last result."""
        self._answer_id: str | None = None
        self.unread.append(
            core.RunStartedEvent(
                thread_id=run_input.thread_id, run_id=run_input.run_id, protocol_version=core.PROTOCOL_VERSION
            )
        )

    def begin(self, run_id: str, decided: Sequence[Pending] = ()) -> None:
        self.run_id, self._decided = run_id, {call_id(run_id, each.path): each for each in decided}
        self._sends_its_calls = self._announced.keys() >= self._decided.keys()
        self._announced = {id: self._args(each) for id, each in self._decided.items()} | self._announced

    def take(self, event: Event) -> None:
        match event.type:
            case "task":
                # A call in doubt may yet become an interrupt, and then has no result.
                self._show(event.task, is_settled=event.task.state not in ("pending", "unknown"))
            case "progress" if not self._client.is_private(event.task):
                id = self._announce(event.task)
                content = {"toolCallId": id, "text": event.text}
                self.unread.append(
                    core.ActivitySnapshotEvent(
                        message_id=f"{id}-progress", activity_type="progress", content=content
                    )
                )
            case "answer_delta":
                if self._answer_id is None:
                    self._answer_id = secrets.token_hex(16)
                    self.unread.append(
                        core.TextMessageStartEvent(message_id=self._answer_id, role="assistant")
                    )
                self.unread.append(core.TextMessageContentEvent(message_id=self._answer_id, delta=event.text))
            case "answer_reset":
                self._withdraw_answer()
            case "result":
                self._settle(event.result)

    def fail(self, error: Exception) -> None:
        self._withdraw_answer()
        if isinstance(error, BadDecision) and self._answered:  # the denials beside it did not apply either
            self.unread.append(core.MessagesSnapshotEvent(messages=self._input.messages))
        code, message = report(error)
        self._end(core.RunErrorEvent(code=code, message=message))

    def cancel(self) -> None:
        self._finish(core.RunFinishedCancelledOutcome())

    # Calls

    def _show(self, task: Task, *, is_settled: bool) -> None:
        """A call is shown once it has started or ended, since until then its arguments may be references."""
        id, is_private = call_id(self.run_id, task.path), self._client.is_private(task)
        if task.items or is_expression(task) or task.cause == "not_taken" or id in self._answered:
            return
        if task.replayed and id in self._had_results:
            return
        if id not in self._announced and (is_private or (task.replayed and not self._sends_its_calls)):
            return
        if is_settled or task.started is not None:
            self._announce(task)
        if is_settled:
            # It gets what the model does, since a task's `error` may quote a database.
            told = task.value if task.state == "done" else f"{task.state}: {task.feedback}"
            self._give_result(task, task.state, task.state if is_private else told)

    def _announce(self, call: Task | Pending) -> str:
        if (id := call_id(self.run_id, call.path)) in self._announced:
            return id
        args = self._announced[id] = self._args(call)
        parent = self._parallel = self._parallel or core.AssistantMessage(id=f"{id}-calls")
        made = core.ToolCall(id=id, function=core.FunctionCall(name=call.tool, arguments=args))
        parent.tool_calls = [*(parent.tool_calls or ()), made]
        self._messages[parent.id] = parent
        self.unread += [
            core.ToolCallStartEvent(tool_call_id=id, tool_call_name=call.tool, parent_message_id=parent.id),
            core.ToolCallArgsEvent(tool_call_id=id, delta=args),
            core.ToolCallEndEvent(tool_call_id=id),
        ]
        return id

    def _args(self, call: Task | Pending) -> str:
        return "{}" if self._client.is_private(call) else to_text(call.args)

    def _give_result(self, call: Task | Pending, state: str, value: object) -> None:
        id, args, content = call_id(self.run_id, call.path), self._args(call), content_of(value)
        # After an edit, the client's call still has the arguments that were asked for.
        metadata = {"fanjoin": {"state": state} | ({} if args == self._announced[id] else {"args": args})}
        signature = self._client.sign(id, call.tool, args, state, text_of(content))
        self._answered.add(id)
        self._parallel = None
        self._messages[signature] = core.ToolMessage(
            id=signature, tool_call_id=id, content=content, metadata=metadata
        )
        self.unread.append(
            core.ToolCallResultEvent(
                message_id=signature, tool_call_id=id, content=content, role="tool", metadata=metadata
            )
        )

    # The answer, and the end

    def _close_answer(self) -> None:
        if self._answer_id is not None:
            self.unread.append(core.TextMessageEndEvent(message_id=self._answer_id))
            self._answer_id = None

    def _withdraw_answer(self) -> None:
        """The protocol can take a message back only by listing all the others."""
        if self._answer_id is not None:
            self._close_answer()
            self.unread.append(core.MessagesSnapshotEvent(messages=list(self._messages.values())))
            self._parallel = None  # the event holds that message, which must not change any more

    def _settle(self, result: Result) -> None:
        """The result also has the calls that gave no event, as when a finished run is resumed."""
        waiting = {each.path for each in result.pending}
        for task in (tasks := list(result.tasks)):
            tasks += task.items
            if task.state != "pending" and task.path not in waiting:
                self._show(task, is_settled=True)
        if result.status == "finished":
            for id, call in self._decided.items():  # the items of a skipped `each` never became tasks
                if id not in self._answered and id not in self._had_results:
                    self._give_result(call, "skipped", "skipped")
        if answer_id := self._answer_id:  # a later snapshot must keep it
            self._messages[answer_id] = core.AssistantMessage(id=answer_id, content=to_text(result.answer))
            self._close_answer()

    def conclude(self, result: Result) -> None:
        if result.status == "finished":
            self._finish(core.RunFinishedSuccessOutcome(), to_json(result.answer))
        elif result.status == "paused":
            for call in result.pending:
                self._announce(call)
            asked = [
                interrupt_for(self.run_id, each, self._client.is_private(each)) for each in result.pending
            ]
            self._finish(core.RunFinishedInterruptOutcome(interrupts=asked))
        else:  # its reason may quote a provider
            self._end(core.RunErrorEvent(code=result.status, message=_ENDINGS[result.status]))

    def _finish(self, outcome: core.RunFinishedOutcome, answer: object = None) -> None:
        thread_id, run_id = self._input.thread_id, self._input.run_id
        self._end(core.RunFinishedEvent(thread_id=thread_id, run_id=run_id, outcome=outcome, result=answer))

    def _end(self, last: core.BaseEvent) -> None:
        self._close_answer()
        self.unread.append(last)
        self.has_ended = True
