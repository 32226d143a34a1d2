"""What a run may spend."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum

from fanjoin.dispatch.checks import require_amount, require_count, require_instance, require_seconds
from fanjoin.kernel.models.model import Model


class _Omitted(Enum):
    """The default of a budget's fields, for which `None` has another meaning."""

    INHERIT = "inherit"

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Caps on a run, nested planners included. An omitted field inherits, and `None` lifts the cap.

    The defaults are 300 seconds, 500 model calls, 1,000 tool calls and no cap on tokens or cost.
    """

    seconds: float | _Omitted | None = _Omitted.INHERIT
    model_calls: int | _Omitted | None = _Omitted.INHERIT
    tool_calls: int | _Omitted | None = _Omitted.INHERIT
    tokens: int | _Omitted | None = _Omitted.INHERIT
    cost: float | _Omitted | None = _Omitted.INHERIT
    """In the currency of the models' prices. Every model that the run calls then needs one."""

    def __post_init__(self) -> None:
        for name, cap in caps(self).items():
            {"seconds": require_seconds, "cost": require_amount}.get(name, require_count)(name, cap)


DEFAULT_CAPS: dict[str, float] = {"seconds": 300, "model_calls": 500, "tool_calls": 1000}


def caps(budget: Budget | None, inherited: dict[str, float] | None = None) -> dict[str, float]:
    """The caps in force, by field name, when `budget` is laid over `inherited` ones."""
    merged = dict(inherited or {})
    if budget is not None:
        require_instance("budget", budget, Budget)
        given = {field.name: getattr(budget, field.name) for field in fields(budget)}
        merged |= {name: cap for name, cap in given.items() if cap is not _Omitted.INHERIT}
    return {name: cap for name, cap in merged.items() if cap is not None}


def require_price(caps: dict[str, float], *models_or_planners: object) -> None:
    if "cost" in caps and (unpriced := [each for each in _models(*models_or_planners) if each.price is None]):
        raise ValueError(
            f"a cost budget needs a price, and the model {unpriced[0].name!r} has none: "
            "give it price=Price(input=..., output=...)"
        )


def _models(*settings: object) -> Iterator[Model]:
    """With their fallbacks, and those that a strategy names for its roles or its inner planner."""
    for each in settings:
        if isinstance(each, Model):
            yield from each.with_fallbacks()
        elif is_dataclass(each) and hasattr(each, "solve"):
            yield from _models(*(getattr(each, field.name, None) for field in fields(each)))
