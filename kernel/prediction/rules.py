"""A rule says where a tool's arguments are found, and learns how likely the call then is."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

from fanjoin.kernel.prediction.fields import Item, constant_digest, constants_of, digest, frozen, items_of
from fanjoin.kernel.prediction.steps import Called, Said, Step
from fanjoin.kernel.prediction.tagger import Message

MAX_WEIGHTS = 128
SCHEMA, USER = -1, -2
"""The origins of arguments, beside the hash of a tool's name."""

Features = tuple[tuple[str, float], ...]

_NORMAL = NormalDist()
# The mean and variance of a weight before any evidence. A rule starts out unlikely, the more so if the
# words do not fit it or the tagger is unsure.
_PRIORS = {"fit": (1.0, 0.5), "named": (0.0, 0.5)} | dict.fromkeys(
    ("bias", "doubt", "written", "repeated"), (-1.0, 1.0)
)
_PRIOR = (0.0, 0.05)
_DRIFT = 0.002


class Source(NamedTuple):
    """Where one argument is found."""

    parameter: str
    origin: int
    path: int
    """The hash of a field's path, or of a constant."""


@dataclass(eq=False)
class Rule:
    """Its chances come from Bayesian probit regression (Graepel et al., 2010), which is cautious about
    weights that it has seen little of."""

    tool: str
    sources: tuple[Source, ...]
    messages: tuple[int, ...]
    """The messages in which the other arguments are tagged, counted back from the question, which is 0."""
    number: int = 0
    """If it draws on numbered calls, the number of its own call."""
    weights: dict[str, tuple[float, float]] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return f"{digest(repr((self.tool, [*map(tuple, self.sources)], self.messages, self.number))):x}"

    @cached_property
    def origins(self) -> list[int]:
        """The kinds of step whose fields it takes."""
        return sorted({source.origin for source in self.sources} - {SCHEMA})

    def chance(self, features: Features) -> float:
        mean, spread = self._score(features)
        return _NORMAL.cdf(mean / spread)

    def learn(self, features: Features, share: float) -> None:
        """Of the calls that it gave with these features in one turn, this share was asked for."""
        mean, spread = self._score(features)
        score = max(-5.0, min(5.0, mean / spread))
        shift = shrink = 0.0
        for sign, part in ((1, share), (-1, 1 - share)):
            surprise = _NORMAL.pdf(score) / _NORMAL.cdf(sign * score)
            shift += part * sign * surprise
            shrink += part * surprise * (surprise + sign * score)
        for name, value in features:
            weight, variance = self.weights.pop(name, _prior(name))
            gain = value * variance / spread
            variance -= gain * gain * shrink
            # Some doubt always returns, so that a rule can follow a change however long it has held.
            self.weights[name] = (weight + gain * shift, variance + _DRIFT * (_prior(name)[1] - variance))
        while len(self.weights) > MAX_WEIGHTS:
            del self.weights[next(iter(self.weights))]

    def _score(self, features: Features) -> tuple[float, float]:
        mean, total = 0.0, 1.0
        for name, value in features:
            weight, variance = self.weights.get(name) or _prior(name)
            mean += weight * value
            total += variance * value * value
        return mean, total**0.5


def _prior(name: str) -> tuple[float, float]:
    return _PRIORS.get(name.partition(" ")[0], _PRIOR)


@dataclass(eq=False)
class Node:
    """A step of a conversation, real or guessed. It is read only when a rule needs it."""

    step: Step
    age: int = 0
    """In turns."""
    depth: int = 0
    """How many calls of its turn led to it, itself included."""
    number: int = 0
    """How many calls of its tool come before it in its turn."""
    link: float = 1.0
    """Its chance, given its parent."""
    parent: "Node | None" = None

    @property
    def chance(self) -> float:
        return self.link * (self.parent.chance if self.parent else 1.0)

    @property
    def weakest_link(self) -> float:
        return min(self.link, self.parent.weakest_link if self.parent else 1.0)

    @cached_property
    def origin(self) -> int:
        return USER if isinstance(self.step, Said) else digest(self.step.tool)

    @cached_property
    def numbered_origin(self) -> int:
        """Tells apart calls of one tool whose results meet, as those for both ends of a journey do."""
        return digest(f"{self.age} {self.number}", self.origin & 0xFFFFFFFF)

    @cached_property
    def items(self) -> dict[int, list[Item]]:
        """The items that have each path."""
        items: dict[int, list[Item]] = {}
        for item in items_of(self.step):
            for path in item.fields:
                items.setdefault(path, []).append(item)
        return items

    @cached_property
    def paths(self) -> dict[Hashable, int]:
        """The shortest path to each value."""
        items = reversed(self.items.items())
        return {frozen(item.fields[path]): path for path, having in items for item in having}


def number_of(tool: str, nodes: Sequence[Node]) -> int:
    """The number of this turn's next call of a tool."""
    origin = digest(tool)
    return sum(node.origin == origin and not node.age for node in nodes)


def explain(
    call: Called,
    defaults: Mapping[str, Any],
    nodes: Sequence[Node],
    messages: Sequence[Message],
    schema: Mapping[str, Any],
) -> tuple[list[Rule], list[tuple[int, str, Any]]]:
    """The rules that would have given a call, and the arguments that are in each message.

    A value may be both in the user's words and in a field. One rule prefers each, and time tells them apart.
    """
    said = {}
    for name, value in call.args.items():
        if (age := next((age for age, each in enumerate(messages) if each.find(value)), None)) is not None:
            said[name] = age
    needed = {n: v for n, v in call.args.items() if n not in defaults or frozen(v) != frozen(defaults[n])}
    rules = []
    for preferred in ({name for name in said if said[name] == 0}, set()):
        found = _holders({name: frozen(needed[name]) for name in needed if name not in preferred}, nodes)
        is_numbered = len({node.origin for node in found.values()}) < len(set(found.values()))
        sources = [
            Source(
                name, node.numbered_origin if is_numbered else node.origin, node.paths[frozen(needed[name])]
            )
            for name, node in found.items()
        ]
        rest = sorted(needed.keys() - {source.parameter for source in sources})
        constants = [Source(name, SCHEMA, constant_digest(needed[name])) for name in rest if name not in said]
        ages = sorted({said[name] for name in rest if name in said})
        if ages == [0] and any(source.origin == USER for source in sources) and not preferred:
            continue  # The tagger finds an id among the other arguments, whatever its shape.
        if all(source.path in constants_of(schema, source.parameter) for source in constants):
            number = number_of(call.tool, nodes) if is_numbered else 0
            rules.append(Rule(call.tool, tuple(sorted(sources + constants)), tuple(ages), number))
    return rules, [(age, name, call.args[name]) for name, age in said.items()]


def _holders(wanted: dict[str, Hashable], nodes: Sequence[Node]) -> dict[str, Node]:
    """The step that holds each argument, if any does.

    It takes the steps that hold the most, and of those the first, which later ones only echo.
    """
    holders: dict[str, Node] = {}
    while left := wanted.keys() - holders.keys():
        held = ({name: node for name in left if wanted[name] in node.paths} for node in nodes)
        if not (most := max(held, key=len)):
            break
        holders |= most
    return holders
