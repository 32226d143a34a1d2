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


@dataclass
class Guess:
    tool: str
    args: dict[str, Any]
    chance: float
    """That the model asks for exactly this call before the next write or the end of the turn."""


Step = Said | Called
Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of the parameters of each tool that may be guessed. It is empty if it is not known."""
