"""The choices of `--planner`."""

from collections.abc import Callable
from typing import Any

import fanjoin
from fanjoin.cli.options.toolkits import Toolkit, load_planner
from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.run import Planner

Make = Callable[[dict[str, Any], dict[str, Any]], Planner]
"""Takes the toolkit's examples as options, and all the options for a ReAct."""

_NATIVE: dict[str, Any] = {"protocol": "native"}

NAMED: dict[str, Make] = {
    "compiler": lambda examples, _: fanjoin.Compiler(**examples),
    "compiler-native": lambda examples, _: fanjoin.Compiler(**examples, **_NATIVE),
    "react": lambda _, react: fanjoin.ReAct(**react),
    "react-parallel": lambda _, react: fanjoin.ReAct(parallel=True, **react),
    "rewoo": lambda examples, _: fanjoin.ReWOO(**examples),
    "plan-and-execute": lambda examples, react: fanjoin.PlanAndExecute(
        executor=fanjoin.ReAct(**react), **examples
    ),
    "chain-of-thought": lambda *_: fanjoin.ChainOfThought(),
    "plan-and-solve": lambda *_: fanjoin.PlanAndSolve(),
    "self-consistency": lambda *_: fanjoin.SelfConsistency(),
    "tree-of-thoughts": lambda *_: fanjoin.TreeOfThoughts(),
    "reflexion": lambda _, react: fanjoin.Reflexion(fanjoin.ReAct(**react)),
    "reflection": lambda *_: fanjoin.Reflection(),
}


def choose(name: str, protocol: str, toolkit: Toolkit, *, option: str = "--planner") -> Planner:
    require_choice("--protocol", protocol, ("native", "text"))
    source, _, own = name.rpartition(":")
    if source:
        return load_planner(source, own)
    require_choice(option, name, NAMED)
    examples = {"examples": toolkit.examples} if toolkit.examples else {}
    return NAMED[name](examples, {"protocol": protocol, **(examples if protocol == "text" else {})})


def choose_several(names: str, protocol: str, toolkit: Toolkit) -> dict[str, Planner]:
    """The planners in a comma-separated list, by name."""
    wanted = [name.strip() for name in names.split(",") if name.strip()] or [names]
    if twice := [name for name in wanted if wanted.count(name) > 1]:
        raise ValueError(f"--planners has {twice[0]!r} twice")
    return {name: choose(name, protocol, toolkit, option="each of --planners") for name in wanted}
