"""python -m fanjoin.bench.cases [NAME ...] prints the manual's tables, one for each module here."""

import pkgutil
import random
import sys
from importlib import import_module

from fanjoin.bench import cases

CASES = [name for _, name, _ in pkgutil.iter_modules(cases.__path__) if name not in ("__main__", "support")]

if unknown := set(sys.argv[1:]) - set(CASES):
    sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(CASES)}")
for name in sys.argv[1:] or CASES:
    case = import_module(f"{cases.__name__}.{name}")  # only now, since some need an extra
    print(f"{name}: {case.__doc__}\n", flush=True)
    random.seed(0)  # for the jitter of retries
    headings, *rows = case.report()
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
