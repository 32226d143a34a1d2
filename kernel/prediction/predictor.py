"""What is learnt from finished turns."""

from bisect import insort
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter

from fanjoin.kernel.prediction.fields import defaults_of
from fanjoin.kernel.prediction.forecast import MAX_TAGGINGS, Candidate, Forecast, label, reply_label
from fanjoin.kernel.prediction.rules import USER, Features, Node, Rule, explain, number_of
from fanjoin.kernel.prediction.steps import Called, Said, Schemas, Step
from fanjoin.kernel.prediction.tagger import LABEL, Message, Perceptron, Tagger

MAX_RULES = 2048
MAX_RULES_OF_TOOL = 32
MAX_CALLS = 32
"""How many calls of one turn are learnt from."""
MAX_ARGUMENTS = 16
MAX_LESSONS = 600
FIT_STEP = 0.5


class Predictor:
    """Learns from turns, and begins a `Forecast` for each run."""

    def __init__(self) -> None:
        self._rules: dict[str, Rule] = {}
        self._by_origin: dict[int, list[Rule]] = {}
        self._intents = Perceptron()
        self._tagger = Tagger()

    def begin(self, earlier: Sequence[Step], schemas: Schemas) -> Forecast:
        """The state of one run, in a conversation that has had these steps."""
        return Forecast(self._by_origin, self._intents, self._tagger, earlier, schemas)

    def learn(self, earlier: Sequence[Step], turn: Sequence[Step], schemas: Schemas) -> None:
        """Learn from one run: its question, then its calls in plan order. `earlier` is only context."""
        if not turn or not isinstance(question := turn[0], Said):
            return
        calls = [step for step in turn[1 : 8 * MAX_CALLS] if isinstance(step, Called)]
        schemas = _completed(schemas, calls[:MAX_CALLS])
        replay = _Replay(self._by_origin, self._intents, self._tagger, earlier, schemas)
        messages = [Message(question.text), *replay.messages]
        nodes = [*replay.nodes, Node(question)]
        wanted: set[str] = set()
        shown: set[str] = set()
        said: dict[tuple[str, int], list[tuple[str, Any]]] = {}
        for call in calls[:MAX_CALLS]:
            if call.is_read and call.tool in schemas and _is_small(call):
                schema = schemas[call.tool]
                rules, arguments = explain(call, defaults_of(schema), nodes, messages, schema)
                for rule in rules:
                    if not rule.origins:
                        (shown if call.was_shown else wanted).add(label(rule, Node(question)))
                    if not call.was_shown or rule.name in self._rules:
                        self._keep(rule)
                for age, name, value in arguments:
                    said.setdefault((call.tool, age), []).append((name, value))
            nodes.append(Node(call, number=number_of(call.tool, nodes)))

        replay.run(question, calls)
        self._learn_chances(replay, wanted, shown)
        asked = {call.tool for call in calls if not call.was_shown}
        for tool, age in [each for each in said if each[0] in asked][:MAX_TAGGINGS]:
            self._tagger.learn(messages[age], tool, said[tool, age])

    def _learn_chances(self, replay: "_Replay", wanted: set[str], shown: set[str]) -> None:
        outcomes: dict[tuple[Rule, Features], list[bool]] = {}
        tried = set(replay.tried)
        for candidate, features, call in replay.lessons:
            name = label(candidate.rule, candidate.node)
            tried.add(name)
            if call and call.was_shown:
                shown.add(name)
            else:
                outcomes.setdefault((candidate.rule, features), []).append(call is not None)
                wanted |= {name} if call else set()
        for (rule, features), hits in outcomes.items():
            # A miss that was foreseen teaches nothing. Such misses would wear down a rule whose hits are
            # all shown.
            if any(hits) or rule.chance(features) > 0.1:
                rule.learn(features, sum(hits) / len(hits))
        signs = replay.reply_signs() | dict.fromkeys(sorted(wanted), 1)
        signs |= dict.fromkeys(sorted(tried - wanted - shown), -1)
        changes: dict[str, float] = {}
        for name, sign in signs.items():
            if (loss := 1 - sign * replay.fits.get(name, 0.0)) > 0.1 and len(changes) < 16:
                changes[name] = sign * min(loss, FIT_STEP)
        if changes:
            self._intents.update(replay.messages[0].features, changes)

    def _keep(self, rule: Rule) -> None:
        """Add a rule, or note that it is still of use."""
        known = self._rules.pop(rule.name, None)
        self._rules[rule.name] = known or rule
        if known:
            return
        self._index(rule)
        rivals = [each for each in self._rules.values() if each.tool == rule.tool]
        if len(rivals) > MAX_RULES_OF_TOOL or len(self._rules) > MAX_RULES:
            oldest = rivals[0] if len(rivals) > MAX_RULES_OF_TOOL else next(iter(self._rules.values()))
            del self._rules[oldest.name]
            for origin in _triggers(oldest):
                self._by_origin[origin].remove(oldest)
                if not self._by_origin[origin]:
                    del self._by_origin[origin]

    def _index(self, rule: Rule) -> None:
        for origin in _triggers(rule):
            insort(self._by_origin.setdefault(origin, []), rule, key=lambda each: each.name)

    def to_json(self) -> dict[str, Any]:
        saved = _Saved(
            1, [*self._rules.values()], [*self._intents.rows.items()], [*self._tagger.rows.items()]
        )
        return dict(_adapter().dump_python(saved, mode="json"))

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Read what `to_json` gave. Raises `ValueError` for anything else."""
        saved = _adapter().validate_python(data)
        predictor = cls()
        predictor._intents, predictor._tagger = Perceptron(saved.intents), Tagger(saved.tags)
        for rule in saved.rules:
            if not all(variance > 0 for _, variance in rule.weights.values()):
                raise ValueError(f"a rule for {rule.tool!r} has a variance that is not positive")
            predictor._keep(rule)
        return predictor


@dataclass
class _Saved:
    """What a predictor has learnt, in the form in which it is saved."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False, title="a saved predictor")

    version: Literal[1]
    rules: list[Rule]
    intents: list[tuple[int, dict[str, float]]]
    tags: list[tuple[int, dict[Annotated[str, Field(pattern=LABEL)], float]]]


