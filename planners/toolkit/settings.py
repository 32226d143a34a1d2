"""Checking a planner's settings where it is made."""

from dataclasses import fields
from typing import Any

from fanjoin.dispatch.checks import require_count, require_instance
from fanjoin.kernel.budget import caps
from fanjoin.kernel.models.model import require_model
from fanjoin.planners.toolkit.prompting import read_examples


def check_settings(planner: Any, **least: int) -> None:
    """Check a planner's fields. `least` gives the minimum of each field that is a count.

    Models, prompts, budgets and examples are recognised by their field's name.
    """
    for field in fields(planner):
        name, value = field.name, getattr(planner, field.name)
        if value is None and field.default is None:
            continue
        if name in least:
            require_count(name, value, least=least[name])
        elif name.endswith("model"):
            require_model(name, value)
        elif name.endswith("prompt"):
            require_instance(name, value, str)
        elif name.endswith("budget"):
            caps(value)
        elif name == "examples":
            object.__setattr__(planner, name, read_examples(value))


def require_functions(planner: Any, *names: str) -> None:
    for name in names:
        if (value := getattr(planner, name)) is not None and not callable(value):
            raise TypeError(f"{name} must be a function, not {type(value).__name__}")
