"""A client's messages as a question and its history, and values as the content of messages."""

import hmac
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ag_ui import core

from fanjoin.adapters.ag_ui.client import Client
from fanjoin.adapters.ag_ui.errors import BadInput
from fanjoin.kernel.conversation.attachments import attachments_in, require_one_request
from fanjoin.kernel.conversation.recording import MAX_VALUE_CHARS
from fanjoin.kernel.models.model import Message, PastCall
from fanjoin.kernel.records import TaskState
from fanjoin.kernel.values.attachment import Attachment, decode_base64, is_image
from fanjoin.kernel.values.previews import preview

Content = str | list[core.ContentPart]

_MAX_RESULT_CHARS = 100_000


def read_conversation(
    messages: Sequence[core.Message], client: Client, is_trusted: bool
) -> tuple[Message, list[Message]]:
    said = [each for each in messages if each.role in ("user", "assistant", "tool")]
    if not said or (last := said[-1]).role != "user":  # running the question again could repeat its writes
        raise BadInput("the last message must be the user's")
    results = {each.tool_call_id: each for each in messages if each.role == "tool"}
    history: list[Message] = []
    calls: dict[int, list[PastCall | None]] = {}  # by the index of their question
    made: list[PastCall | None] = []
    for message in messages:
        if message.role == "user" and message is not last:
            made = calls[len(history)] = []
            history.append(_user_message(message.content, is_question=False))
        elif message.role == "assistant":
            history += [Message("assistant", message.content)] if message.content else []
            made += [
                _past_call(each, results.pop(each.id, None), client, is_trusted)
                for each in message.tool_calls or ()
            ]
        elif isinstance(message, core.SystemMessage | core.DeveloperMessage) and is_trusted:
            history.append(Message("system", message.content))
    for index, made in calls.items():
        history[index] = replace(history[index], calls=tuple(filter(None, made)))
    return read_question(last), history


def ends_in_new_message(messages: Sequence[core.Message]) -> bool:
    """Whether the user has written since the agent's last calls."""
    said = [
        each for each in messages if each.role == "user" or (each.role == "assistant" and each.tool_calls)
    ]
    return [each.role for each in said[-2:]] == ["assistant", "user"]


def read_question(message: core.UserMessage) -> Message:
    question = _user_message(message.content, is_question=True)
    if not (question.text.strip() or question.attachments):
        raise BadInput("the last message is empty")
    try:
        require_one_request(question.attachments)
    except ValueError as error:
        raise BadInput(error) from None
    return question


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content if part.type == "text")


def content_of(value: object) -> Content:
    text, media = preview(value, _MAX_RESULT_CHARS), list(map(_part, attachments_in(value)))
    return [core.TextPart(text=text), *media] if media else text


def _past_call(
    call: core.ToolCall, result: core.ToolMessage | None, client: Client, is_trusted: bool
) -> PastCall | None:
    name, args = call.function.name, call.function.arguments
    effect = client.tools[name].effect if name in client.tools else ""
    if result is not None:
        told = text_of(result.content) or result.error or ""
        notes = (result.metadata or {}).get("fanjoin")
        notes = notes if isinstance(notes, dict) else {}
        args, state = notes.get("args", args), notes.get("state", "failed" if result.error else "done")
        is_ours = result.id.isascii() and hmac.compare_digest(
            result.id, client.sign(call.id, name, args, state, told)
        )
        if (is_ours or is_trusted) and state in get_args(TaskState):
            args, told = preview(args, MAX_VALUE_CHARS), preview(told, MAX_VALUE_CHARS)
            return PastCall(tool=name, args=args, effect=effect, state=state, outcome=told)
    # A model that did not know of a write would make it again. Its name alone lets a client invent nothing.
    if effect == "write":
        return PastCall(tool=name, args="", effect=effect, state="unknown", outcome="its result is not known")
    return None


def _user_message(content: Content, *, is_question: bool) -> Message:
    lines, attachments = [text_of(content)], []
    for part in () if isinstance(content, str) else content:
        try:
            attachments += [] if part.type == "text" else [_attachment(part.type, part.source)]
        except ValueError as error:
            if is_question:
                raise BadInput(f"an attachment ({part.type}) cannot be used: {error}") from None
            # The client sends it again with every turn, so refusing it now would end the thread.
            lines.append(f"[an attachment ({part.type}) is left out]")
    return Message("user", "\n".join(filter(None, lines)), attachments=tuple(attachments))


def _attachment(kind: str, source: core.PartSource) -> Attachment:
    if kind not in ("image", "document"):
        raise ValueError("only images and documents can")
    if source.type == "file":  # it could name any file of the server's account with its provider
        raise ValueError("send its data or a URL, not a provider's file id")
    if source.type == "url":
        return Attachment.from_url(source.value, media_type=source.mime_type)
    return Attachment(decode_base64(source.value), media_type=source.mime_type)


def _part(attachment: Attachment) -> core.ContentPart:
    source = (core.UrlSource if attachment.url else core.DataSource)(
        value=attachment.url or attachment.base64, mime_type=attachment.media_type
    )
    return (core.ImagePart if is_image(attachment) else core.DocumentPart)(source=source)
