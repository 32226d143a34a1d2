"""The options that `fanjoin run`, `resume` and `batch` share, and the kernel that they describe."""

import shlex
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from fanjoin import Kernel, Limits, PlanAndExecute, tool
from fanjoin.cli.options import models, strategies, toolkits
from fanjoin.cli.terminal import display
from fanjoin.kernel.journal.store import Journal
from fanjoin.kernel.tools.tool import AnyTool, Toolbox
from fanjoin.kernel.values.previews import shorten

BaseURLOption = Annotated[str | None, typer.Option(metavar="URL", help="Of an OpenAI-compatible server.")]
PlannerOption = Annotated[
    str, typer.Option(help=f"One of {', '.join(strategies.NAMED)}; or your own, as file.py:name.")
]
ProtocolOption = Annotated[
    str | None, typer.Option(help="ReAct's: native or text. By default text for a local model, else native.")
]
AskOption = Annotated[
    list[str] | None,
    typer.Option(metavar="TOOL", help="Ask before each call of this tool; * is a wildcard. Repeatable."),
]
ReviewOption = Annotated[
    bool, typer.Option("--review", help="Ask before any of a plan runs. Needs --planner plan-and-execute.")
]
JSONOption = Annotated[bool, typer.Option("--json", help="Print only the result, as JSON.")]


@dataclass(frozen=True)
class Agent:
    """The command-line options that describe an agent: its model, tools, planner and journal."""

    model: str
    base_url: str | None
    tools: str | None
    mcp: list[str] | None
    trust_mcp: bool
    planner: str
    protocol: str | None
    ask: list[str] | None
    review: bool
    journal: str | None

    def prepare(
        self, journal: Journal | None, limits: Limits | None = None, *, may_repeat: bool = False
    ) -> tuple[AbstractAsyncContextManager[Kernel], str]:
        """The kernel, and a notice for the user. Raises `ValueError`, `BadToolkit` and `ModelError`.

        `limits` are laid over the model's own. `may_repeat` says that a question may be asked again.
        """
        toolkit = toolkits.choose(self.tools, self.mcp, self.trust_mcp)
        protocol = self.protocol or ("text" if self.model.startswith("local") else "native")
        planner = strategies.choose(self.planner, protocol, toolkit)
        if self.review:
            if not isinstance(planner, PlanAndExecute):
                raise ValueError("--review needs --planner plan-and-execute; --ask works with any planner")
            planner = replace(planner, review=True)
        serving = models.choose(self.model, self.base_url)

        @asynccontextmanager
        async def opened() -> AsyncIterator[Kernel]:
            async with toolkit.connected() as tools:
                gated = self._gated(tools)
                if may_repeat and (acting := [each.name for each in tools if each.effect != "read"]):
                    display.tell(
                        "without --journal, a question that is asked again repeats any side effects of "
                        + shorten(", ".join(acting), 200)
                    )
                async with (
                    serving as model,
                    Kernel(planner, model=model, tools=gated, journal=journal) as made,
                ):
                    if limits is not None:
                        limits.update(**model.limits._settings | limits._settings)
                        model.limits = limits
                    yield made

        return opened(), toolkit.notice

    def resume_command(self, run_id: str) -> str:
        """The command line that resumes the run. Values that may hold a secret are left as "..."."""
        words = ["fanjoin", "resume"]
        for name, given in vars(self).items():
            for value in given if isinstance(given, list) else [given]:
                flag = f"--{name.replace('_', '-')}"
                if value is True:
                    words.append(flag)
                elif value and (flag, value) != ("--planner", "compiler"):
                    is_secret = name == "mcp" or ("://" in value and bool({"@", "?"} & set(value)))
                    words += [flag, "..." if is_secret else value]
        return shlex.join([*words, "--", run_id] if run_id.startswith("-") else [*words, run_id])

    def _gated(self, tools: Toolbox) -> list[AnyTool]:
        names: set[str] = set()
        for pattern in self.ask or ():
            if not (matched := {name for name in tools.names if fnmatchcase(name, pattern)}):
                raise toolkits.BadToolkit(f"--ask {pattern!r} matches none of {', '.join(tools.names)}")
            names |= matched
        return [tool(each, approval=True, prefetch=False) if each.name in names else each for each in tools]
