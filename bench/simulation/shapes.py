"""The shapes of question: which calls each needs, and how its answer follows from their results."""

import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from fanjoin.bench.simulation import world
from fanjoin.bench.simulation.world import invent_name

Fact = Callable[..., Any]
Known = Mapping[str, Any]
"""Results, by the `call_key` of their calls."""


def call_key(tool: str, args: Mapping[str, Any]) -> str:
    return repr([tool, sorted(args.items())])


@dataclass(frozen=True)
class ResultOf:
    """A reference to an earlier step, counted from 1."""

    step: int
    each: bool = False
    item: int | None = None
    """The index of the one item that is wanted of a list."""
    score_over: float | None = None
    """If given, `each` takes only the hits with a higher score, and of those the URL."""

    def values(self, results: Sequence[Any]) -> Sequence[Any]:
        """`results` has one for each step, which is a list if the step fans out."""
        result = results[self.step - 1]
        if self.score_over is not None:
            return [hit["url"] for hit in map(dict, result) if hit["score"] > self.score_over]
        return list(result) if self.each else [result if self.item is None else result[self.item]]


@dataclass(frozen=True)
class Step:
    """One call that a question needs."""

    fact: Fact
    args: dict[str, Any]

    @property
    def key(self) -> str:
        return call_key(self.fact.__name__, self.args)

    @property
    def inputs(self) -> list[ResultOf]:
        return [value for value in self.args.values() if isinstance(value, ResultOf)]

    @property
    def fans_out(self) -> bool:
        return any(needed.each for needed in self.inputs)

    def written_out(self, results: Sequence[Any]) -> "list[Step]":
        """Its calls, with the results in place of its references."""
        choices: list[dict[str, Any]] = [{}]
        for name, value in self.args.items():
            values = value.values(results) if isinstance(value, ResultOf) else [value]
            choices = [args | {name: each} for args in choices for each in values]
        return [Step(self.fact, args) for args in choices]


@dataclass(frozen=True)
class Problem:
    """A question, the calls that answer it, and how the answer follows from their results."""

    question: str
    steps: Sequence[Step]
    """Those that can be made sooner come first."""
    conclude: Callable[[Sequence[Any]], Any] | None = None
    """Takes the result of every call, in order. Without it, the last result is the answer."""
    opening: str | None = None
    """The question that began its conversation, if this is a later turn. Its first step was made then."""

    def calls(self, results: Sequence[Any]) -> list[Step]:
        """The calls that have no result yet and can be written out, given the results of the first few."""
        calls: list[Step] = []
        by_step: list[Any] = []
        for step in self.steps:
            if any(needed.step > len(by_step) for needed in step.inputs):
                break
            first = len(calls)
            calls += step.written_out(by_step)
            if len(calls) <= len(results):
                by_step.append(results[first : len(calls)] if step.fans_out else results[first])
        return calls[len(results) :]

    def knowing(self, known: Known) -> "Problem":
        """What is left to do for a model that has some of the results."""
        if not known:
            return self
        steps: list[Step] = []

        def result_of(step: Step) -> Any:
            if not step.inputs and step.key in known:
                return known[step.key]
            steps.append(step)
            return ResultOf(len(steps))

        by_step: list[Any] = []
        for step in self.steps:
            lists = [by_step[each.step - 1] for each in step.inputs if each.each or each.item is not None]
            if any(isinstance(each, ResultOf) for each in lists):  # its items are yet to come
                args = {
                    name: replace(value, step=by_step[value.step - 1].step)
                    for name, value in step.args.items()
                    if isinstance(value, ResultOf)
                }
                by_step.append(result_of(Step(step.fact, step.args | args)))
            else:
                results = list(map(result_of, step.written_out(by_step)))
                by_step.append(results if step.fans_out else results[0])

        def conclude(results: Sequence[Any]) -> str:
            found, rest = dict(known), iter(results)
            left._results(lambda call: found.setdefault(call.key, next(rest)))
            return self.answer_from(self._results(lambda call: found[call.key]))

        left = Problem(self.question, steps, conclude if self.conclude or not steps else None)
        return left

    def answer_from(self, results: Sequence[Any]) -> str:
        return str(self.conclude(results) if self.conclude else results[-1])

    def true_answer(self) -> str:
        return self.answer_from(self._results(lambda call: call.fact(**call.args)))

    def _results(self, result_of: Callable[[Step], Any]) -> list[Any]:
        results: list[Any] = []
        while calls := self.calls(results):
            results += map(result_of, calls)
        return results


