"""One request of an AG-UI client, from its input to its last event."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

from fanjoin.adapters.ag_ui.errors import BadInput, report
from fanjoin.dispatch.checks import require_instance, require_known
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.kernel import Kernel
from fanjoin.kernel.options import ResumeOptions, RunOptions
from fanjoin.kernel.trace.events import Event
from fanjoin.kernel.trace.result import Result

if TYPE_CHECKING:
    from ag_ui.core import BaseEvent, RunAgentInput

    from fanjoin.adapters.ag_ui.transcript import Transcript
else:  # so that the hints can be read without the extra
    BaseEvent = RunAgentInput = Transcript = Any


class AGUIEvents:
    """The events of `ag_ui_events`. None is lost if the wait for one is given up, as for a keep-alive."""

    result: Result | None = None
    """The run's own, once it has ended. It is for the server, and holds what a client must not see."""

    def __init__(self, transcript: Transcript, source: AsyncIterator[Event] | None) -> None:
        self._transcript, self._source, self._unread = transcript, source, transcript.unread

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BaseEvent:
        while not self._unread:
            if self._source is None or self._transcript.has_ended:
                raise StopAsyncIteration
            try:
                event = await anext(self._source)
            except StopAsyncIteration:
                self._transcript.cancel()
            except Exception as error:
                self._transcript.fail(error)
            else:
                self.result = event.result if event.type == "result" else None
                self._transcript.take(event)
        return self._unread.popleft()


@asynccontextmanager
async def ag_ui_events(
    kernel: Kernel,
    run_input: RunAgentInput,
    *,
    user: str | None = None,
    trust_client: bool = False,
    **options: Unpack[RunOptions],
) -> AsyncIterator[AGUIEvents]:
    """Answer an AG-UI client's last message, or resume its run. Entering starts the run; leaving cancels it.

    The events end with `RUN_FINISHED` or `RUN_ERROR`, also for bad input or a planner's bug, which is logged.
    The client's `tools`, `state`, `context` and `forwardedProps` are not used.

    Args:
        user: Who is asking, as the server has established it. Only the same `user` and `tenant` can resume
            the run, and only in the same thread. By default it is `context`, if that is text or an integer.
        trust_client: Also take the client's system and developer messages, tool calls and results.
        options: Those of `kernel.run`. A `history` replaces the client's. A `run_id` is only the start of
            the run's id, which no client can choose or guess.

    Raises:
        Overloaded: On entering, so before any event.
    """
    try:
        from ag_ui.core import RunAgentInput
    except ImportError as error:
        raise ImportError(f'AG-UI needs the "ag-ui" extra, fanjoin[ag-ui] ({error})') from error
    from fanjoin.adapters.ag_ui.conversation import read_conversation
    from fanjoin.adapters.ag_ui.interrupts import Owner, read_resume
    from fanjoin.adapters.ag_ui.offered import OfferedTools
    from fanjoin.adapters.ag_ui.transcript import Transcript

    require_instance("run_input", run_input, RunAgentInput)
    require_instance("user", "" if user is None else user, str)
    require_instance("trust_client", trust_client, bool)
    require_known("a run has no option", options, RunOptions.__annotations__)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if user is None and isinstance(given.get("context"), str | int):
        user = str(given["context"])
    owner = Owner(given.get("tenant"), user, run_input.thread_id)
    offered = OfferedTools(given.get("tools", kernel.tools))
    if "tools" in given:
        given["tools"] = offered.own  # an iterator has been used up
    transcript, stream = Transcript(run_input, offered), None

    try:
        if not run_input.resume:
            question, history = read_conversation(run_input.messages, trust_client)
            given["run_id"] = transcript.run_id = owner.new_run_id(given.get("run_id") or "ag-ui")
            given["attachments"] = [*question.attachments, *given.get("attachments", ())]
            given.setdefault("history", history)
            stream = kernel.stream(question.text, **given)
        elif resume := await read_resume(kernel, run_input, owner, offered):
            transcript.resume(resume.run_id, resume.calls)
            given = {name: value for name, value in given.items() if name in ResumeOptions.__annotations__}
            stream = kernel.stream_resume(resume.run_id, approve=resume.approve, deny=resume.deny, **given)
        else:
            transcript.cancel()
    except (BadInput, JournalError) as error:
        transcript.fail(error)

    running = AsyncExitStack()
    source = None if stream is None else await running.enter_async_context(stream)
    try:
        yield AGUIEvents(transcript, source)
    finally:
        try:
            await running.aclose()
        except Exception as error:  # the client has left before it could be told
            report(error)
