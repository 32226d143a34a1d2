"""A planner's messages, put in the shape that the strictest provider accepts. No I/O."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fanjoin.kernel.models.model import Message, Request
from fanjoin.kernel.values.convert import digest

NOTHING = "(nothing)"

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def wire_name(name: str) -> str:
    """A tool's name within what providers allow."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{digest(name)[:6]}"


def normalise(messages: Sequence[Message]) -> list[Message]:
    """At most one system message, then turns that alternate, from user to user, and none blank."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "system":
            continue
        if turns and turns[-1].role == message.role != "tool" and not turns[-1].tool_calls:
            text, attached = _joined([turns[-1].text, message.text]), turns[-1].attachments
            turns[-1] = replace(message, text=text, attachments=attached + message.attachments)
        else:
            turns.append(message)
    if not turns or turns[0].role == "assistant":
        turns.insert(0, Message("user", NOTHING))
    if turns[-1].role == "assistant":
        turns.append(Message("user", "Continue."))
    system = _joined(message.text for message in messages if message.role == "system")
    return ([Message("system", system)] if system else []) + [
        turn if turn.tool_calls or turn.attachments or turn.text.strip() else replace(turn, text=NOTHING)
        for turn in turns
    ]


def with_call_ids(messages: Iterable[Message], allowed: re.Pattern[str]) -> list[Message]:
    """Replace the ids that repeat or are not `allowed`, such as those that another provider gave."""
    sent: list[Message] = []
    taken: set[str] = set()
    renamed: dict[str | None, str] = {}
    for message in messages:
        if message.tool_calls:
            for call in message.tool_calls:
                fits = call.id not in taken and allowed.fullmatch(call.id)
                renamed[call.id] = call.id if fits else digest([call.id, len(taken)])[:9]
                taken.add(renamed[call.id])
            calls = tuple(replace(call, id=renamed[call.id]) for call in message.tool_calls)
            message = replace(message, tool_calls=calls)
        elif message.tool_call_id in renamed:
            message = replace(message, tool_call_id=renamed[message.tool_call_id])
        sent.append(message)
    return sent


def cache_points(request: Request) -> set[int]:
    """The messages at which a prefix ends that later requests should share. Writing one costs extra.

    They are the system prompt, the examples or history before the question, and all of a tool-calling turn.
    """
    roles = [message.role for message in request.messages]
    ends = {role: index for index, role in enumerate(roles) if role in ("system", "assistant")}
    return {*ends.values(), *([len(roles) - 1] if request.tools else [])}


def breakpoints(request: Request) -> set[int]:
    """The same for OpenAI, which marks the last message itself, and takes no mark on an assistant's.

    They are the system prompt and the messages before the last two replies. A prefix is found only where
    the request has a mark, so the earlier of those finds what the previous turn wrote.
    """
    roles = [message.role for message in request.messages]
    before_replies = [index - 1 for index, role in enumerate(roles) if role == "assistant"]
    ends = [index for index in before_replies if roles[index] != "assistant"][-2:]
    return {*ends, *([0] if roles[0] == "system" else [])}


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text.strip())
