"""The joiner's reply: an answer, or more of the plan."""

import json
import re
from collections.abc import Iterable

from fanjoin.planners.compiler.plan_parser import Opening, PlanParser
from fanjoin.planners.syntax.answers import AnswerReader, Audience
from fanjoin.planners.syntax.labels import Label, read_label
from fanjoin.planners.syntax.scanner import Reading

_GAP = re.compile(r"\s{0,64}")


class JoinerParser(PlanParser):
    """Once the reply has ended it has an `answer`, or it `replans`, or it said nothing of use."""

    def __init__(self, tool_names: Iterable[str], audience: Audience | None) -> None:
        super().__init__(tool_names)
        self._answer = AnswerReader(self.scanner, audience)
        self.replans = False

    @property
    def answer(self) -> str | None:
        return None if self.replans else self._answer.text

    def _read(self) -> Reading[None]:
        while (yield from self._answer.skip_preamble()):
            opening = yield from self.scanner.attempt(self._sure_opening())
            label = None if opening else (yield from self.scanner.attempt(self._label()))
            if opening or (label and label.kind == "replan"):
                yield from self._replan(opening)
                return
            if label is None:
                yield from self._answer.read_plain_line()
            elif label.kind == "thought":
                yield from self._answer.read_thought()
            else:
                yield from self._answer.read_rest(label)
                return
        self._read_as_json()

    def _replan(self, opening: Opening | None) -> Reading[None]:
        self._answer.withdraw()
        self.replans = True
        if opening is None or (yield from self._task(opening)):
            yield from super()._read()

    def _label(self) -> Reading[Label | None]:
        label = yield from read_label(self.scanner)
        if label and label.kind == "action":
            yield from self.scanner.take(_GAP)
            label = yield from read_label(self.scanner)
        if label and (
            label.kind in ("answer", "replan") or (label.kind == "thought" and not self._answer.begun)
        ):
            return label
        return None

    def _sure_opening(self) -> Reading[Opening | None]:
        """A call that cannot be an item of a numbered list in an answer."""
        opening = yield from self._opening()
        if opening is None:
            return None
        following = yield from self.scanner.peek()
        if opening.name == "finish":  # with bare text in its parentheses, it is the label `Finish(`
            return opening if following in ("$", '"', "'", "[", "{") or opening.number else None
        if opening.name == "join":
            return opening if opening.number and not self._answer.begun else None
        if opening.fault and following in ("", "\n"):
            return None
        return opening if opening.name in self._tool_names else None

    def _read_as_json(self) -> None:
        """Prompts written for structured output get `{"action": {"response" or "feedback": ...}}`."""
        text = self._answer.text
        try:
            decision = json.loads(text) if text.startswith("{") else None
        except (ValueError, RecursionError):
            return
        match decision:
            case {"thought": str(), "action": {"response": str(response)}}:
                self._answer.replace(response)
            case {"thought": str(), "action": {"feedback": str()}}:
                self._answer.withdraw()
                self.replans = True
