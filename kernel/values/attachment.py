"""Images and documents.

Wherever a value is written as text, an attachment is only its short label. So prompts, traces and digests
stay small, and planners need know nothing of attachments: `conversation/attachments.py` sends each one with
the message that holds its label.
"""

import hashlib
import mimetypes
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from pydantic_core import PydanticSerializationUnexpectedValue, SchemaSerializer, core_schema

from fanjoin.dispatch.checks import require_instance

MAX_ATTACHMENT_BYTES = 20_000_000
PDF = "application/pdf"

LABEL = re.compile(r"\[attachment ([0-9a-f]{16})")

_WHOLE_LABEL = re.compile(LABEL.pattern + r"[^\]\n]{0,200}\]")
_ID = re.compile(r"\b[0-9a-f]{16}\b")
_MEDIA_TYPE = re.compile(r"[a-z]+/[a-z0-9][a-z0-9.+_-]{0,126}|image/\*")
_TEXT = re.compile(r"text/.*|application/(?:.*\+|x-)?(?:json|jsonl|ndjson|xml|yaml|toml|sql|javascript)")
_NEWER_SUFFIXES = {  # Python 3.11 does not know them
    ".webp": "image/webp",
    ".jsonl": "application/jsonl",
    ".log": "text/plain",
    ".md": "text/markdown",
    ".toml": "application/toml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}
_NAME_CHARS = 40


@dataclass(frozen=True, init=False, repr=False)
class Attachment:
    """An image or a document, of at most 20 MB. A text document must be in UTF-8 or UTF-16.

    Its `str` is its label, which brings it along into any prompt of the run that wrote the label. A tool
    should still return the attachment itself: of text, a resumed run or a later turn has only the text.

    Its fields are text, so a message can be saved as JSON.
    """

    media_type: str
    name: str
    """A file name to show to the model. It may be empty."""
    base64: str
    """Its data. Empty if it has a `url`."""
    url: str
    """Where the provider fetches it. Empty if it has data."""

    def __init__(self, data: bytes, *, media_type: str, name: str = "") -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"an attachment's data must be bytes, not {type(data).__name__}: "
                "for a file or a URL, use Attachment.from_path or Attachment.from_url"
            )
        _require_size(name, len(data := bytes(data)))
        self._fill(media_type, name, base64=b64encode(data).decode())

    @classmethod
    def from_path(cls, path: str | PathLike[str], *, media_type: str | None = None) -> Self:
        """Read a file. Its name tells its media type, unless that is given."""
        file = Path(path)
        _require_size(file.name, file.stat().st_size or 1)  # before a huge file is read; a pipe has no size
        if not (media_type := media_type or media_type_of(file.name)):
            raise ValueError(f"the name {file.name!r} does not tell the file's media_type")
        return cls(file.read_bytes(), media_type=media_type, name=file.name)

    @classmethod
    def from_url(cls, url: str, *, media_type: str | None = None) -> Self:
        """Refer to an http(s) URL, which the provider fetches and fanjoin never does, or read a data URL.

        Unless `media_type` or the end of its path says otherwise, it is taken for an image.
        """
        require_instance("url", url, str)
        if url[:5].lower() == "data:":
            header, _, written = url[5:].partition(",")
            is_base64 = header.lower().endswith(";base64")
            data = decode_base64(unquote(written)) if is_base64 else unquote_to_bytes(written)
            return cls(data, media_type=media_type or header.partition(";")[0] or "text/plain")
        name = unquote(urlsplit(url).path.rpartition("/")[2])
        return cls._at(url, media_type or media_type_of(name) or "image/*", name)

    @property
    def data(self) -> bytes:
        """Empty if it has a `url`."""
        return b64decode(self.base64)

    @property
    def id(self) -> str:
        """The same for equal attachments, in every process."""
        return str(vars(self)["_id"])

    def __repr__(self) -> str:
        if known := of_this_run.get(None):
            known.add([self])  # the label may end up in a prompt
        # A name may come from anybody, and the label is put into prompts unquoted.
        name = re.sub(r"[^\w. -]", "_", self.name[-_NAME_CHARS:])
        return f"[attachment {self.id}: {name}{name and ', '}{self.media_type}]"

    def __deepcopy__(self, _: object) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return _SCHEMA

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, Any]:
        return {"type": "string", "title": "class Attachment", "description": "An attachment, by its label."}

    @classmethod
    def _at(cls, url: str, media_type: str, name: str) -> Self:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("an attachment's URL must begin with https://, http:// or data:")
        (attachment := cls.__new__(cls))._fill(media_type, name, url=url)
        return attachment

    def _fill(self, media_type: str, name: str, *, base64: str = "", url: str = "") -> None:
        require_instance("media_type", media_type, str)
        require_instance("name", name, str)
        kind = media_type.partition(";")[0].strip().lower()
        kind = "image/jpeg" if kind == "image/jpg" else kind  # a common slip, which providers refuse
        if not _MEDIA_TYPE.fullmatch(kind) or (base64 and kind == "image/*"):
            raise ValueError(f"media_type must be one such as 'image/png', not {media_type[:60]!r}")
        id = hashlib.sha256(f"{(kind, name, url)!a}{base64}".encode()).hexdigest()[:16]
        vars(self).update(media_type=kind, name=name, base64=base64, url=url, _id=id)


