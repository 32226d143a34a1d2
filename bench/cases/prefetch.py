"""What starting reads early gains and costs, on simulated and replayed runs, in virtual time.

All use the simulation's default times: a first token after a median of 0.46 s, 50 tokens a second, and tools
that take a median of 0.6 s. A speed-up is the median of paired ratios, unless it is said to be of the mean.
"Hidden" is `Prefetcher()`, and "shown" is `Prefetcher(show=True)`.
"""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fanjoin.bench.cases.support.load import Table, public_data
from fanjoin.bench.cases.support.recorded import Record, Replayed, Service
from fanjoin.bench.comparison.estimates import median_ratio
from fanjoin.bench.comparison.report import times
from fanjoin.bench.comparison.results import WITH_PREFETCHER, Comparison, Prefetch, Speedup, Trial
from fanjoin.bench.comparison.running import PLANNERS, compare
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import Workload
from fanjoin.bench.simulation.world import invent_name
from fanjoin.kernel.prefetch.prefetcher import Prefetcher
from fanjoin.kernel.run import Planner
from fanjoin.planners.compiler.compiler import Compiler

COLD, QUESTIONS = 40, 200
"""How many questions a prefetcher learns from first, and how many are measured after those."""

WORKLOADS = {"two-lookups": 1.3, "eight-lookups": 1.4, "arithmetic": 1.5, "chain": 1.6, "fan-out": 1.45}
"""Each with its target: the speed-up of the compiler with shown guesses over plain parallel ReAct."""

_MODES: dict[str, Prefetch] = {"hidden": True, "shown": "show"}
_BASELINE = "react-parallel"
_READ_INTENTS = ("GetWeather", "SearchCreativeWork", "SearchScreeningEvent")

Row = tuple[str, str, str]
"""A measure, its figure and any target."""


# The built-in workloads


def _compare(name: str, planners: dict[str, Planner], prefetch: Prefetch, size: int) -> list[Trial]:
    work = Workload(name, size=size)
    model = work.provider.model()
    running = compare(work.questions, model=model, tools=work.tools, planners=planners, prefetch=prefetch)
    return in_virtual_time(running).trials


def _speedup(trials: Sequence[Trial], planner: str, over: str) -> str:
    after, before = ([each for each in trials if each.planner == name] for name in (planner, over))
    return times(Speedup.of(after, over=before))


def workload(name: str, questions: int = QUESTIONS) -> Iterator[Row]:
    for mode, prefetch in _MODES.items():
        is_main = prefetch == "show"
        names = ["react"] * (is_main and name == "eight-lookups") + [_BASELINE, "compiler"]
        trials = _compare(name, {each: PLANNERS[each] for each in names}, prefetch, COLD + questions)
        warm = [each for each in trials if each.number > COLD]
        compiler, react = "compiler" + WITH_PREFETCHER, _BASELINE + WITH_PREFETCHER
        if not is_main:
            yield (
                "Compiler without a prefetcher, over parallel ReAct",
                _speedup(warm, "compiler", _BASELINE),
                "",
            )
        target = f"{WORKLOADS[name]:g}x" * is_main
        yield f"Compiler, {mode}, over parallel ReAct", _speedup(warm, compiler, _BASELINE), target
        if "react" in names:
            yield f"Compiler, {mode}, over serial ReAct", _speedup(warm, compiler, "react"), "4.2x"
        yield f"Parallel ReAct, {mode}, over itself without", _speedup(warm, react, _BASELINE), ""
        if is_main:
            yield from _costs(trials, compiler)


def _costs(trials: Sequence[Trial], planner: str) -> Iterator[Row]:
    cold = [each for each in trials if each.number <= COLD]
    yield f"Cold start: compiler, shown, on the first {COLD}", _speedup(cold, planner, _BASELINE), ""
    own = [each for each in trials if each.planner == planner]
    first = next((str(each.number) for each in own if each.result.usage.model_calls == 1), "none")
    yield "Cold start: the first question that takes one model call", first, ""
    whole = Comparison.of(trials).planners
    extra = _share(whole[planner].extra_tool_calls, whole["compiler"].tool_calls)
    yield "Extra tool calls, cold start included", extra, ""


def opening(questions: int = QUESTIONS) -> Iterator[Row]:
    def members_and_births(question: str, _: Any) -> str:
        band = question.rpartition("the band ")[2].removesuffix("?")
        return f"1. members({json.dumps(band)})\n2. born(each($1))"

    planners = {name: PLANNERS[name] for name in (_BASELINE, "compiler")}
    trials = _compare(
        "fan-out", planners | {"opening": Compiler(opening=members_and_births)}, False, questions
    )
    yield "Compiler with an opening, over parallel ReAct", _speedup(trials, "opening", _BASELINE), ""
    yield "The same, over the compiler without", _speedup(trials, "opening", "compiler"), ""


# Recorded conversations


def _trained(service: Service, train: list[Record], folder: str) -> Callable[..., Prefetcher]:
    """Gives copies of a prefetcher that has served `train`, so that the test set does not teach it."""
    prefetcher, path = Prefetcher(), Path(folder, "learnt.json")
    in_virtual_time(service.replay(train, prefetcher))
    prefetcher.save(path)
    return partial(Prefetcher.load, path)