def two_lookups(rng: random.Random) -> Problem:
    """Two lookups, as in HotpotQA's comparisons."""
    titles = [invent_name(rng) for _ in range(2)]

    def older(articles: Sequence[str]) -> str:
        return min(zip(map(_year, articles), titles, strict=True))[1]

    return Problem(f"Which film came out first, {' or '.join(titles)}?", _searches(titles), older)


def eight_lookups(rng: random.Random) -> Problem:
    """Eight lookups, as in Movie Recommendation."""
    titles = [invent_name(rng) for _ in range(8)]
    given, options = titles[:4], titles[4:]

    def nearest(articles: Sequence[str]) -> str:
        years = list(map(_year, articles))
        gaps = [abs(year - sum(years[:4]) / 4) for year in years[4:]]
        return min(zip(gaps, options, strict=True))[1]

    question = f"Which film is nearest in time to {', '.join(given)}? Options: {', '.join(options)}."
    return Problem(question, _searches(titles), nearest)


def arithmetic(rng: random.Random) -> Problem:
    """Four lookups that feed arithmetic, as in ParallelQA."""
    towns = [invent_name(rng) for _ in range(4)]
    towns.sort(key=world.population, reverse=True)
    return Problem(
        "How many more people live in {} and {} together than in {} and {}?".format(*towns),
        [
            *(Step(world.population, {"town": town}) for town in towns),
            Step(world.add, {"a": ResultOf(1), "b": ResultOf(2)}),
            Step(world.add, {"a": ResultOf(3), "b": ResultOf(4)}),
            Step(world.subtract, {"a": ResultOf(5), "b": ResultOf(6)}),
        ],
    )


def chain(rng: random.Random) -> Problem:
    """Four lookups, each of which needs the one before."""
    pupil = invent_name(rng)
    return Problem(
        f"Who taught the teacher of the teacher of the teacher of {pupil}?",
        [Step(world.teacher, {"person": person}) for person in (pupil, *map(ResultOf, (1, 2, 3)))],
    )


def fan_out(rng: random.Random) -> Problem:
    """A lookup for each of the two to eight items that a first lookup gives."""
    band = invent_name(rng)
    steps = [Step(world.members, {"band": band}), Step(world.born, {"person": ResultOf(1, each=True)})]
    return Problem(f"Who is the oldest member of the band {band}?", steps, oldest)


def pipeline(rng: random.Random) -> Problem:
    """A search, then a fetch and a summary for each of the two to eight hits in ten that score well."""
    topic = invent_name(rng)
    steps = [
        Step(world.find, {"topic": topic}),
        Step(world.fetch, {"url": ResultOf(1, each=True, score_over=0.5)}),
        Step(world.summarise, {"text": ResultOf(2, each=True)}),
    ]

    def first_film(results: Sequence[Any]) -> str:
        summaries: Sequence[str] = results[len(results) // 2 + 1 :]
        return min(summaries, key=_year).partition(" is a ")[0]

    question = f"Summarise the pages on {topic} that score over 0.5. Which of their films came out first?"
    return Problem(question, steps, first_film)


SHAPES: dict[str, Callable[[random.Random], Problem]] = {
    shape.__name__.replace("_", "-"): shape
    for shape in (two_lookups, eight_lookups, arithmetic, chain, fan_out, pipeline)
}


def oldest(results: Sequence[Any]) -> Any:
    members, *years = results
    return min(zip(years, members, strict=True), key=itemgetter(0))[1]


def _searches(titles: Sequence[str]) -> list[Step]:
    return [Step(world.search, {"title": title}) for title in titles]


def _year(article: str) -> int:
    return int(re.findall(r"\d{4}", article)[0])
