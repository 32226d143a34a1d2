"""Turning a planner's prompt into a request, and its reply into text or a typed answer."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from fanjoin.dispatch.concurrency import Nursery
from fanjoin.kernel.conversation.reading import read_messages
from fanjoin.kernel.conversation.showing import earlier_turns
from fanjoin.kernel.model_calls.call import LiveReply
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Message, Model, Request
from fanjoin.kernel.models.output import output_type, without_thinking
from fanjoin.kernel.scope import CallKind, Scope

Prompt = str | Sequence[Message]

ReplyFactory = Callable[[Scope, Nursery, Model, Request], LiveReply]


def messages_of(prompt: Prompt, scope: Scope) -> tuple[Message, ...]:
    if not isinstance(prompt, str):
        return read_messages(prompt, "prompt")
    system = [Message("system", scope.instructions)] if scope.instructions else []
    return (*system, *earlier_turns(scope.history, scope.tools, native=False), Message("user", prompt))


@dataclass(frozen=True, slots=True)
class ModelClient:
    """A model as it is asked from one scope."""

    scope: Scope
    new_reply: ReplyFactory
    model: Model | None = None
    """Without one it is the scope's."""

    async def ask(self, request: Request, output: Any) -> Any:
        if output is not None and (wording := output_type(output).request):
            request = replace(request, messages=_ending_with(request.messages, wording))
        text = await self._text(request, output)
        if output is None:
            return text
        return await self.validate(text, output, request.messages, f"the {request.purpose!r} reply")

    async def validate(self, answer: Any, output: Any, messages: Sequence[Message], what: str) -> Any:
        """Make an `output` of the `answer` to `messages`. If it does not fit, the model must repair it."""

        async def repair(conversation: list[Message]) -> str:
            return await self._text(Request(messages=tuple(conversation), purpose="repair"), output)

        return await output_type(output).read(what, answer, messages, repair)

    @asynccontextmanager
    async def stream(self, request: Request, *, is_read_early: bool = True) -> AsyncIterator[Reply]:
        scope, model = self.scope, self.model or self.scope.model
        temperature = scope.temperature if request.temperature is None else request.temperature
        request = replace(request, temperature=temperature, logprobs=scope.logprobs)
        async with scope.waiting():
            path = await self._path_of(request)
            scope.ledger.require_price(model)  # here it raises as the caller's mistake, not as the provider's
            if scope.services.guesses is not None:  # after the naming, which must not depend on guesses
                request = await scope.services.guesses.show(scope, request)
            if (messages := scope.services.attachments.attach(request.messages)) is not request.messages:
                request = replace(request, messages=messages)
            async with Nursery(scope.nursery) as nursery:
                reply = self.new_reply(scope, nursery, model, request)
                await reply.open(path, is_read_early=is_read_early)
                yield Reply(reply)

    async def _text(self, request: Request, output: Any) -> str:
        if output is not None:
            request = replace(request, output_schema=output_type(output).schema)
        async with self.stream(request, is_read_early=False) as reply:
            return without_thinking(await reply.text())

    def _path_of(self, request: Request) -> Awaitable[str]:
        messages = [(message.role, message.text, *message.attachments) for message in request.messages]
        offered = [tool.name for tool in request.tools]
        kind = CallKind(request.purpose, is_model=True)
        return self.scope.find_path(kind, [self.model and self.model.name, messages, offered])


def _ending_with(messages: tuple[Message, ...], wording: str) -> tuple[Message, ...]:
    if messages and messages[-1].role == "user":
        return (*messages[:-1], replace(messages[-1], text=f"{messages[-1].text}\n\n{wording}"))
    return (*messages, Message("user", wording))
