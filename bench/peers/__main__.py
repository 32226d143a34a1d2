"""Print the table of fanjoin beside its peers."""

import argparse
import asyncio
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata

from fanjoin.bench.peers.rows import OURS, ROWS, cells

_PACKAGES = (
    "langgraph",
    "langchain",
    "langchain-openai",
    "openai-agents",
    "pydantic-ai-slim",
    "pydantic-ai-harness",
)

# A child inherits nothing else, so no key, proxy or exporter of the caller's can reach a peer.
_INHERITED = ("PATH", "HOME", "TMPDIR", "LANG", "PYTHONPATH", "SYSTEMROOT")
_SILENCE = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "*",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--alone", action="store_true", help="measure only fanjoin, which needs no peer")
    parser.add_argument("--rounds", type=int, default=1, help="take turns so many times, and keep each best")
    parser.add_argument(
        "--here", metavar="NAME", help="measure one contender in this process, as for a profiler"
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    os.environ.clear()
    os.environ.update(inherited | _SILENCE)
    if options.here is None:
        _print_table(options.rows or ROWS, options.rounds, alone=options.alone)
        return
    for key in options.rows or ROWS:
        if options.here not in (contenders := ROWS[key].contenders):
            parser.error(f"row {key} has no {options.here!r}; choose from {list(contenders)}")
        print(asyncio.run(contenders[options.here]()), flush=True)


def _print_table(keys: Iterable[str], rounds: int, *, alone: bool) -> None:
    try:
        versions = [f"{name} {metadata.version(name)}" for name in (() if alone else _PACKAGES)]
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed: run `make bench-peers`, or pass --alone")
    machine = f"Python {platform.python_version()} on {os.cpu_count()} {platform.machine()} cores"
    print(", ".join([machine, *versions]), end="\n\n")
    _print_cells(["Measure", OURS, "Peers", "Beside them", "Target", "Met"])
    _print_cells(["---"] * 6)
    for key in keys:
        names = [name for name in ROWS[key].contenders if name.startswith(OURS) or not alone]
        turns = [{name: _in_new_process(key, name) for name in names} for _ in range(rounds)]
        _print_cells(cells(ROWS[key], {name: min(turn[name] for turn in turns) for name in names}))


def _in_new_process(key: str, name: str) -> float:
    """Measure in a new process, so that no garbage collection walks another contender's modules."""
    command = [sys.executable, "-m", str(__package__), key, "--here", name]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if not child.stdout:  # not its exit code: CodeMode's sandbox sometimes aborts as Python shuts down
        sys.exit(f"{name} failed in row {key}")
    return float(child.stdout)


def _print_cells(texts: list[str]) -> None:
    print(f"| {' | '.join(texts)} |", flush=True)


if __name__ == "__main__":
    main()
