"""Running a line of a plan that is a Python expression. Nothing is handed to `eval` or `exec`.

checker.py      Python's syntax tree becomes terms, and all that the language lacks is rejected
trees.py        what the checker and the linker ask about a tree
lines.py        a line's term becomes a task of the plan
terms.py        evaluating a term never waits: a tool call is planned, and a reference stands for its value
lists.py        lists whose items arrive one by one
operations.py   what operators, functions and methods do with values that exist
bounds.py       the caps on steps, sizes and calls
"""
