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
_PRIORS = {
    "bias": (-1.0, 1.0),
    "fit": (1.0, 0.5),
    "doubt": (-1.0, 1.0),
    "written": (-1.0, 1.0),
    "repeated": (-1.0, 1.0),
    "named": (0.0, 0.5),
}
_PRIOR = (0.0, 0.05)
NOISE = 1.0
DRIFT = 0.002


class Source(NamedTuple):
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
    weights: dict[str, tuple[float, float]] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return f"{digest(repr((self.tool, [*map(tuple, self.sources)], self.messages))):x}"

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
            self.weights[name] = (weight + gain * shift, variance + DRIFT * (_prior(name)[1] - variance))
        while len(self.weights) > MAX_WEIGHTS:
            del self.weights[next(iter(self.weights))]

    def _score(self, features: Features) -> tuple[float, float]:
        mean, total = 0.0, NOISE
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
    link: float = 1.0
    """Its chance, given its parent."""
    parent: "Node | None" = None

    @property
    def chance(self) -> float:
        return self.link * (self.parent.chance if self.parent else 1.0)

    @cached_property
    def origin(self) -> int:
        return USER if isinstance(self.step, Said) else digest(self.step.tool)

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
        sources = _fields({name: frozen(needed[name]) for name in needed if name not in preferred}, nodes)
        rest = sorted(needed.keys() - {source.parameter for source in sources})
        constants = [Source(name, SCHEMA, constant_digest(needed[name])) for name in rest if name not in said]
        ages = sorted({said[name] for name in rest if name in said})
        if ages == [0] and any(source.origin == USER for source in sources) and not preferred:
            continue  # The tagger finds an id among the other arguments, whatever its shape.
        if all(source.path in constants_of(schema, source.parameter) for source in constants):
            rules.append(Rule(call.tool, tuple(sorted(sources + constants)), tuple(ages)))
    return rules, [(age, name, call.args[name]) for name, age in said.items()]


def _fields(wanted: dict[str, Hashable], nodes: Sequence[Node]) -> list[Source]:
    """Takes the steps that hold the most arguments, and of those the first, which later ones only echo."""
    sources: list[Source] = []
    while wanted and nodes:
        best = nodes[0]
        most: list[str] = []
        for node in nodes:
            if len(names := [name for name in wanted if wanted[name] in node.paths]) > len(most):
                best, most = node, names
                if len(most) == len(wanted):
                    break
        if not most:
            break
        sources += [Source(name, best.origin, best.paths[wanted.pop(name)]) for name in most]
    return sources
