"""A run's attachments, each of which is sent with the first message that holds its label."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace

from fanjoin.kernel.models.model import Message
from fanjoin.kernel.values.attachment import LABEL, MAX_ATTACHMENT_BYTES, Attachment, with_labels
from fanjoin.kernel.values.convert import data_fields

# Providers refuse a whole request that has more images, or is much larger.
_MAX_COUNT = 100
_MAX_BASE64_CHARS = MAX_ATTACHMENT_BYTES * 4 // 3 + 4 * _MAX_COUNT  # each may be padded

_NOT_SHOWN = "\n(Not shown, as there are too many attachments: {})"


class Attachments:
    """Those of one run, by id. So a label that a tool or a model makes up reaches no other run's.

    Args:
        results: Gives the values of the run's calls so far. They are searched only for a label that is not
            known yet, so a run without attachments pays nothing for each call.
    """

    __slots__ = ("_known", "_results")

    def __init__(self, results: Callable[[], Iterable[object]]) -> None:
        self._results = results
        self._known: dict[str, Attachment] = {}

    def add(self, attachments: Iterable[Attachment]) -> None:
        for each in attachments:
            self._known[each.id] = each

    def add_from(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.add(message.attachments)
            for call in message.calls:
                self.add(call.attachments)

    def find(self, id: str) -> Attachment | None:
        if id not in self._known:
            self._search_results()
        return self._known.get(id)

    def attach(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Give each message the attachments that it names, unless an earlier one has them."""
        if not any(each.attachments or LABEL.search(each.text) for each in messages):
            return messages
        self.add_from(messages)
        named = [LABEL.findall(each.text) if each.role in ("user", "tool") else [] for each in messages]
        if any(id not in self._known for ids in named for id in ids):
            self._search_results()
        wanted = [
            [*message.attachments, *(self._known[id] for id in ids if id in self._known)]
            for message, ids in zip(messages, named, strict=True)
        ]
        fitting, sent = _latest_that_fit(wanted), set[str]()
        attached = []
        for message, attachments in zip(messages, wanted, strict=True):
            new = {each.id: each for each in attachments if each.id not in sent}
            sent |= new.keys()
            attached.append(_with(message, new, fitting) if attachments else message)
        return tuple(attached)

    def _search_results(self) -> None:
        self.add(attachments_in(list(self._results())))


def require_one_request(attachments: Sequence[Attachment]) -> None:
    if len(_latest_that_fit([attachments])) < len(set(attachments)):
        raise ValueError(f"a question may have at most {_MAX_COUNT} attachments, of 20 MB together")


def attachments_in(value: object) -> Iterator[Attachment]:
    """Those in the parts of a value that a model may see."""
    unread, seen = [value], dict[int, object]()
    while unread:
        if isinstance(each := unread.pop(), str | int | float | None) or id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, Attachment):
            yield each
        elif isinstance(each, list | tuple | deque | Set):
            unread += reversed(list(each))
        else:
            with suppress(Exception):  # reading a tool's value can run its code
                unread += reversed(list((data_fields(each) or {}).values()))


def _latest_that_fit(wanted: Sequence[Sequence[Attachment]]) -> set[str]:
    fitting, room = set[str](), _MAX_BASE64_CHARS
    for each in (each for attachments in reversed(wanted) for each in attachments):
        if each.id not in fitting and len(fitting) < _MAX_COUNT and len(each.base64) <= room:
            fitting.add(each.id)
            room -= len(each.base64)
    return fitting


def _with(message: Message, new: dict[str, Attachment], fitting: set[str]) -> Message:
    repeated = [each for each in message.attachments if each.id not in new and each.id not in message.text]
    text = with_labels(message.text, repeated)
    if left_out := ", ".join(str(new[id]) for id in new if id not in fitting):
        text += _NOT_SHOWN.format(left_out)
    return replace(message, text=text, attachments=tuple(new[id] for id in new if id in fitting))
