"""Fitting a conversation's attachments to what a model takes. The rest become notes in the text."""

import json
import logging
import math
import mimetypes
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from fanjoin.dispatch.checks import require_instance
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.values.attachment import Attachment, is_image, is_text

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_ABOUT_AN_IMAGE = re.compile(r"image|(?<![a-z])vision", re.IGNORECASE)
_ABOUT_A_FILE = re.compile(r"pdf|document(?!ation)|(?<![a-z])files?(?![a-z])", re.IGNORECASE)
_ABOUT_ANY_ATTACHMENT = re.compile(r"multi.?modal|download|content.{0,3} must be a string", re.IGNORECASE)
_REMEMBERED_REFUSALS = 256

_log = logging.getLogger("fanjoin")


@dataclass(frozen=True, kw_only=True)
class Accepts:
    """The attachments that a model takes. Types are patterns, such as "image/*". Sizes are of the base64."""

    types: Sequence[str] = ()
    url_types: Sequence[str] = ()
    """Those of `types` that the provider fetches from a URL."""
    max_image_bytes: float = math.inf
    max_request_bytes: float = math.inf
    max_count: float = math.inf

    def with_types(self, media_types: Iterable[str] | None) -> "Accepts":
        """With the user's `media_types` option in place of the defaults, if it is given."""
        if media_types is None:
            return self
        if isinstance(media_types, str) or not isinstance(media_types, Iterable):
            raise TypeError(f'media_types must be a list such as ["image/*"], not {media_types!r}')
        for each in (types := tuple(media_types)):
            require_instance("each of media_types", each, str)
        return replace(self, types=tuple(map(str.lower, types)))


class Refusals:
    """The attachments that one model's provider has refused.

    An error seldom says which one is at fault. So its suspects are left out wherever they all come again.
    """

    def __init__(self, model: str) -> None:
        self._model, self._suspects = model, deque[frozenset[str]](maxlen=_REMEMBERED_REFUSALS)

    def learn(self, messages: Sequence[Message], reason: str) -> bool:
        """Tell whether the `reason` for refusing these messages blames any of their attachments."""
        about_any = _ABOUT_ANY_ATTACHMENT.search(reason)
        suspects = frozenset(
            each.id
            for message in messages
            for each in message.attachments
            if about_any or (_ABOUT_AN_IMAGE if is_image(each) else _ABOUT_A_FILE).search(reason)
        )
        if suspects:
            self._suspects.append(suspects)
            _log.warning(
                "%s refused attachments, so it gets notes in place of %d", self._model, len(suspects)
            )
        return bool(suspects)

    def among(self, messages: Sequence[Message]) -> list[str]:
        attached = {each.id for message in messages for each in message.attachments}
        return [id for ids in self._suspects if ids <= attached for id in ids]


def fit_attachments(
    messages: Sequence[Message], accepts: Accepts, *, refused: Sequence[str] = ()
) -> Sequence[Message]:
    """Keep the attachments that the model takes, and the newest if not all fit into one request.

    Any model reads text, so a text document joins its message's text unless `accepts` has its type.

    Args:
        refused: The ids of attachments that the provider has refused.
    """
    if not any(message.attachments for message in messages):
        return messages
    fitted, count, size = [], 0, 0
    for message in reversed(messages):
        kept, notes = [], []
        for each in message.attachments:
            why = _why_not(each, accepts)
            if each.id in refused:
                why = "the provider refused it"
            elif count >= accepts.max_count or size + len(each.base64) > accepts.max_request_bytes:
                why = why or "the request has no room for it"
            if why is None:
                kept.append(each)
                count, size = count + 1, size + len(each.base64)
            else:
                notes.append(_as_text(each, why))
        text = "\n\n".join(filter(None, (message.text, *notes)))
        fitted.append(replace(message, text=text, attachments=tuple(kept)))
    return fitted[::-1]


def labelled(message: Message) -> Iterator[str | Attachment]:
    """The message's text, and then each attachment after the label by which the text may refer to it."""
    if message.text.strip() not in ("", *map(str, message.attachments[:1])):
        yield message.text
    for each in message.attachments:
        yield str(each)
        yield each


def as_url(attachment: Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{attachment.base64}"


def file_name(attachment: Attachment) -> str:
    """OpenAI requires one, and tells the type by its ending."""
    ending = mimetypes.guess_extension(attachment.media_type) or ""
    name = attachment.name or attachment.id
    return name if name.lower().endswith(ending) else name + ending


def document_text(attachment: Attachment) -> str | None:
    """What a text document says. Any other attachment, or a URL, gives `None`."""
    if not is_text(attachment):
        return None
    return (data := attachment.data).decode(json.detect_encoding(data), errors="replace")


def _why_not(attachment: Attachment, accepts: Accepts) -> str | None:
    kind = attachment.media_type

    def is_among(patterns: Sequence[str]) -> bool:
        # The type of a URL may itself be a pattern, where its name does not tell.
        is_vague = bool(attachment.url) and kind.endswith("/*")
        return any(fnmatchcase(kind, each) or (is_vague and fnmatchcase(each, kind)) for each in patterns)

    if not is_among(accepts.types):
        return "this model does not take that type"
    if attachment.url and not is_among(accepts.url_types):
        return "this model does not take that type by URL"
    if is_image(attachment) and len(attachment.base64) > accepts.max_image_bytes:
        return "it is too large for this model"
    return None


def _as_text(attachment: Attachment, why: str) -> str:
    if (text := document_text(attachment)) is None:
        return f"{attachment} is not shown: {why}."
    # The id is a digest of the text, so the text cannot hold this end and go on as someone else.
    return f"{attachment}\n{text}\n[end of attachment {attachment.id}]"
