"""The joiner's reply: an answer, or more of the plan."""

import json
import re
from collections.abc import Collection

from fanjoin.planners.language.answers import AnswerReader, AnswerSink
from fanjoin.planners.language.labels import Label, read_label
from fanjoin.planners.language.plan_parser import Opening, PlanParser
from fanjoin.planners.language.scanner import Reading

_NUMBER = re.compile(r"[ \t*#-]{0,64}(?P<digit>[0-9]?)")
_GAP = re.compile(r"\s{0,64}")


class JoinerParser(PlanParser):
    """The parser of a joiner's reply.

    Once the reply has ended it has an `answer`, or it `replans`, or it said nothing of use.
    """

    def __init__(self, tool_names: Collection[str], sink: AnswerSink | None, next_number: int) -> None:
        super().__init__(tool_names)
        self._next_number = next_number
        self._in_list = False
        self._answer = AnswerReader(self.scanner, sink)
        self.replans = False

    @property
    def answer(self) -> str | None:
        return None if self.replans else self._answer.text

    def _read(self) -> Reading[None]:
        while (yield from self._answer.skip_preamble()):
            opening = yield from self.scanner.attempt(self._unambiguous_opening())
            label = None if opening else (yield from self.scanner.attempt(self._label()))
            if opening or (label and label.kind == "replan"):
                yield from self._replan(opening)
                return
            if label is None:
                self._in_list |= bool((yield from self.scanner.lookahead(self._number())))
                yield from self._answer.read_plain_line()
            elif label.kind == "thought":
                yield from self._answer.read_thought()
            else:
                yield from self._answer.read_rest(label)
                return
        self._read_as_json()

    def _replan(self, opening: Opening | None) -> Reading[None]:
        self._answer.reset()
        self.replans = True
        if opening is None or (yield from self._task(opening)):
            yield from super()._read()

    def _label(self) -> Reading[Label | None]:
        label = yield from read_label(self.scanner)
        if label and label.kind == "action":
            yield from self.scanner.take(_GAP)
            label = yield from read_label(self.scanner)
        if label and (
            label.kind == "replan"
            or self._answer.ends_at(label)
            or (label.kind == "thought" and not self._answer.has_words)
        ):
            return label
        return None

    def _number(self) -> Reading[str]:
        return (yield from self.scanner.take(_NUMBER))["digit"]

    def _unambiguous_opening(self) -> Reading[Opening | None]:
        """A call that cannot be an item of a numbered list in an answer."""
        opening = yield from self._opening()
        if opening is None:
            return None
        following = yield from self.scanner.peek()
        # A list starts at 1, so a line that starts at the number that was asked for is a call.
        as_asked = opening.number == self._next_number > 1 and not self._in_list
        if self._answer.has_words and not as_asked:
            return None
        if opening.name == "finish":  # with bare text in its parentheses, it is the label `Finish(`
            return opening if following in ("$", '"', "'", "[", "{") or opening.number else None
        if opening.name == "join":
            return opening if opening.number and not self._answer.has_words else None
        if opening.fault and following in ("", "\n"):
            return None
        misspelt = not opening.fault and (as_asked or following in ('"', "$"))
        return opening if opening.name in self._tool_names or misspelt else None

    def _read_as_json(self) -> None:
        """Accept `{"action": {"response" or "feedback": ...}}`, which some callers' prompts ask for."""
        text = self._answer.text
        try:
            decision = json.loads(text) if text.startswith("{") else None
        except (ValueError, RecursionError):
            return
        match decision:
            case {"thought": str(), "action": {"response": str(response)}}:
                self._answer.replace(response)
            case {"thought": str(), "action": {"feedback": str()}}:
                self._answer.reset()
                self.replans = True
