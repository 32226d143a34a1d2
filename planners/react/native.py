"""ReAct through the provider's own tool calls."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from fanjoin.kernel.models.model import Message, Opaque, ToolCall
from fanjoin.kernel.values.previews import shorten
from fanjoin.planners.language.answers import AnswerSink
from fanjoin.planners.language.arguments import Arguments
from fanjoin.planners.language.backslashes import spell_out
from fanjoin.planners.language.labels import Label, read_label, strip_thinking
from fanjoin.planners.language.scanner import Reading
from fanjoin.planners.language.strings import MAX_NESTING, BadSyntax
from fanjoin.planners.react.turn import Action, Turn

_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)("?)', re.DOTALL)
_OBSERVATION = re.compile(r"^[ \t*]*Observation(?: \d+)?\**:", re.MULTILINE | re.IGNORECASE)


class NativeTurn(Turn):
    """A turn whose actions are the provider's own tool calls."""

    def __init__(self, sink: AnswerSink | None) -> None:
        super().__init__(sink)
        self._calls: list[ToolCall] = []

    def feed_call(self, call: ToolCall) -> list[Action]:
        try:
            call = call if self.scanner.is_format_1 else replace(call, arguments=_mended(call.arguments))
            action = _action(call, has_escapes=not self.scanner.is_format_1)
        except BadSyntax as error:
            action = Action(call.name, fault=f"bad arguments: {error}")
        # Servers parse the arguments in the history, and refuse the whole request if they cannot.
        arguments = "{}" if action.fault or not call.arguments.strip() else call.arguments
        self._keep(replace(call, name=call.name or "unnamed", arguments=arguments))
        return [action]

    def messages(self, observations: list[str], opaque: tuple[Opaque, ...]) -> list[Message]:
        calls = tuple(self._calls[: len(observations)])
        remarks = _OBSERVATION.split(strip_thinking(self.text), maxsplit=1)[0].rstrip()
        if opaque and remarks.strip() == self.text.strip():
            remarks = self.text  # the provider's signature may cover the exact text, with its spaces
        return [
            Message("assistant", remarks, tool_calls=calls, opaque=opaque),
            *(
                Message("tool", text, tool_call_id=call.id)
                for call, text in zip(calls, observations, strict=True)
            ),
        ]

    def _keep(self, call: ToolCall) -> None:
        """Note a call for the history. The text around it is no answer."""
        self._answer.reset()
        self._answer.mute()
        self._calls.append(call)

    def _read(self) -> Reading[None]:
        yield from self._answer.skip_preamble()
        yield from self._answer.read_rest((yield from self.scanner.attempt(self._answer_label())))

    def _answer_label(self) -> Reading[Label | None]:
        label = yield from read_label(self.scanner)
        return label if label and label.kind == "answer" else None


def _mended(arguments: str) -> str:
    """As its writer meant it: not encoded twice, and with the backslashes of paths and the like doubled."""
    if arguments.lstrip().startswith('"{'):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    if "\\" not in arguments:
        return arguments
    return _STRING.sub(
        lambda found: f'"{spell_out(found[1], is_native=True)}"' if found[2] else found.group(), arguments
    )


def _action(call: ToolCall, *, has_escapes: bool) -> Action:
    try:
        arguments = json.loads(call.arguments.strip() or "{}", parse_constant=_refuse_constant)
        if not isinstance(arguments, dict):
            raise ValueError("they must be an object")
        if _too_deep(arguments):
            raise RecursionError
    except RecursionError:
        return Action(call.name, fault=f"bad arguments: values are nested more than {MAX_NESTING} deep")
    except ValueError as error:
        return Action(
            call.name, fault=f"bad arguments: {shorten(call.arguments, 200)} is not valid JSON: {error}"
        )
    return Action(call.name, Arguments(keywords=arguments, has_escapes=has_escapes))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _too_deep(arguments: dict[str, Any]) -> bool:
    level: list[Any] = [arguments]
    for _ in range(MAX_NESTING + 1):
        members = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in members if isinstance(each, dict | list)]
    return bool(level)
