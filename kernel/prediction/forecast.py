"""The guesses of one run."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fanjoin.kernel.prediction.fields import MAX_ITEMS, Item, constants_of, defaults_of, digest, frozen
from fanjoin.kernel.prediction.rules import SCHEMA, USER, Features, Node, Rule, number_of
from fanjoin.kernel.prediction.steps import Called, Guess, Said, Schemas, Step
from fanjoin.kernel.prediction.tagger import Message, Perceptron, Tagger

WORTH_STARTING = 0.5
CONFIDENT = 0.9
MAX_STEPS = 24
"""How far back arguments are looked for."""
MAX_MESSAGES = 3
MAX_RULES = 24
"""How many are tried on one step, of those that the question fits best."""
MAX_TAGGINGS = 5
HOPELESS_FIT = -0.4
"""Tagging is most of the work, so it is spared for a rule that the question fits worse than this."""
MAX_CANDIDATES = 128
MAX_DEPTH = 8
"""Chains that are longer than this are taken to be alike."""
MAX_GUESSES = 256


@dataclass(eq=False)
class Candidate:
    """A call that a rule gave."""

    rule: Rule
    args: dict[str, Any]
    key: Hashable
    number: int
    node: Node
    """The step that set it off."""
    parent: Node
    """The least likely of the steps that it draws on."""
    features: Features
    siblings: set[Hashable]
    """The keys of all that the rule gave for that step."""


def label(rule: Rule, node: Node) -> str:
    """What the question's words are scored for. They may say how far to follow a chain."""
    return f"{rule.name} {node.depth}"


def reply_label(tool: str) -> str:
    """They are also scored for whether a reply that asks for this tool asks for guessed calls alone."""
    return f"reply {digest(tool):x}"


