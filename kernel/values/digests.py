"""The digest of a call's arguments, without writing a large value out again for each task that takes it."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from fanjoin.kernel.values.convert import (
    EXACT,
    MAX_CHARS,
    Seen,
    TooLarge,
    digest,
    digest_unwritten,
    encode_sorted,
    measured_json,
)
from fanjoin.kernel.values.large import Reader
from fanjoin.kernel.values.memo import Memo, current
from fanjoin.kernel.values.state import is_bulky, state_of

T = TypeVar("T")

_LARGE = 10_000
_LEVELS = 4
_MAX_REMEMBERED = 16


def digest_arguments(args: dict[str, Any]) -> str:
    """The same as `digest(args)`."""
    if (memo := current.get()) is not None and _holds_large(args, 0):
        with suppress(Exception):  # `digest` knows what to do with a value that cannot be written out
            pieces: list[bytes] = []
            return (
                _hash(pieces, memo) if _write(args, 0, pieces, memo) <= MAX_CHARS else digest_unwritten(args)
            )
    return digest(args)


def digest_reader(memo: Memo) -> Reader:
    seen: Seen = {}
    version = memo.version
    return Reader(
        lambda item, depth: measured_json(item, depth, seen=seen, style=EXACT),
        lambda part, depth: memo.version == version and _piece(part, depth, memo, seen),
    )


def _is_large(value: Any) -> bool:
    return len(value) >= _LARGE if type(value) is str else is_bulky(value)


def _holds_large(value: Any, depth: int) -> bool:
    """Whether it is a small list or dict, such as a plan writes, with something large in it."""
    if depth == _LEVELS or type(value) not in (dict, list, tuple) or is_bulky(value):
        return False
    if type(value) is dict and not all(type(key) is str for key in value):
        return False
    parts = value.values() if type(value) is dict else value
    return any(_is_large(each) or _holds_large(each, depth + 1) for each in parts)


def _write(value: Any, depth: int, pieces: list[bytes], memo: Memo) -> int:
    """Add the JSON that `digest` hashes, and give the length by which `to_json` judges it."""
    if not _holds_large(value, depth):
        piece, length = _piece(value, depth, memo, {})
        pieces.append(piece)
        return length
    is_dict, length = type(value) is dict, 2
    names: Iterable[Any] = sorted(value) if is_dict else range(len(value))
    pieces.append(b"{" if is_dict else b"[")
    for number, name in enumerate(names):
        pieces.append(((", " if number else "") + (f"{json.dumps(name)}: " if is_dict else "")).encode())
        length += (len(name) if is_dict else 0) + _write(value[name], depth + 1, pieces, memo)
    pieces.append(b"}" if is_dict else b"]")
    return length


def _piece(value: Any, depth: int, memo: Memo, seen: Seen) -> tuple[bytes, int]:
    def whole() -> tuple[bytes, int]:
        try:
            plain, length = measured_json(value, depth, seen=seen, style=EXACT)
        except TooLarge:  # that too is worth remembering
            return b"", MAX_CHARS + 1
        return encode_sorted(plain).encode(), length

    key = _is_large(value) and (value if type(value) is str else state_of(value))
    return _remembered(memo, (key, depth, memo.version), whole) if key else whole()


def _hash(pieces: list[bytes], memo: Memo) -> str:
    """Calls that differ only after their last large piece share the hashing up to there."""
    end = max((number for number, each in enumerate(pieces, 1) if len(each) >= _LARGE), default=0)
    start = tuple(pieces[:end])
    hashed = _remembered(memo, start, lambda: hashlib.blake2b(b"".join(start), digest_size=16)).copy()
    hashed.update(b"".join(pieces[end:]))
    return hashed.hexdigest()


def _remembered(memo: Memo, key: object, make: Callable[[], T]) -> T:
    written = memo.written
    found: T = written.pop(key, None) or make()
    written[key] = found  # as the last, so that the first is the one unused for longest
    if len(written) > _MAX_REMEMBERED:
        del written[next(iter(written))]
    return found