def tau(domain: str) -> Iterator[Row]:
    train, test, *lookups = (
        [each for each in public_data(f"tau_traces/{name}.jsonl.gz") if each["domain"] == domain]
        for name in ("train", "test", "train_lookups", "test_lookups")
    )
    if not (train and test):
        return
    service = Service(train + test, [each for part in lookups for each in part])
    plain = in_virtual_time(service.replay(test, None))
    with TemporaryDirectory() as folder:
        load = _trained(service, train, folder)
        for mode, prefetch in _MODES.items():
            replays = (service.replay([each], load(show=prefetch == "show")) for each in test)
            runs = [run for replay in replays for run in in_virtual_time(replay)]
            early, unused = _early_and_unused(runs)
            is_held = domain == "retail"
            yield f"Reads started early, {mode}", early, "70%" * is_held
            yield f"Guesses that the record does not ask for, {mode}", unused, "at most 30%" * is_held
            pairs = list(zip(plain, runs, strict=True))
            reading = _sooner([pair for pair in pairs if pair[0].reads])
            target = "1.25x" * (is_held and prefetch == "show")
            yield f"The answer's first token in runs that read, {mode}", reading, target
            yield (
                f"The same in other runs, {mode}",
                _sooner([pair for pair in pairs if not pair[0].reads]),
                "",
            )


def snips() -> Iterator[Row]:
    def conversation(row: Record) -> Record:
        (call,) = row["calls"]
        effect = "read" if call["name"] in _READ_INTENTS else "write"
        return _one_message(row["id"], row["question"], [call | {"effect": effect}])

    train, test = (
        [*map(conversation, public_data(f"snips_calls/{name}.jsonl.gz"))] for name in ("train", "test")
    )
    if not (train and test):
        return
    service = Service(train + test)
    with TemporaryDirectory() as folder:
        load = _trained(service, train, folder)
        # Loading takes longer than a run, so a copy serves a hundred.
        replays = (service.replay(test[start : start + 100], load()) for start in range(0, len(test), 100))
        early, unused = _early_and_unused([run for replay in replays for run in in_virtual_time(replay)])
    yield "Three read intents: the exact call started early", early, "60%"
    yield "Guesses unused, over all seven intents", unused, ""


# Questions that follow no pattern


def _at_random(rng: random.Random) -> tuple[str, list[Record]]:
    """Up to three reads, each of any tool, and of a name in the question or of one that is not."""
    names = [invent_name(rng) for _ in range(4)]
    reads = [
        _read(rng.choice(["search", "population", "teacher"]), rng.choice([*names, invent_name(rng)]))
        for _ in range(rng.randint(0, 3))
    ]
    return "Tell me about {}, {}, {} and {}.".format(*names), reads


def _some_of_the_time(share: float, rng: random.Random) -> tuple[str, list[Record]]:
    name = invent_name(rng)
    return f"What do you know of {name}?", [_read("search", name)] * (rng.random() < share)


NO_PATTERN: dict[str, Callable[[random.Random], tuple[str, list[Record]]]] = {
    "Reads at random": _at_random,
    **{
        f"One wording, read {share:.0%} of the time": partial(_some_of_the_time, share)
        for share in (0.2, 0.5, 0.7, 0.85)
    },
}


def no_pattern(name: str, questions: int = COLD + QUESTIONS) -> dict[str, list[tuple[Replayed, Replayed]]]:
    """By mode, each run without a prefetcher and with one, from its cold start."""
    rng = random.Random(name)
    asked = [_one_message(str(number), *NO_PATTERN[name](rng)) for number in range(questions)]
    service = Service(asked)
    plain = in_virtual_time(service.replay(asked, None))
    found = {}
    for mode, prefetch in _MODES.items():
        runs = in_virtual_time(service.replay(asked, Prefetcher(show=prefetch == "show")))
        found[mode] = list(zip(plain, runs, strict=True))
    return found


def _no_pattern_rows() -> Iterator[Row]:
    for name in NO_PATTERN:
        for mode, pairs in no_pattern(name).items():
            slower = sum(before < after - 1e-6 for before, after in first_tokens(pairs))
            _, unused = _early_and_unused([run for _, run in pairs])
            figure = f"{_sooner(pairs)}; {slower} of {len(pairs)} runs slower; guesses unused: {unused}"
            yield f"{name}, {mode}", figure, "1x" if mode == "hidden" else "0.98x"


def _read(tool: str, name: str) -> Record:
    return {"name": tool, "effect": "read", "arguments": {"name": name}}


def _one_message(id: str, question: str, calls: list[Record]) -> Record:
    turn = {"role": "model", "text": "", "calls": [call | {"result": "ok"} for call in calls]}
    answer = {"role": "model", "text": "Here it is.", "calls": []}
    return {"id": id, "steps": [{"role": "user", "text": question}, *[turn] * bool(calls), answer]}


# Figures


def first_tokens(pairs: Sequence[tuple[Replayed, Replayed]]) -> list[tuple[float, float]]:
    """Of the runs that have an answer."""
    return [(a.first_token, b.first_token) for a, b in pairs if a.first_token and b.first_token]


def _sooner(pairs: Sequence[tuple[Replayed, Replayed]]) -> str:
    moments = first_tokens(pairs)
    before, after = map(sum, zip(*moments, strict=True))
    return f"{median_ratio(a / b for a, b in moments):.2f}x, and {before / after:.2f}x of the mean"


def _early_and_unused(runs: Sequence[Replayed]) -> tuple[str, str]:
    """A read that was shown counts as unused if the record does not ask for it."""
    reads, early, guesses = (
        sum(getattr(run, name) for run in runs) for name in ("reads", "early", "guesses")
    )
    return _share(early, reads), _share(guesses - early, guesses)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part:,} of {whole:,})" if whole else "none"


def report() -> Table:
    parts = [
        *((name, workload(name)) for name in WORKLOADS),
        ("fan-out", opening()),
        *((f"tau_traces {domain}", tau(domain)) for domain in ("retail", "airline")),
        ("snips_calls", snips()),
        ("no pattern", _no_pattern_rows()),
    ]
    return [
        ["Questions", "Measure", "Figure", "Target"],
        *([name, *row] for name, rows in parts for row in rows),
    ]