class Forecast:
    """Follows one run, and gives each guess once, as soon as it is worth starting."""

    def __init__(
        self,
        rules: Mapping[int, Sequence[Rule]],
        intents: Perceptron,
        tagger: Tagger,
        earlier: Sequence[Step],
        schemas: Schemas,
    ) -> None:
        self._rules, self._intents, self._tagger, self._schemas = rules, intents, tagger, schemas
        self.nodes: list[Node] = []
        self.messages: list[Message] = []
        self.fits: dict[str, float] = {}
        self.tried: set[str] = set()
        age = 1
        for step in islice(reversed(earlier), MAX_STEPS):
            self.nodes.insert(0, Node(step, age))
            if isinstance(step, Said):
                age += 1
                self.messages += [Message(step.text)] if age <= MAX_MESSAGES else []
        calls = [node.step for node in self.nodes if isinstance(node.step, Called)]
        self._made_before = {self.key(call.tool, call.args) for call in calls}
        self._used_before = {call.tool for call in calls}
        self._last = self.nodes[-1].origin if self.nodes else 0
        self._tagged: dict[tuple[str, int], tuple[dict[str, list[Any]], float]] = {}
        self._candidates: list[Candidate] = []
        self._asked: set[Hashable] = set()
        self._made: set[Hashable] = set()
        self._guessed: dict[Hashable, Node] = {}
        self._has_written = False

    def after(self, step: Step) -> list[Guess]:
        """New guesses, likeliest first, after the question or a real call."""
        if isinstance(step, Said):
            self.messages.insert(0, Message(step.text))
            self.fits = self._intents.scores(self.messages[0].features)
            self.nodes.append(Node(step))
            for node in reversed(self.nodes):
                self._propose(node)
            return self._choose()
        key = self.key(step.tool, step.args)
        if not step.is_read:
            self._candidates = [each for each in self._candidates if each.parent.chance == 1]
            self.nodes = [node for node in self.nodes if node.chance == 1]
            self._made_before |= self._made
            self._asked, self._made, self._guessed, self._has_written = set(), set(), {}, True
        depth = next((each.node.depth for each in self._candidates if each.key == key), 0)
        node = self._guessed.get(key) or Node(
            step, 0, min(depth + 1, MAX_DEPTH), number_of(step.tool, self.nodes)
        )
        node.step, node.link, node.parent = step, 1.0, None
        self._last = node.origin
        self._made.add(key)
        if not step.was_shown:
            self._asked.add(key)
        self._add(node)
        return self._choose()

    def after_guess(self, guess: Guess, result: Any) -> list[Guess]:
        """New guesses that build on the result of one."""
        key = self.key(guess.tool, guess.args)
        if key in self._made or (node := self._guessed.get(key)) is None:
            return []
        node.step = Called(guess.tool, guess.args, result)
        self._add(node)
        return self._choose(node)

    def key(self, tool: str, args: dict[str, Any]) -> Hashable:
        """Equal for two calls that differ at most in whether they spell out a default."""
        return tool, frozen(defaults_of(self._schemas.get(tool, {})) | args, 4 * MAX_ITEMS)

    def _add(self, node: Node) -> None:
        if node not in self.nodes:
            self.nodes = [*self.nodes[-MAX_STEPS:], node]
            older, self._candidates = self._candidates, []
            self._propose(node)
            self._candidates = (self._candidates + older)[: 2 * MAX_CANDIDATES]

    def _propose(self, node: Node) -> None:
        """Add the candidates that a step sets off."""
        rules = [
            rule
            for origin in (node.origin, node.numbered_origin)
            for rule in self._rules.get(origin, ())
            if rule.tool in self._schemas and (not node.age or (rule.origins and not rule.messages))
        ]
        rules.sort(key=lambda rule: -self.fits.get(label(rule, node), 0.0))
        latest = {
            origin: each for each in (*self.nodes, node) for origin in (each.origin, each.numbered_origin)
        }
        for rule in rules[:MAX_RULES]:
            if len(self._candidates) >= MAX_CANDIDATES or not all(map(latest.get, rule.origins)):
                continue
            parent = min([node, *(latest[origin] for origin in rule.origins)], key=lambda each: each.chance)
            fit = max(-1.0, min(1.0, self.fits.get(label(rule, node), 0.0)))
            if rule.messages and fit < HOPELESS_FIT:
                continue
            situation = f"{node.depth} {min(node.age, 1)}"
            shared = ((f"bias {situation}", 1.0), (f"fit {situation}", fit), (f"age {min(node.age, 3)}", 1.0))
            required = set(self._schemas[rule.tool].get("required", ()))
            siblings: set[Hashable] = set()
            if not rule.origins:
                self.tried.add(label(rule, node))
            for args, features in islice(self._fill(rule, latest), MAX_ITEMS):
                if required <= args.keys() and (key := self.key(rule.tool, args)) not in siblings:
                    number = rule.number + len(siblings)
                    siblings.add(key)
                    self._candidates.append(
                        Candidate(rule, args, key, number, node, parent, shared + features, siblings)
                    )

    def _fill(self, rule: Rule, latest: dict[int, Node]) -> Iterator[tuple[dict[str, Any], Features]]:
        """The arguments of each call that a rule gives, with what sets that call apart."""
        constants = {}
        for name, origin, path in rule.sources:
            if origin == SCHEMA:
                if path not in (known := self._constants(rule.tool, name, path)):
                    return
                constants[name] = known[path]
        choices: list[tuple[dict[str, Any], Features]] = [(constants, ())]
        for origin in rule.origins:
            paths = {source.parameter: source.path for source in rule.sources if source.origin == origin}
            found = list(islice(self._from_fields(paths, latest[origin]), MAX_ITEMS))
            pairs = ((args | more, features or own) for args, features in choices for more, own in found)
            choices = list(islice(pairs, MAX_ITEMS))
        if not rule.messages:
            yield from choices
        elif choices:
            for said, features in self._from_words(rule):
                yield from ((said | args, features + own) for args, own in choices)

    def _constants(self, tool: str, parameter: str, wanted: int) -> Mapping[int, Any]:
        return constants_of(self._schemas[tool], parameter)

    def _from_fields(self, paths: dict[str, int], node: Node) -> Iterator[tuple[dict[str, Any], Features]]:
        # Each argument is taken from the same item, or from one that it lies within.
        for items in (node.items.get(path, []) for path in paths.values()):
            size = (f"among {min(len(items).bit_length(), 4)}", 1.0)
            calls = [(item, {name: item.get(path) for name, path in paths.items()}) for item in items]
            if calls := [(item, args) for item, args in calls if None not in args.values()]:
                for item, args in calls:
                    named = self._named(item) if item.parent and node.origin != USER else ()
                    yield args, (size, (f"place {item.place}", 1.0), *named)
                return

    def _named(self, item: Item) -> Features:
        """Whether the user has mentioned an item of a list by one of its first fields, and when."""
        values = islice(item.fields.values(), 4)
        names = [value.lower() for value in values if isinstance(value, str) and 3 < len(value) < 80]
        ages = [age for age, each in enumerate(self.messages) if any(name in each.lower for name in names)]
        return tuple((f"named {age}", 1.0) for age in ages[:1])

    def _from_words(self, rule: Rule) -> Iterator[tuple[dict[str, Any], Features]]:
        values: dict[str, list[Any]] = {}
        doubt = 0.0
        for age in reversed(rule.messages):
            if (rule.tool, age) not in self._tagged:
                if len(self._tagged) >= MAX_TAGGINGS or not 0 <= age < len(self.messages):
                    return
                self._tagged[rule.tool, age] = self._tagger.tag(self.messages[age], rule.tool)
            found, margin = self._tagged[rule.tool, age]
            if not found:
                return
            values, doubt = values | found, max(doubt, 1 - margin)
        # The values of several parameters pair up in order, and a single value goes with all.
        count = max(map(len, values.values()))
        names = f"{digest(' '.join(sorted(values))):x}"
        features = (("doubt", doubt), (f"tagged {names}", 1.0), (f"calls {min(count, 3)}", 1.0))
        for index in range(count):
            yield {name: each[min(index, len(each) - 1)] for name, each in values.items()}, features

    def _choose(self, only: Node | None = None) -> list[Guess]:
        best: dict[Hashable, tuple[float, float, Candidate]] = {}
        for each in self._candidates:
            if each.key not in self._made and each.key not in self._guessed and only in (None, each.node):
                link = self._chance(each, each.features + self._circumstances(each))
                chance = link * each.parent.chance
                if chance >= WORTH_STARTING and chance > best.get(each.key, (0.0,))[0]:
                    best[each.key] = chance, link, each
        guesses = []
        likeliest = sorted(best.values(), key=lambda found: -found[0])
        for chance, link, each in likeliest[: MAX_GUESSES - len(self._guessed)]:
            call, depth = Called(each.rule.tool, each.args, None), min(each.node.depth + 1, MAX_DEPTH)
            node = self._guessed[each.key] = Node(call, 0, depth, each.number, link, each.parent)
            is_confident = node.weakest_link >= CONFIDENT
            saves_reply = self.fits.get(reply_label(call.tool), 0.0) >= 0
            # A copy, or a tool that changes its argument would change the result that it came from.
            guesses.append(Guess(call.tool, deepcopy(call.args), chance, is_confident, saves_reply))
        return guesses

    def _circumstances(self, candidate: Candidate) -> Features:
        """The features that change as the run goes on."""
        begun = min(len(candidate.siblings & self._asked), 2)
        holds = {
            f"last {self._last:x}": candidate.node.chance == 1 and self._last != candidate.node.origin,
            f"begun {begun}": begun,
            "repeated": candidate.key in self._made_before,
            "used": candidate.rule.tool in self._used_before,
            "written": self._has_written,
        }
        return tuple((name, 1.0) for name in holds if holds[name])

    def _chance(self, candidate: Candidate, features: Features) -> float:
        return candidate.rule.chance(features)
