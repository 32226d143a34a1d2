"""The task graph: facts in, commands out, no I/O.

Each waiting node counts its unmet inputs, so an edge costs O(1) when it is added and O(1) when its
input ends. A node may name inputs that have not been added yet. That makes cycles possible, and
they are found in linear time when the graph closes.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Node = TypeVar("Node")

_MAX_WEIGHT = 256
_UNRANKED = 0


@dataclass(slots=True)
class Start(Generic[Node]):
    """The command to run a node, whose inputs all exist."""

    node: Node


@dataclass(slots=True)
class Skip(Generic[Node]):
    """The command to give up on a node, because its input `cause` did not succeed."""

    node: Node
    cause: Node


@dataclass(slots=True)
class Circular(Generic[Node]):
    """The command to give up on a node that waits for itself."""

    node: Node


Command = Start[Node] | Skip[Node] | Circular[Node]


class Graph(Generic[Node]):
    """A dependency graph. It gives one command for each node, once its inputs have ended or one fails."""

    __slots__ = (
        "_dependents",
        "_last_rank",
        "_lenient",
        "_may_have_cycles",
        "_ranks",
        "_succeeded",
        "_unmet",
        "_weights",
    )

    def __init__(self) -> None:
        self._unmet: dict[Node, dict[Node, None]] = {}  # ordered sets, so commands never depend on hashes
        self._dependents: defaultdict[Node, list[Node]] = defaultdict(list)
        self._succeeded: dict[Node, bool] = {}
        self._lenient: dict[Node, None] = {}  # mostly empty, and then smaller than a set
        self._weights: dict[Node, int] = {}
        self._ranks: dict[Node, int] = {}
        self._last_rank = _UNRANKED
        self._may_have_cycles = False

    def add(self, node: Node, inputs: Iterable[Node], *, lenient: bool = False) -> list[Command[Node]]:
        """A `lenient` node needs its inputs only to end, whether or not they succeed."""
        if lenient:
            self._lenient[node] = None
        unmet: dict[Node, None] = {}
        for each in inputs:
            if each not in self._succeeded:
                unmet[each] = None
            elif not (self._succeeded[each] or lenient):
                return [Skip(node, each), *self.fail(node)]
        if not unmet:
            return [Start(node)]
        self._unmet[node] = unmet
        self._weights.clear()
        if node in self._ranks:
            self._ranks.clear()
        for each in unmet:
            self._dependents[each].append(node)
        if node in self._dependents:  # it was named before it was added
            self._may_have_cycles = True
        return []

    def extend(self, node: Node, inputs: Iterable[Node]) -> list[Command[Node]]:
        """Give more inputs to a node that is still waiting."""
        if (unmet := self._unmet.get(node)) is None:
            return []
        self._may_have_cycles = True
        self._weights.clear()
        if node in self._ranks:
            self._ranks.clear()
        for each in inputs:
            if each not in self._succeeded and each not in unmet:
                unmet[each] = None
                self._dependents[each].append(node)
            elif self._succeeded.get(each) is False and node not in self._lenient:
                del self._unmet[node]
                return [Skip(node, each), *self.fail(node)]
        return []

    def succeed(self, node: Node) -> list[Command[Node]]:
        self._succeeded[node] = True
        commands: list[Command[Node]] = []
        for each in self._dependents.pop(node, ()):
            if self._frees(node, each):
                commands.append(Start(each))
        return commands

    def fail(self, node: Node) -> list[Command[Node]]:
        commands: list[Command[Node]] = []
        failed = [node]
        for cause in failed:
            self._succeeded[cause] = False
            for dependent in self._dependents.pop(cause, ()):
                if dependent in self._lenient:
                    if self._frees(cause, dependent):
                        commands.append(Start(dependent))
                elif self._unmet.pop(dependent, None):
                    commands.append(Skip(dependent, cause))
                    failed.append(dependent)
        return commands

    def close(self) -> list[Command[Node]]:
        """Give up on the nodes that wait for themselves. Every input that was named must have been added."""
        commands: list[Command[Node]] = []
        while self._may_have_cycles and (circular := self._cycles_among(self._stuck())):
            for node in circular:
                del self._unmet[node]
                commands.append(Circular(node))
            for node in circular:
                commands += self.fail(node)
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

    def waits_for_one(self, node: Node, other: Node) -> bool:
        """Like `waits_for`. Asked along a chain, it walks each link once, and not once for each asking."""
        ranks, stack = self._ranks, [node]
        while stack:  # depth first, so that a node ranks above all that it waits for
            if (each := stack[-1]) not in ranks:
                ranks[each], inputs = _UNRANKED, self._unmet.get(each, {})
                if any(ranks.get(one) == _UNRANKED for one in inputs):  # a cycle has no such order
                    ranks.clear()
                    return self.waits_for(node, {other})
                stack += [one for one in inputs if one not in ranks]
            elif ranks[stack.pop()] == _UNRANKED:
                ranks[each] = self._last_rank = self._last_rank + 1
        return other in ranks and ranks[other] <= ranks[node] and self.waits_for(node, {other})

    def unblocks(self, node: Node) -> int:
        """How many nodes wait for `node`, directly or not. Counting stops at a few hundred."""
        if node not in self._weights:
            seen, frontier = {node}, [node]
            for each in frontier:
                if len(seen) > _MAX_WEIGHT:
                    break
                fresh = {other for other in self._dependents.get(each, ()) if other in self._unmet} - seen
                seen |= fresh
                frontier += fresh
            self._weights[node] = len(seen) - 1
        return self._weights[node]

    def _frees(self, node: Node, dependent: Node) -> bool:
        """Strike `node` from what `dependent` waits for, and tell whether it was the last."""
        if (unmet := self._unmet.get(dependent)) is None:
            return False
        del unmet[node]
        if not unmet:
            del self._unmet[dependent]
        return not unmet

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

    def _cycles_among(self, stuck: dict[Node, int]) -> list[Node]:
        # Every stuck node has a stuck input, so a walk upwards meets itself or an earlier walk.
        circular: list[Node] = []
        walked: set[Node] = set()
        for node in stuck:
            trail = []
            while node not in walked:
                walked.add(node)
                trail.append(node)
                node = next(each for each in self._unmet[node] if each in stuck)
            if node in trail:
                circular += trail[trail.index(node) :]
        return circular
