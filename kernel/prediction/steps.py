"""A conversation as the predictor sees it, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Said:
    """A user's message."""

    text: str


@dataclass
class Called:
    """A call that has ended. Its arguments and result are plain JSON values."""

    tool: str
    args: dict[str, Any]
    result: Any
    """None if the call failed."""
    is_read: bool = True
    was_shown: bool = False
    """It was put before the model unasked, so it is no evidence that the model wanted it."""
    plan: str = ""
    """It is the same for the calls that one reply asked for."""


@dataclass
class Guess:
    """A read that is worth starting."""

    tool: str
    args: dict[str, Any]
    chance: float
    """That the model asks for exactly this call before the next write or the end of the turn."""
    is_confident: bool
    """Whether it is very likely to follow the step that it builds on, and so is each guess before it."""
    saves_reply: bool
    """Whether the reply that asks for it usually asks for nothing but guessed calls."""


Step = Said | Called
Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of the parameters of each tool that may be guessed. It is empty if it is not known."""
