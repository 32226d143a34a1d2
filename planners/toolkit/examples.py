"""An example's plan as plain calls, so that a planner with another language can show the same examples."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.planners.language.arguments import EachOf
from fanjoin.planners.language.call_parser import CallParser
from fanjoin.planners.language.statements import Call
from fanjoin.planners.language.strings import Ref, Template
from fanjoin.planners.toolkit.played_examples import has_expressions
from fanjoin.planners.toolkit.prompting import Example


class ShownCall(NamedTuple):
    """One call of an example's plan, with the numbers of the calls that it needs."""

    number: int
    tool: str
    args: dict[str, Any]
    needs: list[int]


def shown_calls(example: Example, tools: Toolbox, format_ref: Callable[[int], str]) -> Iterator[ShownCall]:
    """The example's calls, with each reference written by `format_ref`.

    Paths and `each` are left out, and so is a whole plan with expressions: only the compiler has those.
    """
    if has_expressions(example):
        return
    parser = CallParser([tool.name for tool in tools])
    for call in parser.feed(example.plan) + parser.close():
        if isinstance(call, Call) and call.name != "finish":
            tool, needs = tools.get(call.name), list[int]()
            names = tool.parameters if tool else ["input"]
            args = dict(zip(names, call.arguments.positional, strict=False)) | call.arguments.keywords
            yield ShownCall(call.number, call.name, _formatted(args, format_ref, needs), sorted(set(needs)))


def _formatted(value: Any, format_ref: Callable[[int], str], needs: list[int]) -> Any:
    match value:
        case Ref(number):
            needs.append(number)
            return format_ref(number)
        case Template(parts):
            return "".join(_formatted(part, format_ref, needs) for part in parts)
        case EachOf(items):
            return _formatted(items, format_ref, needs)
        case list():
            return [_formatted(each, format_ref, needs) for each in value]
        case dict():
            return {key: _formatted(each, format_ref, needs) for key, each in value.items()}
    return value
