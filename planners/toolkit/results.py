"""Keeping results within a model's context, whose size is known only once the provider refuses a request."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from fanjoin.kernel.conversation.showing import MAX_CHARS, shorter_records
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.records import Task
from fanjoin.kernel.run import Run
from fanjoin.kernel.values.attachment import LABEL
from fanjoin.kernel.values.previews import fair_share, preview
from fanjoin.planners.toolkit.prompting import outcome, outcomes

_SHORT_CHARS = 150
_LEAST_CHARS = 40  # too few for `shorten`'s mark, so all of them go to the start of the result


class Results:
    """The results that a planner has shown to its model, so that they can be cut.

    So can the calls of earlier turns, and nothing else. The planner's own messages stay as they are, and
    `within` applies the cuts to each request.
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
            if len(text) > _LEAST_CHARS:
                self._allow(text, partial(outcome, task, quoted=quoted, sliceable=sliceable))
        return texts

    def add(self, value: object, limit: int, write: Callable[[object, int], str] = preview) -> None:
        """Let a value be cut that is shown as `write` gives it."""
        self._allow(write(value, limit), partial(write, value))

    def within(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages with the cuts made so far."""
        if not self._cuts:
            return messages
        return [replace(each, text=self._cut(each.text)) if _is_given(each) else each for each in messages]

    def make_room(self, run: Run, messages: Sequence[Message]) -> bool:
        """Cut the results in these messages to a third, longest first. Tell whether any got shorter."""
        given = [each.text for each in messages if _is_given(each)]
        history = run.history
        for each in history:
            if each.role == "tool" and each.text in given:
                self.add(each.text, len(each.text))

        def sizes(texts: Iterable[str]) -> dict[str, int]:
            return {
                text: len(self._cuts.get(text, text)) for text in texts if any(text in each for each in given)
            }

        results, records = sizes(self._writers), sizes(shorter_records(history, run.tools, MAX_CHARS))
        lengths = [*results.values(), sum(records.values())]  # the records share their room
        share = fair_share(lengths, sum(lengths) // 3)
        for limit in (max(share, _SHORT_CHARS), _LEAST_CHARS):
            cuts = {text: self._writers[text](limit) for text, size in results.items() if size > limit}
            if lengths[-1] > limit:
                shorter = shorter_records(history, run.tools, limit)
                cuts |= {text: shorter[text] for text, size in records.items() if len(shorter[text]) < size}
            cuts |= self._without_attachments(map(self._cut, given))
            if cuts:
                break
        # Longest first, since one result may hold another.
        self._cuts = dict(sorted((self._cuts | cuts).items(), key=lambda cut: -len(cut[0])))
        return bool(cuts)

    def _without_attachments(self, texts: Iterable[str]) -> dict[str, str]:
        """All but the latest third of the results' attachments lose the label that brings them along."""
        named = dict.fromkeys(found[0] for text in texts for found in LABEL.finditer(text))
        labels = [each for each in named if each not in self._question]
        return {each: f"[no room to show {each[1:]}" for each in labels[: len(labels) - len(labels) // 3]}

    def _allow(self, text: str, write: Callable[[int], str]) -> None:
        if len(text) > _LEAST_CHARS and text not in self._question:
            self._writers[text] = write

    def _cut(self, text: str) -> str:
        for whole, shorter in self._cuts.items():
            text = text.replace(whole, shorter)
        return text


def _is_given(message: Message) -> bool:
    return message.role in ("user", "tool")
