"""The table: who is measured on what, and the target that fanjoin is held to."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

from fanjoin.bench.peers import measures

Measure = Callable[[], Coroutine[Any, Any, float]]

OURS = "fanjoin"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One row of the table: a measure for each contender, and fanjoin's target."""

    title: str
    style: str
    """Formats a figure."""
    ours: Measure
    peers: Mapping[str, Measure]
    beside: Mapping[str, Measure] = field(default_factory=dict)
    """Baselines, and fanjoin with other settings. The target does not depend on these."""
    goal: str
    share: float | None = None
    """The target, as a share of the best peer's figure."""
    limit: float | None = None
    """The target, whatever the peers do."""

    @property
    def contenders(self) -> dict[str, Measure]:
        return {OURS: self.ours, **self.peers, **self.beside}

    def target(self, figures: Mapping[str, float]) -> float | None:
        """`None` unless every peer that it depends on was measured."""
        if self.share is None:
            return self.limit
        if not figures.keys() >= self.peers.keys():
            return None
        return self.share * min(figures[name] for name in self.peers)


def _lazy(function: str, **options: bool) -> Callable[..., Any]:
    """A contender's function, which is imported only when it is called."""
    return lambda *args: resolve_name(f"{__package__}.contenders.{function}")(*args, **options)


def _graphs() -> Row:
    def by(function: str) -> Measure:
        return partial(measures.over_critical_path, _lazy(function))

    return Row(
        title="Run time over the critical path, random 30-task graphs",
        style="{:.3f}",
        ours=by("fanjoin:graph"),
        peers={"StateGraph": by("langgraph:graph"), "functional API": by("langgraph:functional_graph")},
        beside={"bare asyncio": by("bare:graph")},
        goal="Fixed",
        limit=1.01,
    )


def _per_task(function: str, count: int = 1000, **options: bool) -> Measure:
    return partial(measures.microseconds_per_task, _lazy(function, **options), count)


def _no_ops(shape: str, dynamic: str) -> Row:
    return Row(
        title=f"CPU per no-op task, 1,000 {shape}",
        style="{:.0f} µs",
        ours=_per_task(f"fanjoin:{shape}"),
        peers={
            "StateGraph by nodes": _per_task(f"langgraph:{shape}_by_nodes"),
            f"StateGraph by {dynamic}": _per_task(f"langgraph:{shape}_by_{dynamic.lower()}"),
            "functional API": _per_task(f"langgraph:functional_{shape}"),
        },
        beside={
            "fanjoin, a token a chunk": _per_task(f"fanjoin:{shape}", by_token=True),
            "fanjoin with `result.trace`": _per_task(f"fanjoin:{shape}", export=True),
            "bare asyncio": _per_task(f"bare:{shape}"),
        },
        goal="A seventh of the best",
        share=1 / 7,
    )


def _scaling(shape: str) -> Row:
    return Row(
        title=f"CPU per no-op task, 10,000 {shape}",
        style="{:.0f} µs",
        ours=_per_task(f"fanjoin:{shape}", 10_000),
        peers={"fanjoin at 1,000": _per_task(f"fanjoin:{shape}")},
        goal="1.5 times that",
        share=1.5,
    )


def _over_http(*, stream: bool) -> Row:
    def by(contender: str, **options: bool) -> Measure:
        return partial(measures.milliseconds_per_run, _lazy(f"{contender}:agent", **options))

    terms = "all stream" if stream else "only fanjoin streams"
    return Row(
        title=f"CPU per run: 8 tool calls and an answer, over HTTP, {terms}",
        style="{:.1f} ms",
        ours=by("fanjoin"),
        peers={
            "openai-agents": by("openai_agents", stream=stream),
            "LangChain": by("langchain", stream=stream),
            "pydantic-ai": by("pydantic_ai", stream=stream),
        },
        beside={
            "fanjoin with `result.trace`": by("fanjoin", export=True),
            "bare httpx": by("bare", stream=stream),
        },
        goal="A fifth of the best" if stream else "A quarter of the best",
        share=1 / 5 if stream else 1 / 4,
    )


def _pairs(times: str, seeds: Sequence[int | None]) -> Row:
    def by(contender: str, **options: bool) -> Measure:
        return partial(measures.seconds_for_pairs, _lazy(f"{contender}:pairs", **options), seeds)

    return Row(
        title=f"Dependent calls while the plan streams, {times} tool times",
        style="{:.3f} s",
        ours=by("fanjoin"),
        peers={
            "CodeMode with awaits": by("code_mode", gather=False),
            "with `gather`": by("code_mode", gather=True),
        },
        beside={"the bound": partial(measures.bound_for_pairs, seeds)},
        goal="The best",
        share=1,
    )


def _memory() -> Row:
    def by(function: str) -> Measure:
        return partial(measures.kib_per_waiting_run, _lazy(function), 1000)

    return Row(
        title="Memory per waiting run of 8 tasks, 1,000 runs",
        style="{:.1f} KiB",
        ours=by("fanjoin:wide"),
        peers={
            "StateGraph by nodes": by("langgraph:wide_by_nodes"),
            "StateGraph by Send": by("langgraph:wide_by_send"),
            "functional API": by("langgraph:functional_wide"),
        },
        beside={"bare asyncio": by("bare:wide")},
        goal="Half of the best",
        share=1 / 2,
    )


def _imports() -> Row:
    def by(statement: str) -> Measure:
        return partial(measures.seconds_to_import, statement)

    return Row(
        title="CPU to import",
        style="{:.2f} s",
        ours=by("import fanjoin"),
        peers={"LangGraph": by("import langgraph.graph")},
        beside={
            "fanjoin with `OpenAIChat`": by("from fanjoin.adapters import OpenAIChat"),
            "anyio, httpx and pydantic": by(
                "import anyio, httpx; from pydantic import BaseModel, TypeAdapter"
            ),
        },
        goal="A quarter of that",
        share=1 / 4,
    )


ROWS = {
    "graphs": _graphs(),
    "wide": _no_ops("wide", "Send"),
    "deep": _no_ops("deep", "loop"),
    "wider": _scaling("wide"),
    "deeper": _scaling("deep"),
    "http": _over_http(stream=True),
    "http-whole": _over_http(stream=False),
    "pairs": _pairs("even", [None] * 3),
    "uneven": _pairs("uneven", range(5)),
    "memory": _memory(),
    "import": _imports(),
}


def cells(row: Row, figures: Mapping[str, float]) -> list[str]:
    def listed(names: Mapping[str, Measure]) -> str:
        return "; ".join(f"{name} {row.style.format(figures[name])}" for name in names if name in figures)

    target = row.target(figures)
    return [
        row.title,
        row.style.format(figures[OURS]),
        listed(row.peers),
        listed(row.beside),
        row.goal if target is None else f"{row.goal}: {row.style.format(target)}",
        "" if target is None else "Yes" if figures[OURS] <= target else "No",
    ]
