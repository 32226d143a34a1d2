"""Values as text within a number of characters, for prompts and messages."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

from fanjoin.kernel.values.attachment import LABEL, Attachment
from fanjoin.kernel.values.convert import (
    MAX_DEPTH,
    Style,
    count_mark,
    encode_json,
    is_small_number,
    key_text,
    to_json,
    to_text,
)
from fanjoin.kernel.values.foreign import Rows

_LONG_TEXT = 50_000
_CONTAINERS = (list, tuple, dict, Rows)
_MOST_FIELDS = 100  # a mapping with more is shortened like a list
_LEAST_SHARE = 60  # characters; in fewer, a shortened value would be all marks
_LONGEST_LABEL = 200
_FOR_PROMPTS = Style(keeps=(Decimal, Fraction, Rows))
_encode_strictly = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def preview(value: object, limit: int) -> str:
    """`to_text`, shortened. A list keeps whole items and gives its length, also within a record.

    Its cost depends on `limit`, not on the size of a list or mapping.
    """
    if type(value) is str or is_small_number(value):
        return shorten(str(value), limit)
    plain = value if _is_container(value) else to_json(value, style=_FOR_PROMPTS)
    try:
        return shorten(plain if isinstance(plain, str) else _abridged(plain, limit, 0), limit)
    except Exception:  # reading a tool's value can run its code
        return shorten(to_text(value), limit)


def quoted_preview(plain: Any, limit: int) -> str:
    """Shortened JSON. Of a very long text, only the two ends are written out."""
    if type(plain) is not str or len(plain) < max(_LONG_TEXT, 2 * limit):
        return shorten(encode_json(plain), limit)
    return shorten(encode_json(plain[:limit] + plain[-limit:]), limit, len(plain))


def fair_share(lengths: list[int], total: int) -> int:
    """The length to which the longest must be cut, so that all together are not over `total`."""
    room = total
    for done, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - done)):
            return max(share, 1)
        room -= length
    return total


def first_that_fit(texts: Iterable[str | None], room: int) -> list[str]:
    """With two characters between each and the next. `None` stands for a text that is too long."""
    taken = []
    for text in texts:
        if text is None or (room := room - len(text) - 2) < 0:
            break
        taken.append(text)
    return taken


def shorten(text: str, limit: int, length: int | None = None) -> str:
    """At most `limit` characters, with a mark where the middle was left out.

    Args:
        length: What the mark says, if `text` is only the two ends of a longer one.
    """
    if len(text) <= limit:
        return text
    mark = f" [... shortened from {length or len(text):,} characters ...] "
    room = limit - len(mark)
    if room <= 0:
        return text[: limit - 1] + "…"
    tail = room // 4
    return text[: room - tail] + mark + text[len(text) - tail :]


def _is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS) and not hasattr(value, "_fields")


def _abridged(value: Any, limit: int, depth: int) -> str:
    """JSON, with marks where parts are left out. It is over `limit` only if that is too small for a mark."""
    if (whole := _json_within(value, limit)) is not None:
        return whole
    if not _is_container(value) and not _is_container(value := to_json(value, style=_FOR_PROMPTS)):
        return quoted_preview(value, max(limit, _LEAST_SHARE // 4))
    is_record = isinstance(value, dict)
    brackets, unit = ("{}", "keys") if is_record else ("[]", "items")
    # In a list such as [page, screenshot], the long text must not crowd out the attachment.
    if len(value) <= _MOST_FIELDS and depth < MAX_DEPTH and (is_record or _has_attachment(value)):
        keys = [_key(each) if is_record else "" for each in value]
        parts = list(value.values() if is_record else value)
        fields = [_json_within(each, limit) for each in parts]
        room = limit - sum(len(key) + 2 for key in keys)
        share = fair_share([limit if each is None else len(each) for each in fields], room)
        if share >= (_LEAST_SHARE if is_record else _LONGEST_LABEL):
            texts = [key + _abridged(each, share, depth + 1) for key, each in zip(keys, parts, strict=True)]
            return brackets[0] + ", ".join(texts) + brackets[1]

    room = limit - len(count_mark(len(value), len(value), unit)) - 2

    items = value.head() if isinstance(value, Rows) and value.is_huge else value

    def entries() -> Iterator[tuple[str, Any]]:
        return ((_key(key), value[key]) for key in value) if is_record else (("", each) for each in items)

    texts = first_that_fit(
        ((text := _json_within(each, room)) and key + text for key, each in entries()), room
    )
    if value and not texts and depth < MAX_DEPTH:  # a part of the first tells more than nothing
        key, first = next(entries())
        if (room := room - len(key) - 2) >= _LEAST_SHARE:
            texts = [key + _abridged(first, room, depth + 1)]
    if len(texts) < len(value):
        texts.append(count_mark(len(texts), len(value), unit))
    return brackets[0] + ", ".join(texts) + brackets[1]


def _has_attachment(items: Any) -> bool:
    return not isinstance(items, Rows) and any(
        isinstance(each, Attachment) or (type(each) is str and LABEL.match(each)) for each in items
    )


def _key(key: object) -> str:
    return f"{encode_json(key_text(key))}: "


def _json_within(value: Any, limit: int) -> str | None:
    """Its JSON, if that is not over `limit`. A value that is far larger is not written out to learn that."""
    if not _may_fit(value, limit):
        return None
    try:
        text = _encode_strictly(plain := to_json(value, style=_FOR_PROMPTS))
    except TypeError:  # it holds a decimal or a table, which may be far larger than it looked
        if not _may_fit(plain, limit):
            return None
        text = _prompt_json(plain)
    return text if len(text) <= limit else None


def _may_fit(value: Any, limit: int) -> bool:
    room, unseen = limit, [value]
    while unseen and room >= 0:
        if isinstance(each := unseen.pop(), str):
            room -= len(each)
        elif not _is_container(each):
            continue
        elif type(each) is Rows and (each.is_huge or 2 * each.cells > room):
            return False
        elif (room := room - 2 * len(each)) >= 0:
            unseen += each.values() if isinstance(each, dict) else each
    return room >= 0


def _prompt_json(plain: Any) -> str:
    """A decimal is a number here, with all its digits. Python's encoder cannot write that."""
    with suppress(TypeError):
        return _encode_strictly(plain)
    if isinstance(plain, dict):
        return "{" + ", ".join(_key(key) + _prompt_json(each) for key, each in plain.items()) + "}"
    if isinstance(plain, list):
        return "[" + ", ".join(map(_prompt_json, plain)) + "]"
    return _prompt_json(to_json(plain[:], style=_FOR_PROMPTS)) if isinstance(plain, Rows) else str(plain)
