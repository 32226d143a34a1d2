"""Asking a role: again if its reply is no answer, and with shorter results if its context is full."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from fanjoin.kernel.errors import InvalidOutput, ModelError
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Message, Opaque
from fanjoin.kernel.models.output import MAX_REPAIRS, without_thinking
from fanjoin.kernel.run import Run
from fanjoin.planners.language.answer_marks import after_last_label
from fanjoin.planners.language.labels import strip_thinking
from fanjoin.planners.language.stray_calls import STRAY_CALL, tries_to_call
from fanjoin.planners.toolkit.extraction import without_label
from fanjoin.planners.toolkit.reading import P, ReplyReading, own_words
from fanjoin.planners.toolkit.results import Results

T = TypeVar("T")

_MAX_CUTS = 4  # each leaves a third, so the longest report comes down to some 1,200 characters

_EMPTY = "That held no answer. Give one, as asked."
_NO_TOOLS = f"{STRAY_CALL} No tool can be called here, so reply as asked, from what you have."

_PART_OF_A_PLAN = re.compile(
    r"""
    ^[ \t*#>-]{0,8} (?: \(?\d{1,3}[.)]\**\s | step\ \d | (?:plan|steps|thought|action)\**: )
    | \#E\d | \{\s*["'] | \A(?:```\w*\s*)?[\[{]
    # It says what it is about to do, which "I would be glad to" does not.
    | \A(?: first,?\ (?:I|we)\b
          | (?: (?:I|we)(?:['’]ll|\ will|\ would|\ need\ to) | let\ me | let['’]s )
            \ (?!(?:be|have|know|like|love|need|not|recommend|say|suggest)\b) )
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


def plain_answer(run: Run, reading: ReplyReading[Any]) -> str:
    """The text of a reply that held no step, if it is whole and no attempt at a plan or a call."""
    text = strip_thinking(reading.parser.text).strip()
    if reading.broken or reading.reply.recorded_format == 1 or _PART_OF_A_PLAN.search(text):
        return ""
    answer = without_label(after_last_label(text))
    return "" if tries_to_call(text, run.tools.names, in_lists=True, answer=answer) else answer


async def ask_for_text(
    run: Run,
    messages: Sequence[Message],
    *,
    purpose: str,
    read: Callable[[str], str] | None = None,
    may_be_empty: bool = False,
    results: Results | None = None,
    **options: Any,
) -> str:
    """Give what `read` finds in the reply, by default what follows its last label.

    If that is nothing, or the reply calls a tool, ask again.
    """

    def answer_in(text: str, is_format_1: bool) -> str:
        return read(text) if read else without_label(text if is_format_1 else after_last_label(text))

    return (await ask_and_extract(run, messages, answer_in, purpose, may_be_empty, results, **options))[1]


async def ask_and_extract(
    run: Run,
    messages: Sequence[Message],
    extract: Callable[[str, bool], str],
    purpose: str,
    may_be_empty: bool = False,
    results: Results | None = None,
    **options: Any,
) -> tuple[str, str]:
    """Give a reply, and `extract(reply, is_format_1)`. Otherwise it is like `ask_for_text`."""

    async def ask(sent: Sequence[Message]) -> tuple[str, bool, tuple[Opaque, ...]]:
        async with run.stream(sent, purpose=purpose, **options) as reply:
            return without_thinking(await reply.text()), reply.recorded_format == 1, reply.opaque

    for _ in range(1 + MAX_REPAIRS):
        text, is_format_1, opaque = await with_room(run, ask, messages, results)
        answer, as_json = extract(text, is_format_1), not run.output_request
        is_call = not is_format_1 and tries_to_call(text, run.tools.names, as_json=as_json, answer=answer)
        if not is_call and (answer or may_be_empty):
            return text, answer
        nudge = Message("user", _NO_TOOLS if is_call else _EMPTY)
        messages = [*messages, Message("assistant", own_words(text), opaque=opaque), nudge]
    fault = "a tool call" if is_call else "empty"
    raise InvalidOutput(f"the {purpose!r} reply was still {fault} after {MAX_REPAIRS} repairs")


async def ask_and_read(
    run: Run,
    open_replies: AsyncExitStack,
    messages: Sequence[Message],
    new_parser: Callable[[Reply], P],
    *,
    results: Results | None = None,
    **options: Any,
) -> ReplyReading[P]:
    """Stream a reply, which stays open in `open_replies`, until its parser finds something or it ends."""

    async def ask(sent: Sequence[Message]) -> ReplyReading[P]:
        reply = await open_replies.enter_async_context(run.stream(sent, **options))
        reading = ReplyReading(run, reply, new_parser)
        await reading.wait()
        if isinstance(reading.broken, ModelError) and reading.broken.fault.context_full:
            run.answer_reset()
            raise reading.broken
        return reading

    return await with_room(run, ask, messages, results)


async def with_room(
    run: Run,
    ask: Callable[[Sequence[Message]], Awaitable[T]],
    messages: Sequence[Message],
    results: Results | None,
) -> T:
    """`ask(messages)`, and again with shorter `results` for as long as the model's context is full."""
    results = results or Results()
    for _ in range(_MAX_CUTS):
        try:
            return await ask(results.within(messages))
        except ModelError as error:
            if not (error.fault.context_full and results.make_room(run, messages)):
                raise
    return await ask(results.within(messages))
