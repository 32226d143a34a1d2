"""The task graph: facts in, commands out, no I/O.

Each waiting node counts its unmet inputs, so an edge costs O(1) when it is added and O(1) when its
input ends. A node may name inputs that have not been added yet. That makes cycles possible, and
they are found in one linear pass when the graph closes.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Node = TypeVar("Node")


@dataclass(slots=True)
class Start(Generic[Node]):
    node: Node


@dataclass(slots=True)
class Skip(Generic[Node]):
    node: Node
    cause: Node


@dataclass(slots=True)
class Circular(Generic[Node]):
    node: Node


Command = Start[Node] | Skip[Node] | Circular[Node]


class Graph(Generic[Node]):
    """Gives exactly one command for every node that is added, once all its inputs have ended or one fails."""

    def __init__(self) -> None:
        self._unmet: dict[Node, dict[Node, None]] = {}  # ordered sets, so commands never depend on hashes
        self._dependents: defaultdict[Node, list[Node]] = defaultdict(list)
        self._succeeded: dict[Node, bool] = {}

    def add(self, node: Node, inputs: Iterable[Node]) -> list[Command[Node]]:
        unmet = dict.fromkeys(each for each in inputs if not self._succeeded.get(each))
        if not unmet:
            return [Start(node)]
        for each in unmet:
            if each in self._succeeded:
                return [Skip(node, each), *self.fail(node)]
        self._unmet[node] = unmet
        for each in unmet:
            self._dependents[each].append(node)
        return []

    def succeed(self, node: Node) -> list[Command[Node]]:
        self._succeeded[node] = True
        commands: list[Command[Node]] = []
        for dependent in self._dependents.pop(node, ()):
            if unmet := self._unmet.get(dependent):
                del unmet[node]
                if not unmet:
                    del self._unmet[dependent]
                    commands.append(Start(dependent))
        return commands

    def fail(self, node: Node) -> list[Command[Node]]:
        commands: list[Command[Node]] = []
        failed = [node]
        for cause in failed:
            self._succeeded[cause] = False
            for dependent in self._dependents.pop(cause, ()):
                if self._unmet.pop(dependent, None):
                    commands.append(Skip(dependent, cause))
                    failed.append(dependent)
        return commands

    def close(self) -> list[Command[Node]]:
        """No more nodes will come: give up on those that wait for themselves."""
        commands: list[Command[Node]] = []
        stuck = self._stuck()
        for node in stuck:
            if node in self._unmet:
                cycle = self._cycle_above(node, stuck)
                for member in cycle:
                    del self._unmet[member]
                    commands.append(Circular(member))
                for member in cycle:
                    commands += self.fail(member)
        return commands

    def waits_for(self, node: Node, others: set[Node]) -> bool:
        """Tell whether `node` is one of `others`, or cannot start before one of them ends."""
        seen, frontier = {node}, [node]
        for each in frontier:
            if each in others:
                return True
            fresh = self._unmet.get(each, {}).keys() - seen
            seen |= fresh
            frontier += fresh
        return False

    def _stuck(self) -> dict[Node, int]:
        """The nodes that would still wait if all others succeeded (Kahn's algorithm)."""
        blockers = {node: sum(each in self._unmet for each in unmet) for node, unmet in self._unmet.items()}
        free = [node for node, count in blockers.items() if not count]
        for node in free:
            del blockers[node]
            for dependent in self._dependents.get(node, ()):
                if dependent in blockers:
                    blockers[dependent] -= 1
                    if not blockers[dependent]:
                        free.append(dependent)
        return blockers

    def _cycle_above(self, node: Node, stuck: dict[Node, int]) -> list[Node]:
        # Every stuck node has a stuck input, so walking up must come back on itself.
        trail: dict[Node, int] = {}
        while node not in trail:
            trail[node] = len(trail)
            node = next(each for each in self._unmet[node] if each in stuck)
        return list(trail)[trail[node] :]
