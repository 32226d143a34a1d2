"""python -m fanjoin.bench.cases [NAME ...] prints the tables of docs/evidence.md."""

import random
import sys

from fanjoin.bench.cases import auto, declared, hedging, overhead, sharing, soak, sockets

CASES = {
    each.__name__.rpartition(".")[2]: each
    for each in (overhead, declared, auto, sharing, hedging, sockets, soak)
}

if unknown := set(sys.argv[1:]) - CASES.keys():
    sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(CASES)}")
for name in sys.argv[1:] or CASES:
    print(f"{name}: {CASES[name].__doc__}\n", flush=True)
    random.seed(0)  # for the jitter of retries
    headings, *rows = CASES[name].report()
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
