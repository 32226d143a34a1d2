"""How many tokens an attachment is likely to cost. The provider's own count settles it afterwards."""

import re
import zlib
from contextlib import suppress
from weakref import WeakKeyDictionary

from fanjoin.kernel.values.attachment import PDF, Attachment, is_text

_PER_IMAGE = 1600  # providers scale a larger one down to about this
_PER_PAGE = 2500  # they send a page both as text and as an image

_PAGE = re.compile(rb"/Type\s*/Page\b")
_COMPRESSED_OBJECTS = re.compile(rb"/Type\s*/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)
_MAX_INFLATED_BYTES = 20_000_000

_pages: WeakKeyDictionary[Attachment, int] = WeakKeyDictionary()


def attachment_tokens(attachment: Attachment, bytes_per_token: int) -> int:
    if attachment.media_type == PDF:
        if attachment not in _pages:
            _pages[attachment] = _count_pages(attachment.data)
        return _PER_PAGE * max(_pages[attachment], 1)
    if is_text(attachment):
        return len(attachment.base64) * 3 // 4 // bytes_per_token + 1
    return _PER_IMAGE


def _count_pages(pdf: bytes) -> int:
    pages, room = len(_PAGE.findall(pdf)), _MAX_INFLATED_BYTES
    for found in _COMPRESSED_OBJECTS.finditer(pdf):
        if room <= 0 or (end := pdf.find(b"endstream", found.end())) < 0:
            break
        with suppress(zlib.error):  # it is encrypted
            objects = zlib.decompressobj().decompress(pdf[found.end() : end], room)
            pages, room = pages + len(_PAGE.findall(objects)), room - len(objects)
    return pages
