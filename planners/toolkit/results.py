"""Keeping results within a model's context, whose size is known only once the provider refuses a request."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import Task
from fanjoin.kernel.values.convert import fair_share
from fanjoin.planners.toolkit.prompting import outcome, outcomes

_LEAST_CHARS = 150


class Results:
    """The results that a planner has shown to its model, so that they and nothing else can be cut.

    The planner's own messages stay as they are, and `within` applies the cuts to each request.
    """

    __slots__ = ("_cuts", "_question", "_writers")

    def __init__(self, question: str = "") -> None:
        self._question = question
        self._writers: dict[str, Callable[[int], str]] = {}
        """For each text that was shown, what writes it again within a number of characters."""
        self._cuts: dict[str, str] = {}

    def show(
        self, tasks: Sequence[Task], *, each: int, total: int, quoted: bool = False, sliceable: bool = False
    ) -> list[str]:
        """Their `outcomes`. Only one that stands unchanged in a message can be cut later."""
        texts = outcomes(tasks, each=each, total=total, quoted=quoted, sliceable=sliceable)
        for task, text in zip(tasks, texts, strict=True):
            if len(text) > _LEAST_CHARS and text not in self._question:
                self._writers[text] = partial(outcome, task, quoted=quoted, sliceable=sliceable)
        return texts

    def within(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages with the cuts made so far."""
        if not self._cuts:
            return messages
        return [replace(each, text=self._cut(each.text)) if _is_given(each) else each for each in messages]

    def make_room(self, messages: Sequence[Message]) -> bool:
        """Cut the results in these messages to a third, longest first. Tell whether any got shorter."""
        given = [each.text for each in messages if _is_given(each)]
        sizes = {
            text: len(self._cuts.get(text, text))
            for text in self._writers
            if any(text in each for each in given)
        }
        limit = max(fair_share(list(sizes.values()), sum(sizes.values()) // 3), _LEAST_CHARS)
        cuts = {text: self._writers[text](limit) for text, size in sizes.items() if size > limit}
        # Longest first, since one result may hold another.
        self._cuts = dict(sorted((self._cuts | cuts).items(), key=lambda cut: -len(cut[0])))
        return bool(cuts)

    def _cut(self, text: str) -> str:
        for whole, shorter in self._cuts.items():
            text = text.replace(whole, shorter)
        return text


def _is_given(message: Message) -> bool:
    return message.role in ("user", "tool")
