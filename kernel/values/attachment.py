"""Images and documents. Wherever a value is written as text, an attachment is its short label."""

import base64
import hashlib
import mimetypes
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import urlsplit

MAX_ATTACHMENT_BYTES = 20_000_000


@dataclass(frozen=True, init=False, repr=False)
class Attachment:
    """An image or a document, of at most 20 MB. Its fields are text, so that a message can be saved as JSON."""

    media_type: str
    name: str
    """A file name to show to the model. It may be empty."""
    base64: str
    """Its data. Empty if it has a `url`."""
    url: str
    """Where the provider fetches it. Empty if it has data."""

    def __init__(self, data: bytes, *, media_type: str, name: str = "") -> None:
        vars(self).update(media_type=media_type, name=name, base64=base64.b64encode(data).decode(), url="")

    @classmethod
    def from_path(cls, path: str | PathLike[str], *, media_type: str | None = None) -> Self:
        """Read a file. Its media type is told from its name, unless it is given."""
        file = Path(path)
        return cls(
            file.read_bytes(), media_type=media_type or mimetypes.guess_type(file)[0] or "", name=file.name
        )

    @classmethod
    def from_url(cls, url: str, *, media_type: str | None = None) -> Self:
        """Refer to a URL, which the provider fetches and fanjoin never does."""
        name = PurePosixPath(urlsplit(url).path).name
        media_type = media_type or mimetypes.guess_type(name)[0] or "image/*"
        vars(attachment := cls.__new__(cls)).update(media_type=media_type, name=name, base64="", url=url)
        return attachment

    @property
    def data(self) -> bytes:
        """Empty if it has a `url`."""
        return base64.b64decode(self.base64)

    @cached_property
    def id(self) -> str:
        """The same for equal attachments, in every process."""
        return hashlib.sha256(f"{self.media_type} {self.url or self.base64}".encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"[attachment {self.id}: {self.media_type}]"
