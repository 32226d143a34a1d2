"""A client's messages as a question and its history, and values as the content of messages."""

from collections.abc import Sequence

from ag_ui import core

from fanjoin.adapters.ag_ui.errors import BadInput
from fanjoin.kernel.conversation.attachments import attachments_in, require_one_request
from fanjoin.kernel.models.model import Message, ToolCall
from fanjoin.kernel.values.attachment import Attachment, decode_base64
from fanjoin.kernel.values.convert import preview

Content = str | list[core.ContentPart]

_MAX_RESULT_CHARS = 100_000


def read_conversation(messages: Sequence[core.Message], is_trusted: bool) -> tuple[Message, list[Message]]:
    if (last := unanswered(messages)) is None:  # running the question again could repeat its writes
        raise BadInput("the last message must be the user's")
    question = _user_message(last.content, is_question=True)
    if not (question.text.strip() or question.attachments):
        raise BadInput("the last message is empty")
    try:
        require_one_request(question.attachments)
    except ValueError as error:
        raise BadInput(error) from None
    earlier = (_earlier(each, is_trusted) for each in messages if each is not last)
    return question, [each for each in earlier if each is not None]


def unanswered(messages: Sequence[core.Message]) -> core.UserMessage | None:
    """The user's last message, unless the agent has said or done something since."""
    for message in reversed(messages):
        if message.role in ("user", "assistant", "tool"):
            return message if message.role == "user" else None
    return None


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content if part.type == "text")


def content_of(value: object) -> Content:
    text, media = encodable(preview(value, _MAX_RESULT_CHARS)), list(map(_part, attachments_in(value)))
    return [core.TextPart(text=text), *media] if media else text


def encodable(text: str) -> str:
    """Half a surrogate pair, as from a file's name, has no UTF-8 and would break off the stream."""
    return text.encode(errors="replace").decode()


def _earlier(message: core.Message, is_trusted: bool) -> Message | None:
    match message:
        case core.UserMessage():
            return _user_message(message.content, is_question=False)
        case core.AssistantMessage():
            made = (message.tool_calls or ()) if is_trusted else ()
            calls = tuple(ToolCall(each.function.name, each.function.arguments, id=each.id) for each in made)
            if message.content or calls:
                return Message("assistant", message.content or "", tool_calls=calls)
        case core.ToolMessage() if is_trusted:
            text = text_of(message.content) or message.error or ""
            return Message("tool", text, tool_call_id=message.tool_call_id, is_error=bool(message.error))
        case core.SystemMessage() | core.DeveloperMessage() if is_trusted:
            return Message("system", message.content)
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
    return (core.ImagePart if attachment.media_type.startswith("image/") else core.DocumentPart)(
        source=source
    )
