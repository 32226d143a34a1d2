"""Fuzz the parser of replies, and the checker of expressions behind it.

Neither may raise, apart from a rejection, and chunking may change nothing.

    pip install atheris
    PYTHONPATH=tests python tests/fuzz/fuzz_replies.py -max_total_time=240 -max_len=400 -timeout=10
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fanjoin.planners"]):
    from fanjoin.kernel.errors import Rejected
    from fanjoin.kernel.tools.tool import Toolbox
    from fanjoin.planners.interpreter.checker import Checker, answer_in
    from fanjoin.planners.interpreter.terms import Known
    from fanjoin.planners.language.statements import Expression
    from support.replies import read
    from support.store import Store

TOOLS = Toolbox(Store().tools)


class AnyNames:
    def line(self, name):
        return Known(None) if name.startswith("$") else None

    def literal(self, written):
        return written

    def after(self, written):
        return []


def check(data):
    options, text = sum(data[:1]), data[1:].decode(errors="ignore")
    found, whole = read(text, len(text) + 1, is_planner=bool(options & 1))
    assert read(text, 1 + options // 2 % 4, is_planner=bool(options & 1))[1] == whole
    for each in found:
        if isinstance(each, Expression):
            with suppress(Rejected):
                Checker(TOOLS, AnyNames()).line(answer_in(each.tree) if each.name == "finish" else each.tree)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        cases = [path.read_text() for path in Path(__file__).parents[1].glob("data/*_cases.jsonl")]
        for number, line in enumerate("".join(cases).splitlines()):
            Path(corpus, str(number)).write_text("1" + json.loads(line)["plan"])
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
