"""From Python's syntax tree to terms. What the language lacks is rejected here, before any call starts."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, Protocol

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tasks.references import Reference
from fanjoin.kernel.tools.names import known_name, tool_named
from fanjoin.kernel.tools.tool import AnyTool, Toolbox
from fanjoin.planners.interpreter import operations, terms, trees
from fanjoin.planners.interpreter.operations import FUNCTIONS, METHODS, OPERATORS, ORDERINGS
from fanjoin.planners.interpreter.paths import with_backslashes
from fanjoin.planners.interpreter.terms import Apply, Choice, Known, Let, ListOf, Loop, Target, Term, Variable

BUILT_INS = (*FUNCTIONS, "ok", "each")

CONSTANTS = {"true": True, "false": False, "null": None}
_WHOLE_ARGUMENT = "bad syntax: each() must be a whole argument, and only one argument of a call"
_INSTEAD: dict[type[ast.AST], str] = {
    ast.Pow: "** is not allowed; multiply, or use a tool",
    ast.DictComp: "a dict comprehension is not allowed; write a list comprehension of pairs or dicts",
    ast.SetComp: "a set comprehension is not allowed; write a list comprehension",
    ast.Lambda: "a lambda may stand only as the key= of min, max or sorted",
    ast.Starred: "* cannot unpack arguments; pass the list, or its items by index",
    ast.NamedExpr: ":= is not allowed; name a line, as in 1. name = ...",
}
_ALLOWED = "write tool calls, + - * / // %, comparisons, and, or, not, conditions and list comprehensions"


class Names(Protocol):
    """What a line may refer to outside itself."""

    def line(self, name: str) -> Known | None:
        """The line that `$1` or a name stands for."""

    def literal(self, written: Any) -> Any:
        """A literal's value. A string may hold references."""

    def after(self, written: Any) -> list[Reference]: ...