@cache
def _adapter() -> TypeAdapter[_Saved]:
    return TypeAdapter(_Saved)


class _Replay(Forecast):
    """Goes through a finished turn, and notes each chance that it weighs, with the call that bore it out."""

    def run(self, question: Said, calls: Sequence[Called]) -> None:
        self.lessons: list[tuple[Candidate, Features, Called | None]] = []
        self._foreseen: list[Called] = []
        self._unforeseen_plans: set[str] = set()
        self._to_come = self._until_write(calls)
        self.after(question)
        for index, call in enumerate(calls[:MAX_CALLS]):
            if len(self.lessons) > MAX_LESSONS:
                return
            if not call.is_read:
                self._to_come = self._until_write(calls[index + 1 :])
            if self.key(call.tool, call.args) not in self._guessed:
                self._unforeseen_plans.add(call.plan)
            elif not call.was_shown:
                self._foreseen.append(call)
            self.after(call)

    def reply_signs(self) -> dict[str, int]:
        """For each tool that was guessed, 1 if showing the guesses would have saved its reply, or else -1."""
        calls = reversed(self._foreseen)
        return {reply_label(call.tool): -1 if call.plan in self._unforeseen_plans else 1 for call in calls}

    def _until_write(self, calls: Sequence[Called]) -> dict[Hashable, Called]:
        reads = list(takewhile(lambda call: call.is_read, calls))
        return {self.key(call.tool, call.args): call for call in reversed(reads)}

    def _chance(self, candidate: Candidate, features: Features) -> float:
        self.lessons.append((candidate, features, self._to_come.get(candidate.key)))
        return super()._chance(candidate, features)

    def _constants(self, tool: str, parameter: str, wanted: int) -> Mapping[int, Any]:
        # A constant that is not known here was not asked for, which counts against its rule.
        return {wanted: object(), **super()._constants(tool, parameter, wanted)}


def _triggers(rule: Rule) -> set[int]:
    """The origins of the steps that set a rule off."""
    return {*rule.origins, USER} if rule.messages or not rule.origins else {*rule.origins}


def _is_small(call: Called) -> bool:
    return len(call.args) <= MAX_ARGUMENTS and all(len(name) <= 80 for name in call.args)


def _completed(schemas: Schemas, calls: Sequence[Called]) -> Schemas:
    """Where a schema is not known, any short value may be one of its constants. `begin` will tell."""
    found: dict[str, Any] = {}
    for call in filter(_is_small, calls):
        if call.tool in schemas and not schemas[call.tool]:
            parameters = found.setdefault(call.tool, {"properties": {}})["properties"]
            for name, value in call.args.items():
                if (
                    not value
                    or isinstance(value, int | float)
                    or (isinstance(value, str) and len(value) <= 20)
                ):
                    parameters.setdefault(name, {"enum": []})["enum"].append(value)
    return {**schemas, **found} if found else schemas
