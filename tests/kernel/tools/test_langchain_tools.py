"""LangChain's tools work as they are."""

from typing import Annotated

import pytest
from pydantic import BaseModel, Field, field_validator

from fanjoin import Attachment, tool
from fanjoin.cli.options.toolkits import load
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.planners.toolkit.tool_list import describe_tools
from support import real_time
from support.runs import run_plan, states

pytestmark = [pytest.mark.slow, real_time]


@pytest.fixture
def lc(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    import langchain_core.tools

    return langchain_core.tools


class City(BaseModel):
    name: str

    @field_validator("name")
    @classmethod
    def is_known(cls, name):
        if name == "Atlantis":
            raise ValueError("it has sunk")
        return name


async def test_each_kind_runs_with_its_schema_and_keeps_its_results_type(lc):
    @lc.tool(parse_docstring=True)
    def find(name: str, limit: int = 3) -> City:
        """Find a city.

        Args:
            name: In English.
        """
        return City(name=name * limit)

    @lc.tool
    async def greet(city: City) -> str:
        """Greet."""
        return f"Hi {city.name}"

    class Double(lc.BaseTool):
        name: str = "double"
        description: str = "Double."

        def _run(self, n: int, run_manager=None):
            return 2 * n

    class Halve(Double):
        name: str = "halve"

        async def _arun(self, n: int):
            return n / 2

    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [
        tool(find, effect="read"),
        greet,
        Double(),
        Halve(),
        lc.Tool("Shout it", str.upper, "Shout."),
        lc.StructuredTool(name="minus", description="Negate.", args_schema=schema, func=lambda n: -n),
        lc.StructuredTool.from_function(lambda: "1.10", name="version", description="Tell."),
    ]
    plan = '1. find("a", None)\n2. greet($1)\n3. double("2")\n4. halve($3)\n'
    plan += "5. Shout_it($1.name)\n6. minus(1)\n7. version()"
    result = await run_plan(plan, tools)
    assert [task.error or task.value for task in result.tasks] == [
        City(name="aaa"),
        "Hi aaa",
        4,
        2,
        "AAA",
        -1,
        "1.10",
    ]
    assert describe_tools(tools[:1]).splitlines()[1:] == [
        "find(name: string, limit: integer = 3) -> {name: string}",
        "  Find a city.",
        "  name: In English.",
    ]
    assert Toolbox(tools).find(find).effect == "read"


async def test_injected_arguments_are_not_the_models_to_give(lc):
    @lc.tool
    def whoami(
        n: int,
        call: Annotated[str, lc.InjectedToolCallId],
        user: Annotated[str, lc.InjectedToolArg] = "guest",
    ):
        """Tell."""
        return {"user": user, "has_id": bool(call)}

    result = await run_plan('1. whoami(1)\n2. whoami(1, user="root")', [whoami])
    assert (tool(whoami).parameters, states(result)) == (["n"], ["done", "rejected"])
    assert result.tasks[0].value == {"user": "guest", "has_id": True}


def test_a_tool_that_needs_an_injected_argument_is_refused_at_once(lc):
    def greet(name: str, user: Annotated[str, lc.InjectedToolArg]):
        """Greet."""

    class Greet(lc.BaseTool):
        name: str = "greet"
        description: str = "Greet."

        def _run(self, user: Annotated[str, lc.InjectedToolArg]): ...

    for each in (lc.tool(greet), lc.tool(greet, args_schema=City), Greet()):
        with pytest.raises(TypeError, match="'greet': nothing here can inject its argument 'user'"):
            Toolbox([each])


async def test_aliases_handlers_and_a_name_that_plans_keep_for_themselves(lc):
    class Trip(BaseModel):
        start: int = Field(alias="from")

    def finish(start):
        if start < 0:
            raise lc.ToolException("a secret")
        return start + 1

    made = lc.StructuredTool.from_function(
        finish, description="Go.", args_schema=Trip, handle_tool_error=lambda _: "no such stop"
    )
    done, failed = (await run_plan("1. tool_finish(1)\n2. tool_finish(-1)", [made])).tasks
    assert (done.value, failed.state) == (2, "failed")
    assert ("no such stop" in failed.feedback, "secret" in failed.feedback) == (True, False)


@pytest.mark.parametrize("is_handled", [False, True])
async def test_its_errors_fail_the_task_and_are_shown_to_the_model(lc, is_handled):
    def visit(name):
        raise lc.ToolException("it is closed") if name == "Oslo" else KeyError("a secret")

    made = lc.StructuredTool.from_function(
        visit, description="Go.", args_schema=City, handle_tool_error=is_handled
    )
    result = await run_plan('1. visit("Oslo")\n2. visit("Atlantis")\n3. visit("Rome")', [made])
    closed, sunk, other = (task.feedback for task in result.tasks)
    assert states(result) == ["failed"] * 3
    assert ("it is closed" in closed, "it has sunk" in sunk, "secret" in other) == (True, True, False)


PICTURE = Attachment(b"\x89PNG", media_type="image/png")
LISTING = [{"type": "file", "name": "a.txt"}, {"type": "text", "text": "a", "page": 1}]


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("Found it.", "Found it."),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
        (
            ["A chart", {"type": "image", "base64": PICTURE.base64, "mime_type": "image/png"}],
            ["A chart", PICTURE],
        ),
        ([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE.base64}"}}], PICTURE),
        (
            [{"type": "image", "source_type": "base64", "data": PICTURE.base64, "mime_type": "image/png"}],
            PICTURE,
        ),
        (
            [
                {
                    "type": "image",
                    "source": {"type": "base64", "data": PICTURE.base64, "media_type": "image/png"},
                }
            ],
            PICTURE,
        ),
        (LISTING, LISTING),
        (LISTING[1:], LISTING[1:]),
    ],
)
async def test_the_content_is_the_value_and_its_images_are_attachments(lc, content, value):
    @lc.tool(response_format="content_and_artifact")
    async def look():
        """Look."""
        return content, "not for the model"

    assert (await run_plan("1. look()", [look])).tasks[0].value == value


def test_the_command_line_finds_them_in_a_file(lc, tmp_path):
    (path := tmp_path / "shop.py").write_text(
        "import fanjoin\nfrom langchain_core.tools import Tool\n"
        "find, pay = Tool('find', str, 'Find.'), Tool('pay', str, 'Pay.')\n"
        "careful = fanjoin.tool(pay, effect='write')\n"
    )
    assert [(each.name, each.effect) for each in load(str(path)).tools] == [
        ("find", "once"),
        ("pay", "write"),
    ]