class Checker:
    """The maker of one line's terms. Its methods raise `Rejected`, with words for the model."""

    def __init__(
        self, tools: Toolbox, names: Names, more_functions: Mapping[str, operations.Operation] | None = None
    ) -> None:
        self._tools, self._names, self._functions = tools, names, {**FUNCTIONS, **(more_functions or {})}
        self._variables: list[str] = []
        self._placed: list[terms.Call | Loop] = []
        self._used: list[Known] = []
        self._writes = self._depth = 0
        self._temporaries = count()
        self.is_tolerant = False
        """Whether it has an `ok(...)`."""

    @property
    def tools_called(self) -> list[AnyTool]:
        return [each.tool for each in self._placed if isinstance(each, terms.Call)]

    def line(self, tree: ast.expr) -> Term:
        term = self._leaving(tree)
        # A line's only call is known by the indexes of its loops alone, as the items of an `each` are.
        if len(self.tools_called) > 1:
            for place, each in enumerate(self._placed):
                each.place = (place,)
        return term

    def _term(self, node: ast.expr) -> Term:
        with self._deeper():
            writes, term = self._writes, self._any_term(node)
            term.may_write |= self._writes > writes
            if isinstance(term, Known) and isinstance(term.whole, Reference):
                self._used.append(term)
            return term

    def _leaving(self, node: ast.expr) -> Term:
        """A term whose value goes to a tool or to the model, which will read all of it."""
        term = self._term(node)
        if term.flows or isinstance(term, Known | terms.Call):  # a flowing list is measured once it is whole
            return term
        return Apply(operations.within_size, [term], may_write=term.may_write)

    def _any_term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value):
                return self._literal(value)
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute() | ast.Subscript() | ast.Call() if (spread := self._spread(node)) is not None:
                return self._any_term(spread)
            case ast.Attribute(owner, name):
                return self._index(owner, ast.Constant(_public(name)))
            case ast.Subscript(owner, key):
                return self._slice(owner, key) if isinstance(key, ast.Slice) else self._index(owner, key)
            case ast.Call():
                return self._call(node)
            case ast.List(elements) | ast.Tuple(elements) | ast.Set(elements):
                return ListOf(self._terms(elements))
            case ast.Dict(keys, values) if None not in keys:
                parts = [part for pair in zip(keys, values, strict=True) for part in pair if part]
                return Apply(operations.make_dict, self._terms(parts))
            case ast.JoinedStr(parts):
                return Apply(operations.concatenate, self._terms(parts))
            case ast.FormattedValue(value, conversion, ast.Constant(spec)):
                how = [Known(chr(conversion) if conversion > 0 else ""), Known(spec)]
                return Apply(operations.formatted, [self._term(value), *how])
            case ast.BinOp(left, operator, right):
                return Apply(_operation(operator), self._terms([left, right]))
            case ast.UnaryOp(operator, operand):
                return Apply(_operation(operator), [self._term(operand)])
            case ast.BoolOp(operator, operands):
                return self._and_or(operands, is_and=isinstance(operator, ast.And))
            case ast.Compare(left, operators, operands):
                return self._comparison(self._term(left), operators, operands)
            case ast.IfExp(condition, then, otherwise):
                test, taken = self._terms([condition, then])
                return Choice(test, taken, self._term(otherwise) if otherwise else None)
            case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
                return self._loop(clauses, lambda: self._term(element))
        raise _not_allowed(node)

    def _terms(self, nodes: Sequence[ast.expr]) -> list[Term]:
        return [self._term(each) for each in nodes]

    def _literal(self, value: Any) -> Term:
        if value is ... or isinstance(value, bytes | complex):
            raise Rejected(f"bad syntax: {value!r:.40} is not a value")
        if isinstance(value, float) and not math.isfinite(value):
            raise Rejected(f"bad syntax: {value} is not a number")
        return Known(self._names.literal(value))

    def _name(self, name: str) -> Term:
        if name in self._variables and name != "_":
            return Variable(name)
        if (line := self._names.line(_public(name))) is not None:
            return line
        if name in CONSTANTS:
            return Known(CONSTANTS[name])
        if name in self._tools or name in BUILT_INS:
            raise Rejected(f"bad syntax: write {name}(...), with its arguments in parentheses")
        raise Rejected(
            f"bad syntax: {name[:128]!r} is not a value; put text in quotes, and write $1 for line 1"
        )

    def _index(self, owner: ast.expr, key: ast.expr) -> Term:
        source, index, label = self._term(owner), self._term(key), trees.label_of(owner)
        if source.flows:
            return terms.Item(source, index, label)
        return Apply(operations.index, [source, index, Known(label)])

    def _slice(self, owner: ast.expr, limits: ast.Slice) -> Term:
        source = self._term(owner)
        match limits:
            case ast.Slice(None | ast.Constant(0), ast.Constant(int(upper)), None) if source.flows:
                return terms.First(source, upper)
        parts = [each or ast.Constant(None) for each in (limits.lower, limits.upper, limits.step)]
        return Apply(operations.slice_of, [source, *self._terms(parts)])

    def _and_or(self, operands: Sequence[ast.expr], *, is_and: bool) -> Term:
        first = self._term(operands[0])
        if len(operands) == 1:
            return first
        with self._deeper():
            rest, kept = self._and_or(operands[1:], is_and=is_and), Variable(self._temporary())
        branches = (rest, kept) if is_and else (kept, rest)
        choice = Choice(kept, *branches, may_write=rest.may_write)
        return Let(kept.name, first, choice, may_write=first.may_write or rest.may_write)

    def _comparison(self, left: Term, operators: Sequence[ast.cmpop], operands: Sequence[ast.expr]) -> Term:
        match operators[0], operands[0]:
            case ast.Is() | ast.IsNot(), operand if not trees.is_none(operand):
                raise Rejected("bad syntax: `is` is for None; compare anything else with ==")
        compare, right = _operation(operators[0]), self._term(operands[0])
        if len(operators) == 1:
            return Apply(compare, [left, right], may_write=right.may_write)
        middle = Variable(self._temporary())
        with self._deeper():
            rest = self._comparison(middle, operators[1:], operands[1:])
        may_write, first = right.may_write or rest.may_write, Variable(self._temporary())
        choice = Choice(Apply(compare, [first, middle]), rest, Known(False), may_write=may_write)
        return Let(
            first.name, left, Let(middle.name, right, choice, may_write=may_write), may_write=may_write
        )

    # Loops

    def _loop(self, clauses: Sequence[ast.comprehension], make_element: Callable[[], Term]) -> Loop:
        (clause, *others), outer = clauses, len(self._variables)
        if clause.is_async:
            raise Rejected("bad syntax: async is not needed; a comprehension's calls run at once")
        source, writes, used = self._term(clause.iter), self._writes, len(self._used)
        loop = Loop(self._target(clause.target), source, Known(None), splices=bool(others or clause.ifs))
        self._placed.append(loop)
        with self._deeper():
            condition = self._and_or(clause.ifs, is_and=True) if clause.ifs else None
            body = self._loop(others, make_element) if others else make_element()
        loop.may_write = self._writes > writes or source.may_write
        if condition is not None:
            body = Choice(condition, body if others else ListOf([body]), Known(()), may_write=loop.may_write)
        loop.body, loop.uses = body, list(dict.fromkeys(self._used[used:]))
        del self._variables[outer:]
        return loop

    def _target(self, node: ast.expr) -> Target:
        match node:
            case ast.Name(name) if not name.startswith("$"):
                self._variables.append(name if name == "_" else _public(name))
                return name
            case ast.Tuple(parts) | ast.List(parts):
                with self._deeper():
                    return [self._target(each) for each in parts]
        raise Rejected("bad syntax: `for` takes a name, or names to unpack each item into")

    def _spread(self, node: ast.expr) -> ast.expr | None:
        """`$1[*].url` as the comprehension that it is short for. It takes apart the tree that it is given."""
        clauses: list[ast.comprehension] = []
        top = ast.Expr(node)
        for holder in reversed(list(trees.chain(top))):
            match holder.value:
                case ast.Subscript(items, ast.Constant(value)) if value is ...:
                    holder.value = item = ast.Name(self._temporary())
                    clauses.append(ast.comprehension(item, items, [], 0))
        return ast.ListComp(top.value, clauses) if clauses else None

    def _each(self, node: ast.Call) -> Term | None:
        """`f(each($1).url)` as the comprehension that it is short for."""
        holders = [ast.Expr(each) for each in node.args]
        links = (holder for top in (*holders, *node.keywords) for holder in trees.chain(top))
        found = [holder for holder in links if self._is_each(holder.value)]
        if not found:
            return None
        if len(found) > 1 or len((each := found[0].value).args) != 1 or each.keywords:
            raise Rejected(_WHOLE_ARGUMENT)
        label = trees.label_of(each.args[0])
        found[0].value = item = ast.Name(f"each({label})")
        node.args = [holder.value for holder in holders]
        loop = self._loop([ast.comprehension(item, each.args[0], [], 0)], lambda: self._term(node))
        loop.each_of = label
        return loop

    # Calls

    def _call(self, node: ast.Call) -> Term:
        if (loop := self._each(node)) is not None:
            return loop
        keywords = {each.arg: each.value for each in node.keywords if each.arg}
        if len(keywords) < len(node.keywords):
            raise Rejected("bad arguments: give each one once, by position or as name=value")
        match node.func:
            case ast.Name() | ast.Attribute() if name := self._tool_named(node.func):
                return self._tool_call(self._tools[name], node.args, keywords)
            case ast.Name(name):
                return self._function(name, node.args, keywords)
            case ast.Attribute(owner, name) if name in METHODS:
                args = self._terms([owner, *node.args, *keywords.values()])
                return Apply(operations.checked(name, METHODS[name], args, keywords), args, list(keywords))
            case ast.Attribute(_, name):
                raise Rejected(f"unknown method {name[:128]!r}; the methods are {', '.join(METHODS)}")
        raise Rejected("bad syntax: only a tool, a function or a method can be called")

    def _tool_named(self, function: ast.expr) -> str | None:
        match function:
            case ast.Name(name):
                return known_name(name, self._tools.names)
            case ast.Attribute(ast.Name(owner), name) if owner not in self._variables:
                # A namespace, as in `functions.search`, unless a line has that name.
                tool = tool_named(f"{owner}.{name}", self._tools.names)
                return tool if tool and self._names.line(owner) is None else None
        return None

    def _tool_call(self, tool: AnyTool, args: list[ast.expr], keywords: dict[str, ast.expr]) -> Term:
        is_ordered = "after" in keywords and "after" not in tool.parameters
        after = self._names.after(trees.written_after(keywords.pop("after"))) if is_ordered else []
        named = by_name(tool.parameters, args, keywords)
        tool.signature.check_names(named.keys())
        for name, each in named.items():
            if isinstance(each, ast.Constant):
                each.value = with_backslashes(tool, name, each.value)
        call = terms.Call(tool, {name: self._leaving(each) for name, each in named.items()}, after)
        call.shown = {name: trees.shown(each) for name, each in named.items()}
        call.each_parameter = next((name for name, each in named.items() if trees.has_each(each)), None)
        self._placed.append(call)
        self._writes += tool.may_write
        return call

    def _function(self, name: str, args: list[ast.expr], keywords: dict[str, ast.expr]) -> Term:
        if name in ORDERINGS:
            return self._ordering(name, args, keywords)
        if name in self._functions:
            given = self._terms([*args, *keywords.values()])
            function = operations.checked(name, self._functions[name], given, keywords)
            return Apply(function, given, list(keywords))
        if name == "ok":
            if len(args) != 1 or keywords:
                raise Rejected("bad arguments: ok() takes one list")
            self.is_tolerant = True
            if (source := self._term(args[0])).may_write:
                raise Rejected("ok() cannot hold a write; put it around the list that the writes go through")
            return terms.Succeeded(source)
        if name == "each":
            raise Rejected(_WHOLE_ARGUMENT)
        if name in ("finish", "join"):
            raise Rejected(f"bad syntax: {name}(...) must be a line of its own")
        try:
            self._tools.find(name)
        except Rejected as error:
            raise Rejected(f"{error}. The functions are {', '.join(BUILT_INS)}") from None
        raise AssertionError("a tool of this name would have won")

    def _ordering(self, name: str, args: list[ast.expr], keywords: dict[str, ast.expr]) -> Term:
        key, takes = keywords.pop("key", None), ["reverse"] if name == "sorted" else []
        if not args or keywords.keys() - takes or (takes and len(args) > 1):
            raise Rejected(
                f"bad arguments: {name}() takes a list, and {' and '.join(['key', *takes])} by name"
            )
        items, has_keys = (
            args[0] if len(args) == 1 else ast.List(args),
            not (key is None or trees.is_none(key)),
        )
        if key is not None and has_keys:  # a loop over the items makes all the calls of their keys at once
            variable, body = self._key_function(key)
            pair = ast.List([ast.Name(variable), body])
            items = ast.ListComp(pair, [ast.comprehension(ast.Name(variable), items, [], 0)])
        operation = partial(ORDERINGS[name], has_keys=has_keys)
        return Apply(operation, self._terms([items, *keywords.values()]), list(keywords))

    def _key_function(self, key: ast.expr) -> tuple[str, ast.expr]:
        match key:
            case ast.Lambda(ast.arguments([], [ast.arg(name)], None, [], [], None, []), body):
                return (self._temporary() if name == "_" else name), body
            case ast.Name() | ast.Attribute():
                return (name := self._temporary()), ast.Call(key, [ast.Name(name)], [])
        raise Rejected("bad arguments: key takes a lambda of one parameter, as in key=lambda hit: hit.score")

    def _is_each(self, node: ast.AST) -> bool:
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "each"
        return is_call and "each" not in self._tools

    def _temporary(self) -> str:
        return f"item {next(self._temporaries)}"  # no name that a model writes has a space

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > trees.MAX_DEPTH:
            raise Rejected(
                f"bad syntax: the expression is nested more than {trees.MAX_DEPTH} deep; use several lines"
            )
        yield
        self._depth -= 1


def by_name(parameters: list[str], positional: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    if len(positional) > len(parameters):
        takes = ", ".join(parameters) or "none"
        raise Rejected(f"bad arguments: {len(positional)} were given by position, and it takes {takes}")
    named = dict(zip(parameters, positional))  # noqa: B905 - a keyword makes `zip` slow
    if not keywords:
        return named
    if twice := named.keys() & keywords.keys():
        raise Rejected(f"bad arguments: {min(twice)} is given twice")
    return named | keywords


def _public(name: str) -> str:
    if name.startswith("_"):
        raise Rejected(f'{name[:128]!r} is private; write a key of a dict in brackets, as in x["_id"]')
    return name


def _operation(operator: ast.AST) -> operations.Operation:
    if type(operator) not in OPERATORS:
        raise _not_allowed(operator)
    return OPERATORS[type(operator)]


def _not_allowed(node: ast.AST) -> Rejected:
    return Rejected(f"bad syntax: {_INSTEAD.get(type(node), f'this is not allowed; {_ALLOWED}')}")
