"""The values that a step or a schema offers as arguments. Only the start of a large value is read."""

import re
import zlib
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any

from fanjoin.kernel.prediction.steps import Said, Step

MAX_FIELDS = 300
MAX_ITEMS = 64
MAX_TEXT = 4000

_MASKED_SECRET = "*" * 10  # as pydantic writes a `SecretStr`
_WORD = re.compile(r"#?\w+(?:[-.@/:+]+\w+)*", re.ASCII)
_ID_MARK = re.compile(r"[\d@_/]")
_FIELD_NAME = re.compile(r"[$@]?[^\W\d][^\d\s]*\d?")


def digest(text: str, seed: int = 0) -> int:
    """A hash that is the same in every process."""
    return zlib.crc32(text.encode(errors="replace"), seed)


def frozen(value: Any, room: int = MAX_ITEMS) -> Hashable:
    """A key that is equal for equal JSON values. A value with too many parts equals no other."""
    if not isinstance(value, dict | list):
        return (value,) if isinstance(value, bool) else value
    parts: list[Hashable] = []
    queue = [value]
    for part in queue:
        if not isinstance(part, dict | list):
            parts.append(frozen(part))
        elif len(queue) + len(part) > room:
            return object()
        elif isinstance(part, dict):
            parts.append(("dict", *sorted(part)))
            queue += [part[name] for name in sorted(part)]
        else:
            parts.append(("list", len(part)))
            queue += part
    return tuple(parts)


def shape(word: str) -> str:
    """The kinds of character in a word, and its length if it looks like a code."""
    if word.isalpha() and word.islower():
        return "a"
    kinds = {"9" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in word}
    return "@" if "@" in kinds else "".join(sorted(kinds)) + ("" if "a" in kinds else str(len(word)))


def ends(text: str) -> str:
    """A long text without its middle, since a request comes before or after what was pasted in."""
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}\n{text[-MAX_TEXT // 2 :]}"


@dataclass(eq=False)
class Item:
    """The fields of a step outside any list, or those of one item of a list, by the hash of their path."""

    parent: "Item | None" = None
    place: str = "only"
    fields: dict[int, Any] = field(default_factory=dict)

    def get(self, path: int) -> Any:
        """Its own field, or that of an item that it lies within."""
        item: Item | None = self
        while item and path not in item.fields:
            item = item.parent
        return item and item.fields[path]


def items_of(step: Step) -> list[Item]:
    """The step's items, outermost first. An id in a text counts as an item, with its shape for a path."""
    root = Item()
    if isinstance(step, Said):
        return _ids_in(step.text, root)
    items = [root, *(_ids_in(step.result, root) if isinstance(step.result, str) else [])]
    queue = deque([(step.result, digest("result"), root), (step.args, digest("args"), root)])
    room = MAX_FIELDS
    while queue:
        value, path, item = queue.popleft()
        if not isinstance(value, dict | list):
            if value not in (None, "", _MASKED_SECRET) and not isinstance(value, bool):
                item.fields[path] = value
            continue
        if item is root and value and room > MAX_FIELDS - MAX_ITEMS:
            item.fields[path] = value
        pairs = value.items() if isinstance(value, dict) else zip(repeat(""), value)
        parts = list(islice(pairs, min(room, MAX_ITEMS)))
        room -= len(parts)
        is_record = all(_FIELD_NAME.fullmatch(key[:80]) for key, _ in parts)
        if is_record:
            queue += [(part, digest(f".{key[:80]}", path), item) for key, part in parts]
            if item is not root:
                continue
        for index, (key, part) in enumerate(parts):
            items.append(inner := Item(item, _place(index, len(value))))
            if isinstance(value, dict):
                inner.fields[digest("{}", path)] = key
            if not is_record:
                queue.append((part, digest("[]", path), inner))
    return items


def _ids_in(text: str, root: Item) -> list[Item]:
    words = [word for word in dict.fromkeys(_WORD.findall(ends(text))) if _ID_MARK.search(word)][:MAX_ITEMS]
    return [Item(root, "id", {digest(shape(w)): w for w in (word, word.lstrip("#"))}) for word in words]


def _place(index: int, length: int) -> str:
    return "only" if length == 1 else "last" if index == length - 1 else str(min(index, 5))


def defaults_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    parameters = (schema.get("properties") or {}).items()
    return {
        name: each["default"] for name, each in parameters if isinstance(each, dict) and "default" in each
    }


def constant_digest(value: Any) -> int:
    """Long enough to tell a schema's constants apart, and too short to recover a value from."""
    return digest(repr(frozen(value))) & 0xFFFF


def constants_of(schema: Mapping[str, Any], parameter: str) -> dict[int, Any]:
    """The values that the schema names for a parameter, by their digests."""

    def listed(part: Mapping[str, Any], key: str) -> list[Any]:
        return found if isinstance(found := part.get(key), list) else []

    def named(part: Any, depth: int) -> Iterator[Any]:
        if not isinstance(part, Mapping) or depth > 3:
            return
        yield from (part[key] for key in ("default", "const") if key in part)
        yield from listed(part, "enum")
        kinds = str(part.get("type"))
        yield from (True, False) if "boolean" in kinds else ()
        yield from (None,) if "null" in kinds else ()
        target = (schema.get("$defs") or {}).get(str(part.get("$ref")).rpartition("/")[2])
        for inner in (target, *listed(part, "anyOf"), *listed(part, "oneOf"), *listed(part, "allOf")):
            yield from named(inner, depth + 1)

    values = named((schema.get("properties") or {}).get(parameter), 0)
    return {constant_digest(value): value for value in islice(values, MAX_FIELDS)}
