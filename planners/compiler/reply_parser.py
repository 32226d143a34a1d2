"""A reply of the planner or the joiner: an answer, or lines of a plan."""

import json
import re
from collections.abc import Collection, Container
from typing import Any

from fanjoin.planners.language.answers import AnswerReader, AnswerSink
from fanjoin.planners.language.call_parser import CallParser, Opening
from fanjoin.planners.language.labels import Label, read_label
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.language.scanner import Reading

_NUMBER = re.compile(r"[ \t*#-]{0,64}(?P<digit>[0-9]?)")
_GAP = re.compile(r"\s{0,64}")
_WORD = re.compile(r"\w{0,128}")


class JoinerParser(CallParser):
    """The parser of a joiner's reply, in which a numbered list may well be part of the answer.

    Once the reply has ended it has an `answer`, or it `replans`, or it said nothing of use. By itself it
    reads replies that were recorded in journal format 1.
    """

    def __init__(
        self, tool_names: Collection[str], sink: AnswerSink | None, next_number: int, **options: Any
    ) -> None:
        super().__init__(tool_names, **options)
        self._next_number = next_number
        self._in_list = False
        self._answer = AnswerReader(self.scanner, sink)

    @property
    def answer(self) -> str | None:
        return None if self.replans else self._answer.text

    def _read(self) -> Reading[None]:
        while (yield from self._answer.skip_preamble()):
            opening = yield from self.scanner.attempt(self._unambiguous_opening())
            label = None if opening else (yield from self.scanner.attempt(self._label()))
            if (
                opening
                or (label and label.kind == "replan")
                or (not label and (yield from self._plain_line()))
            ):
                self._answer.reset()
                self.replans = True
                yield from self._replan(opening, is_labelled=label is not None)
                return
            if label and label.kind == "thought":
                yield from self._answer.read_thought()
            elif label:
                yield from self._answer.read_rest(label)
                return
        self._read_as_json()

    def _replan(self, opening: Opening | None, *, is_labelled: bool) -> Reading[None]:
        return self._read_lines(opening)

    def _plain_line(self) -> Reading[bool]:
        """Read a line as part of the answer, and tell whether it proved to be the start of a plan."""
        self._in_list |= bool((yield from self.scanner.lookahead(self._number())))
        yield from self._answer.read_plain_line()
        return False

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
        opening = yield from self._opening()
        return opening if opening and (yield from self._begins_plan(opening)) else None

    def _begins_plan(self, opening: Opening) -> Reading[bool]:
        """Whether it is a call that cannot be an item of a numbered list in an answer."""
        following = yield from self.scanner.peek()
        as_asked = self._is_as_asked(opening)
        if self._answer.has_words and not as_asked:
            return False
        if opening.name == "finish":  # with bare text in its parentheses, it is the label `Finish(`
            return following in ("$", '"', "'", "[", "{") or bool(opening.number)
        if opening.name == "join":
            return bool(opening.number) and not self._answer.has_words
        if opening.fault and following in ("", "\n"):
            return False
        misspelt = not opening.fault and (as_asked or following in ('"', "$"))
        return opening.name in self._tool_names or misspelt

    def _is_as_asked(self, opening: Opening) -> bool:
        """A list starts at 1, so a line that starts at the next free number is a call."""
        return opening.number == self._next_number > 1 and not self._in_list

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


class ReplyParser(JoinerParser, PlanParser):
    """The parser of either role's reply. In a planner's, a task begins the plan whatever stands before it."""

    def __init__(
        self,
        tool_names: Collection[str],
        sink: AnswerSink | None,
        next_number: int,
        known: Container[int | str],
        *,
        is_planner: bool,
    ) -> None:
        super().__init__(tool_names, sink, next_number, known=known, previews=sink is not None)
        self._is_planner = is_planner
        self._is_value_line = False

    def _replan(self, opening: Opening | None, *, is_labelled: bool) -> Reading[None]:
        self._prose_seen.is_excused = is_labelled
        return self._read_lines(opening)

    def _plain_line(self) -> Reading[bool]:
        start, is_value, self._is_value_line = self.scanner.offset, self._is_value_line, False
        yield from self._answer.read_plain_line() if is_value else super()._plain_line()
        if is_value:
            return False
        self._prose_seen.add(line := self.scanner.since(start))
        return self._is_planner and self._reject_if_meant_as_code(line)

    def _begins_plan(self, opening: Opening) -> Reading[bool]:
        if opening.is_value:  # it is part of the answer, unless a task comes that uses it
            self._keep_value(opening)
            self._is_value_line = self._is_planner or self._is_as_asked(opening)
            self._next_number += self._is_value_line
            return False
        if opening.name == "finish" and not opening.number and (yield from self._is_computed()):
            return self._is_planner or not self._answer.has_words
        if self._is_planner and (opening.number or self._answer.has_words):
            return not (opening.fault and self._answer.has_words and (yield from self.scanner.peek()) in "\n")
        if opening.read is None:
            return (yield from super()._begins_plan(opening))
        # An answer may list sums of money, or show a calculation.
        text = self.scanner.since(opening.start)
        is_first = not self._answer.has_words or (bool(self._names.unused) and not self._in_list)
        is_code = bool(self._names.calls_in(text)) or (
            self._names.refers(text) and any(each in text for each in "([")
        )
        return self._is_as_asked(opening) or (is_first and is_code)

    def _is_computed(self) -> Reading[bool]:
        """Whether a call, an f-string or a line's name follows `finish(`."""
        start = self.scanner.offset
        word, following = (yield from self.scanner.take(_WORD)).group(), self.scanner.next
        self.scanner.rewind(start)
        return bool(word) and (
            following == "(" or (word == "f" and following in "\"'") or self._names.is_line(word)
        )
