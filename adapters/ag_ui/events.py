"""One request of an AG-UI client, from its input to its last event."""

import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from fanjoin.adapters.ag_ui.client import Client, user_in
from fanjoin.adapters.ag_ui.errors import BadInput, report
from fanjoin.dispatch.checks import require_instance, require_known
from fanjoin.kernel.journal.store import JournalError
from fanjoin.kernel.kernel import Events, Kernel
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.options import ResumeOptions, RunOptions
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.kernel.trace.events import Event
from fanjoin.kernel.trace.result import Result
from fanjoin.kernel.values.convert import digest

if TYPE_CHECKING:
    from ag_ui.core import BaseEvent, RunAgentInput

    from fanjoin.adapters.ag_ui.transcript import Transcript
else:  # so that the hints can be read without the extra
    BaseEvent = RunAgentInput = Transcript = Any


class AGUIEvents:
    """The events of `ag_ui_events`. None is lost if the wait for one is given up, as for a keep-alive."""

    result: Result | None = None
    """The run's own, once it has ended. Its `messages` can be the next turn's `history`.

    It is for the server, and holds what a client must not see.
    """

    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self._running = transcript, AsyncExitStack()
        self._source: AsyncIterator[Event] | None = None
        self._follow_up: Callable[[list[Message]], Events] | None = None
        """Given the conversation so far, starts the run that answers a message sent with an approval."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BaseEvent:
        while not self._transcript.unread:
            if self._source is None or self._transcript.has_ended:
                raise StopAsyncIteration
            try:
                await self._take(await anext(self._source))
            except StopAsyncIteration:
                self._transcript.cancel()
            except Exception as error:
                self._transcript.fail(error)
        return _encodable(self._transcript.unread.popleft())

    async def _take(self, event: Event) -> None:
        self._transcript.take(event)
        if event.type == "result":
            self.result, follow_up, self._follow_up = event.result, self._follow_up, None
            if follow_up and self.result.status == "finished":
                await self._start(follow_up(self.result.messages))
            else:
                self._transcript.conclude(self.result)

    async def _start(self, stream: Events) -> None:
        self._source = await self._running.enter_async_context(stream)

    async def _close(self) -> None:
        self._follow_up = None
        try:
            await self._running.aclose()
        except Exception as error:  # the client has left before it could be told
            report(error)


def _encodable(event: BaseEvent) -> BaseEvent:
    """Half a surrogate pair, as from a file's name, has no UTF-8 and would break off the stream."""
    try:
        event.model_dump_json()
    except ValueError:
        written = json.dumps(event.model_dump(exclude_none=True), ensure_ascii=False)
        return event.model_validate_json(written.encode(errors="replace"))
    return event


@asynccontextmanager
async def ag_ui_events(
    kernel: Kernel,
    run_input: RunAgentInput,
    *,
    user: str | None = None,
    secret: str | None = None,
    trust_client: bool = False,
    **options: Unpack[RunOptions],
) -> AsyncIterator[AGUIEvents]:
    """Answer an AG-UI client's last message, or resume its run. Entering starts the run; leaving cancels it.

    The events end with `RUN_FINISHED` or `RUN_ERROR`, also for bad input or a planner's bug, which is logged.
    The client's `tools`, `state`, `context` and `forwardedProps` are not used.

    Args:
        user: Who is asking, as the server has established it. Only the same `user` and `tenant` can resume
            the run, and only in the same thread. By default it is `context`, or the text, integers and UUIDs
            in its public fields and in theirs. If it has a `user` or `user_id`, only those fields count,
            with those of a group, such as `tenant` or `org_id`. Give it if what counts may change, or does
            not tell users apart.
        secret: Signs results, so that later turns can believe them. By default each process has its own.
        trust_client: Also take the client's system and developer messages, and results that are not signed.
        options: Those of `kernel.run`. A `history` replaces the client's. A `run_id` is only the start of
            the run's id, which no client can choose or guess.

    Raises:
        Overloaded: On entering, so before any event.
    """
    try:
        from ag_ui.core import RunAgentInput
    except ImportError as error:
        raise ImportError(f'AG-UI needs the "ag-ui" extra, fanjoin[ag-ui] ({error})') from error
    from fanjoin.adapters.ag_ui.conversation import ends_in_new_message, read_conversation
    from fanjoin.adapters.ag_ui.interrupts import read_resume
    from fanjoin.adapters.ag_ui.transcript import Transcript

    require_instance("run_input", run_input, RunAgentInput)
    require_instance("user", "" if user is None else user, str)
    require_instance("secret", "" if secret is None else secret, str)
    require_instance("trust_client", trust_client, bool)
    require_known("a run has no option", options, RunOptions.__annotations__)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given["tools"] = Toolbox(given.get("tools", kernel.tools))
    who = user_in(given.get("context")) if user is None else user
    client = Client([given.get("tenant"), who, run_input.thread_id], given["tools"], secret)
    events = AGUIEvents(transcript := Transcript(run_input, client))

    def ask(question: Message, key: str, history: list[Message]) -> Events:
        transcript.begin(client.run_id(f"{given.get('run_id') or 'ag-ui'}-{key}"))
        attachments = [*question.attachments, *given.get("attachments", ())]
        given.update(run_id=transcript.run_id, attachments=attachments, history=history)
        return kernel.stream(question.text, **given)

    try:
        if run_input.resume and (resume := await read_resume(kernel, run_input, client)):
            transcript.begin(resume.run_id, resume.calls)
            again = {name: value for name, value in given.items() if name in ResumeOptions.__annotations__}
            await events._start(
                kernel.stream_resume(resume.run_id, approve=resume.approve, deny=resume.deny, **again)
            )
            if new := resume.follow_up:  # if the request is repeated, a journal knows this run by its id
                events._follow_up = partial(ask, new, digest([resume.run_id, new]))
        elif run_input.resume and not ends_in_new_message(run_input.messages):
            transcript.cancel()
        else:
            question, history = read_conversation(run_input.messages, client, trust_client)
            await events._start(ask(question, secrets.token_hex(16), given.get("history", history)))
    except (BadInput, JournalError) as error:
        transcript.fail(error)
    try:
        yield events
    finally:
        await events._close()
