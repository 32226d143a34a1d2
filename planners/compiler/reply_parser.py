"""A reply of the planner or the joiner: an answer, or lines of a plan."""

import json
import re
from collections.abc import Collection, Container
from typing import Any

from fanjoin.planners.language.answers import AnswerReader, AnswerSink
from fanjoin.planners.language.call_parser import CallParser, Opening
from fanjoin.planners.language.identifiers import NAME_CHARS
from fanjoin.planners.language.labels import Label, read_label
from fanjoin.planners.language.plan_parser import PlanParser
from fanjoin.planners.language.scanner import Reading
from fanjoin.planners.language.statements import Expression

_NUMBER = re.compile(r"[ \t*#-]{0,64}(?P<digit>[0-9]?)")
_GAP = re.compile(r"\s{0,64}")
_VALUE_STARTS = ("$", '"', "'", "[", "{")
_WORD = re.compile(rf"[{NAME_CHARS}]{{0,128}}")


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
            elif label and self._is_final(label):
                yield from self._answer.read_rest(label)
                return
        self._read_as_json()

    def _replan(self, opening: Opening | None, *, is_labelled: bool) -> Reading[None]:
        return self._read_lines(opening)

    def _is_final(self, label: Label) -> bool:
        """Whether all that follows an answer's label is the answer."""
        return True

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
        as_asked = self._is_as_asked(opening.number)
        if self._answer.has_words and not as_asked:
            return False
        if opening.name == "finish":  # with bare text in its parentheses, it is the label `Finish(`
            return following in _VALUE_STARTS or bool(opening.number)
        if opening.name == "join":
            return bool(opening.number) and not self._answer.has_words
        if opening.fault and following in ("", "\n"):
            return False
        misspelt = not opening.fault and (as_asked or following in ('"', "$"))
        return opening.name in self._tool_names or misspelt

    def _is_as_asked(self, number: int) -> bool:
        """A list starts at 1, so a line that starts at the next free number is a call."""
        return number == self._next_number > 1 and not self._in_list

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
    """The parser of either role's reply. In a planner's, a task begins the plan whatever stands before it.

    A line that calls no tool, such as `1. x = 5` or `1. $2`, may as well be part of an answer. It is taken
    for that, unless the next line proves that a plan has begun.
    """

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
        self._words: list[str] = []
        """The lines so far that are surely no part of a plan."""
        self._doubtful: list[Opening] = []
        """The lines since then that may be."""
        self._is_doubtful = False

    def _is_final(self, label: Label) -> bool:
        return not (self._is_planner and label.ambiguous and not label.unclosed)

    def _replan(self, opening: Opening | None, *, is_labelled: bool) -> Reading[None]:
        for line in self._words:
            self._prose_seen.add(line)
            self._found += self._unread_code(line) if self._is_planner else ()
        for earlier in self._doubtful:
            assert earlier.read is not None
            if opening and not 0 < opening.number <= earlier.number:
                self._any_task = True
                self._prose_seen.add_task()
                self._give_line(earlier, *earlier.read)
            else:
                self._prose_seen.add("#")
        self._prose_seen.is_excused = is_labelled
        return self._read_lines(opening)

    def _plain_line(self) -> Reading[bool]:
        start, is_doubtful, self._is_doubtful = self.scanner.offset, self._is_doubtful, False
        if is_doubtful:
            while self.scanner.offset < self._doubtful[-1].start + len(_source_of(self._doubtful[-1])):
                yield from self._answer.read_plain_line()
            return False
        yield from super()._plain_line()
        _, was_thinking, line = self.scanner.since(start).rpartition("</think>")
        if was_thinking:
            self._words.clear()
        if line.strip() and not line.lstrip().startswith(("```", "~~~")):
            self._words += [*map(_source_of, self._doubtful), line]
            self._doubtful.clear()
        # A numbered line that calls a tool is no prose, whatever else it holds.
        return self._is_planner and any(each.number for each in self._unread_code(line))

    def _begins_plan(self, opening: Opening) -> Reading[bool]:
        if not self._answer.begun:
            self._words.clear()  # they have proved to be thinking
        is_as_asked = self._is_as_asked((self._doubtful or [opening])[0].number)
        may_begin = self._is_planner or is_as_asked or not self._words
        if opening.read is not None:
            return may_begin and self._expression_begins_plan(opening, is_as_asked=is_as_asked)
        if opening.name == "finish" and not opening.number:  # with words in its parentheses, it is a label
            is_literal = (yield from self.scanner.peek()) in _VALUE_STARTS
            return (is_literal and (bool(self._doubtful) or not self._words)) or (
                yield from self._is_computed()
            )
        if opening.name == "join":
            return not self._words or (self._is_planner and self.scanner.previous == "(")
        if opening.fault and (yield from self.scanner.peek()) in (
            "",
            "\n",
        ):  # a tool's name, as a list's item
            return False
        if self._words and self.scanner.since(opening.start).endswith(" ("):  # or with a remark in brackets
            return may_begin and (
                (yield from self.scanner.peek()) in _VALUE_STARTS or (yield from self._is_computed())
            )
        if self._is_planner or (self._doubtful and may_begin):
            return True
        return (yield from super()._begins_plan(opening))

    def _expression_begins_plan(self, opening: Opening, *, is_as_asked: bool) -> bool:
        text = self.scanner.since(opening.start)
        is_first_call = self._is_planner and "(" in text and not (self._words or self._doubtful)
        if self._names.calls_in(text) or ((is_as_asked or is_first_call) and not opening.is_literals):
            return True
        if _source_of(opening):
            self._is_doubtful = True
            self._doubtful.append(opening)
            self._names.written |= {opening.number, opening.variable}
        return False

    def _is_computed(self) -> Reading[bool]:
        """Whether a call, an f-string, a keyword or a line's name comes next."""
        start = self.scanner.offset
        word, following = (yield from self.scanner.take(_WORD)).group(), self.scanner.next
        self.scanner.rewind(start)
        is_code = following in ("(", "=") or (word == "f" and following in ("'", '"'))
        return bool(word) and (is_code or self._names.is_line(word))


def _source_of(line: Opening) -> str:
    """Empty unless it is an expression."""
    return line.read[0].source if line.read and isinstance(line.read[0], Expression) else ""
