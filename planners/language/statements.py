"""What a parser finds in a plan."""

import ast
from dataclasses import dataclass, field

from fanjoin.planners.language.arguments import Arguments
from fanjoin.planners.language.strings import Template


@dataclass(slots=True)
class Call:
    """A line that is one plain call: its arguments are literals and references."""

    number: int
    name: str
    arguments: Arguments
    variable: str | None = None
    """The name that the line was given, as in `1. found = search()`."""
    text: str = field(default="", compare=False, repr=False)
    """If it is a simple call, the text from which `simple_call` reads it."""


@dataclass(slots=True)
class Expression:
    """Any other line that is a Python expression. Its `name` is "finish" or "expression"."""

    number: int
    name: str
    source: str
    tree: ast.expr = field(compare=False, repr=False)
    variable: str | None = None


@dataclass(slots=True)
class InvalidCall:
    """A numbered line that cannot run."""

    number: int
    name: str
    cause: str
    variable: str | None = None


Statement = Call | Expression | InvalidCall


@dataclass(slots=True)
class AnswerPiece:
    """More of the text in a `finish("...")` that is being written. `None` withdraws it all."""

    written: str | Template | ast.expr | None


@dataclass(slots=True)
class End:
    """The end of the plan. What follows it matters only to its writes."""


Found = Statement | AnswerPiece | End
