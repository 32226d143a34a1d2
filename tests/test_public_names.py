"""Whoever extends fanjoin can name every type that they meet, and read what it is."""

import ast
import inspect
from collections import defaultdict
from importlib import import_module
from typing import Any, get_args, get_origin, get_type_hints

import pytest

import fanjoin
import fanjoin.adapters
import fanjoin.bench
from support import REPOSITORY

PUBLIC = [getattr(each, name) for each in (fanjoin, fanjoin.adapters, fanjoin.bench) for name in each.__all__]
# Optional dependencies are imported only for type checking.
FOREIGN = dict.fromkeys(
    ("Client", "Httpx2Client", "MeterProvider", "PydanticAI", "TracerProvider", "Worker"), Any
)


def hints_of(public):
    """Each type hint that a user can see, with where it stands."""
    if not (inspect.isclass(public) or inspect.isfunction(public)):
        yield "an alias", public
        return
    yield from (
        (name, hint) for name, hint in get_type_hints(public, localns=FOREIGN).items() if name[0] != "_"
    )
    for name, member in inspect.getmembers_static(public) if inspect.isclass(public) else ():
        for attribute in ("fget", "func", "__func__"):
            member = getattr(member, attribute, member)
        is_ours = inspect.isfunction(member) and member.__module__.startswith("fanjoin.")
        if is_ours and (name[0] != "_" or name.endswith("__")):
            yield from ((f"{name}: {within}", hint) for within, hint in hints_of(member))


def classes_in(hint):
    if inspect.isclass(kind := get_origin(hint) or hint) and kind.__module__.startswith("fanjoin."):
        yield kind
    for each in hint if isinstance(hint, list) else get_args(hint):
        yield from classes_in(each)


def sources(*folders):
    for path in (path for folder in folders for path in (REPOSITORY / folder).rglob("*.py")):
        yield path.relative_to(REPOSITORY), ast.parse(path.read_text(encoding="utf-8"))


def test_every_type_in_a_public_signature_is_exported():
    missing = defaultdict(list)
    for public in PUBLIC:
        for where, hint in hints_of(public):
            for kind in classes_in(hint):
                if kind not in PUBLIC:
                    missing[kind.__name__].append((public, where))
    assert set(missing) == {"_Omitted"}, missing  # the default of a budget's fields, which nobody passes


def test_built_in_planners_use_only_the_kernel_s_public_types():
    imported = {
        getattr(import_module(node.module), alias.name)
        for _, tree in sources("planners")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("fanjoin.kernel", "fanjoin.dispatch"))
        for alias in node.names
    }
    classes = [each for each in imported if inspect.isclass(each)]
    assert fanjoin.Plan in classes
    assert [each for each in classes if each not in PUBLIC] == []


@pytest.mark.parametrize("folder", ["dispatch", "kernel"])
def test_every_class_says_what_it_is(folder):
    assert [
        f"{path}: {node.name}"
        for path, tree in sources(folder)
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ] == []