class _Known(Protocol):
    """The attachments that a run has met, by id."""

    def add(self, attachments: Iterable[Attachment]) -> None: ...
    def find(self, id: str) -> Attachment | None: ...


of_this_run: ContextVar[_Known] = ContextVar("fanjoin_attachments")
"""The current run's attachments. Neither a format string nor pydantic's validation knows of runs."""

dumps_labels = ContextVar("fanjoin_dumps_labels", default=False)
"""Whether pydantic is dumping a record for a model to read. Otherwise an attachment is dumped whole."""


def read_attachments(given: Iterable[Attachment | Mapping[str, Any]]) -> tuple[Attachment, ...]:
    """As they are, or as the dicts that JSON gives back."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"attachments must be a list of Attachment, not {type(given).__name__}")
    return tuple(map(read_attachment, given))


def read_attachment(given: object) -> Attachment:
    match given:
        case Attachment():
            return given
        case {"media_type": str(kind), "name": str(name), "base64": "", "url": str(url)}:
            return Attachment._at(url, kind, name)
        case {"media_type": str(kind), "name": str(name), "base64": str(text)}:
            return Attachment(decode_base64(text), media_type=kind, name=name)
    raise TypeError(
        f"each attachment must be one such as Attachment.from_path(path), not {type(given).__name__}"
    )


def with_labels(text: str, attachments: Iterable[Attachment | str]) -> str:
    return "\n".join(filter(None, [text, *map(str, attachments)]))


def labels_in(text: str) -> list[str]:
    return list(dict.fromkeys(found[0] for found in _WHOLE_LABEL.finditer(text)))


def is_image(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("image/")


def is_text(attachment: Attachment) -> bool:
    """Whether its data is text, which any model can read."""
    return bool(attachment.base64 and _TEXT.fullmatch(attachment.media_type))


def media_type_of(name: str) -> str | None:
    suffix = Path(name).suffix.lower()  # only the last counts: "a.csv.gz" is no table
    return _NEWER_SUFFIXES.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0]


def decode_base64(text: str) -> bytes:
    try:
        return b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"an attachment's data is not valid base64: {error}") from None


def _require_size(name: str, size: int) -> None:
    what = f"the attachment {name!r}" if name else "an attachment"
    if not size:
        raise ValueError(f"{what} is empty")
    if size > MAX_ATTACHMENT_BYTES:
        raise ValueError(f"{what} has {size:,} bytes, and may have at most {MAX_ATTACHMENT_BYTES:,} (20 MB)")


def _validated(value: object) -> Attachment:
    """A model can only name an attachment, which it does by the label that it was shown."""
    if not isinstance(value, str):
        try:
            return read_attachment(value)
        except TypeError:
            raise ValueError(f"it must be an attachment, not {type(value).__name__}") from None
    ids, known = _ID.findall(value)[:1], of_this_run.get(None)
    if ids and known and len(LABEL.findall(value)) <= 1 and (found := known.find(ids[0])):
        return found
    raise ValueError("it must be the label of one attachment of this conversation, as it was shown")


def _dumped(value: object) -> object:
    if not isinstance(value, Attachment):  # pydantic tries each member of a union in turn
        raise PydanticSerializationUnexpectedValue("it is no attachment")
    return str(value) if dumps_labels.get() else asdict(value)


_SCHEMA = core_schema.no_info_plain_validator_function(
    _validated,
    serialization=core_schema.plain_serializer_function_ser_schema(_dumped),
)
# Pydantic looks for this in a field that is hinted as `Any`.
Attachment.__pydantic_serializer__ = SchemaSerializer(_SCHEMA)  # type: ignore[attr-defined]
