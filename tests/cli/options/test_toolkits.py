import sys

import pytest

from fanjoin import ToolError
from fanjoin.cli.demo_tools import places
from fanjoin.cli.demo_tools.calculator import calculate
from fanjoin.cli.options import toolkits

SOURCE = 'from os.path import join\n\ndef greet(name: str):\n    """Say grüß dich."""\n\ndef _helper(): ...\n'


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "t.py").write_bytes(SOURCE.replace("\n", ending).encode(encoding))
    assert [(tool.name, tool.description) for tool in toolkits.load("t.py").tools] == [
        ("greet", "Say grüß dich.")
    ]


@pytest.mark.parametrize(
    ("rest", "names"), [("", ["b"]), ("TOOLS = [a]", ["a"])], ids=["marked ones", "the list"]
)
def test_a_module_can_say_which_functions_are_tools(tmp_path, rest, names):
    module = f"kit_{names[0]}"
    (tmp_path / f"{module}.py").write_text(
        f"from fanjoin import tool\ndef a(): ...\n@tool\ndef b(): ...\n{rest}"
    )
    assert [tool.name for tool in toolkits.load(module).tools] == names


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"x = 1\ndef f(:\n", "t.py, line 2: SyntaxError"),
        (b"\nimport nowhere", "line 2: ModuleNotFoundError: No module named 'nowhere'"),
        (b"raise SystemExit(0)", "line 1: SystemExit"),
        (b"x = 1", "has no tools"),
        (b"def f(*items): ...", "tool 'f'"),
        (b"\x89PNG\xff\xfe", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, source, cause):
    (tmp_path / "t.py").write_bytes(source)
    with pytest.raises(toolkits.BadToolkit, match=cause):
        toolkits.load("t.py")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("2 + 3 * 4", 14),
        ("1,000 / 8", 125),
        ("2^10", 1024),
        ("max(1,200)", 200),
        ("round(sqrt(2), 2)", 1.41),
        ("sum([1, 2])", 3),
    ],
)
async def test_the_calculator_calculates(expression, value):
    assert await calculate(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os')",
        "().__class__",
        "9**9**9",
        "1/0",
        "'a' * 9",
        "(-1) ** 0.5",
        "-" * 1900 + "x",
        "1e999",
        "",
    ],
    ids=lambda text: text[:20],
)
async def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ToolError):
        await calculate(expression)


def test_places_are_found_as_people_write_them():
    assert (places.capital("the UK"), places.capital("PERU")) == ("London", "Lima")
    assert places.neighbours("Portugal") == ["Spain"]
    assert places.population("sao paulo") == places.population("São Paulo, Brazil") > 10_000_000
    assert 300_000 < places.area("Norway") < 400_000
    with pytest.raises(ToolError, match="is it Norway"):
        places.area("Norwey")
