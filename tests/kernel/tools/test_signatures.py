"""A planner sees all of a signature, and arguments with one possible meaning run."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple, Unpack
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field, StrictBool, StrictStr
from typing_extensions import Doc, TypedDict

from fanjoin import Attachment, Compiler, ReAct, tool
from fanjoin.adapters import ToolCall
from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.planners.toolkit.tool_list import describe_tools
from support.models import Scripted
from support.runs import run_plan, solve, states


class Slot(BaseModel):
    """A free hour."""

    hour: Annotated[int, "From 0 to 23"]
    rooms: int = 1


class Cat(BaseModel):
    kind: Literal["cat"]
    tag: str


class Dog(BaseModel):
    kind: Literal["dog"]
    tag: int


class Tree(BaseModel):
    children: list["Tree"]


@dataclass
class Stop:
    code: Annotated[str, Doc("Three letters")]


class Options(TypedDict, total=False):
    fast: bool


async def take(**args):
    return args


def listed(fn, **options):
    return describe_tools([tool(fn, **options)]).removeprefix("Tools:\n")


def test_all_that_hints_say_is_shown():
    async def plan(
        stop: Annotated[str, "A stop code"],
        slots: dict[str, Slot],
        via: list[Stop],
        tree: Tree,
        scan: Attachment | None = None,
        **options: Unpack[Options],
    ) -> Annotated[float, "In euros"]: ...

    assert listed(plan).splitlines() == [
        "plan(stop: string, "
        "slots: dict[string, {hour: integer (From 0 to 23), rooms: integer = 1} (A free hour.)], "
        "via: list[{code: string (Three letters)}], tree: Tree, "
        "scan: Attachment (An attachment, by its label.) | null = null, fast?: boolean) -> number (In euros)",
        "  stop: A stop code",
        "  Tree = {children: list[Tree]}",
    ]
    assert tool(plan).schema["properties"]["stop"]["description"] == "A stop code"


class Hour(NamedTuple):
    start: Annotated[int, "From 0 to 23"]
    end: int


class Count(BaseModel):
    n: Annotated[int, "Of rooms"] = Field(alias="N")


def test_a_named_tuples_fields_and_the_notes_on_an_aliased_one_are_shown():
    async def free(hour: Hour) -> Count: ...

    assert "[integer (From 0 to 23; start), integer (end)]" in listed(free)
    assert listed(free).endswith("-> {n: integer (Of rooms)}")


def test_a_default_is_not_taken_for_a_schema():
    column = {"default": {"nullable": True}}
    made = tool(
        take, schema={"properties": {"column": column, "default": {"type": "string", "nullable": True}}}
    )
    assert made.schema["properties"] == {"column": column, "default": {"type": ["string", "null"]}}


def test_a_deep_type_is_shown_to_its_end_and_a_doubling_one_stays_short():
    levels = {
        f"L{n}": {"properties": {side: {"$ref": f"#/$defs/L{n + 1}"} for side in "ab"}} for n in range(40)
    }
    text = listed(take, schema={"$ref": "#/$defs/L0", "$defs": levels | {"L40": {"const": "end"}}})
    assert '"end"' in text
    assert len(text) < 30_000


def test_references_into_components_are_shown_and_offered_as_definitions():
    pet = {
        "type": "object",
        "properties": {"name": {"type": "string", "nullable": True}},
        "required": ["name"],
    }
    made = tool(
        take,
        schema={
            "properties": {"pet": {"$ref": "#/components/schemas/Pet"}},
            "components": {"schemas": {"Pet": pet}},
        },
        returns={
            "type": "array",
            "items": {"$ref": "#/components/schemas/Pet"},
            "components": {"schemas": {"Pet": pet}},
        },
    )
    assert listed(made) == "take(pet?: {name: string | null}) -> list[{name: string | null}]"
    assert made.schema["properties"]["pet"] == {"$ref": "#/$defs/Pet"}
    assert (list(made.schema["$defs"]), "components" in made.schema) == (["Pet"], False)
    assert made.signature.validate({"pet": '{"name": null}'}) == {"pet": {"name": None}}
    with pytest.raises(ValueError, match="the schema of its result is not valid"):
        tool(take, returns={"type": "list"})


def test_a_reference_to_nothing_is_shown_by_its_name_and_allows_anything():
    made = tool(take, schema={"properties": {"pet": {"$ref": "#/components/schemas/Pet"}}})
    assert (listed(made), made.signature.validate({"pet": [1]})) == ("take(pet?: Pet)", {"pet": [1]})


def test_alternatives_at_the_root_are_one_object_to_a_provider_and_are_still_checked():
    by_id = {"properties": {"by": {"const": "id"}, "id": {"type": "integer"}}, "required": ["by", "id"]}
    by_name = {
        "properties": {"by": {"const": "name"}, "name": {"type": "string"}},
        "required": ["by", "name"],
    }
    made = tool(tool(take, schema={"anyOf": [by_id, by_name]}), effect="read")
    assert listed(made).splitlines() == [
        'take(by: "id" | "name", id?: integer, name?: string)',
        '  Give one of: (by="id", id); (by="name", name)',
    ]
    assert "anyOf" not in made.schema
    assert made.signature.validate({"by": "id", "id": "7"}) == {"by": "id", "id": 7}
    with pytest.raises(Rejected, match="'id' is a required property, or "):
        made.signature.validate({"by": "id", "name": "Ada"})


async def book(
    slot: Slot | None = None,
    year: int = 2000,
    price: float = 1.0,
    ids: list[int] = (),
    name: str = "",
    sure: bool = False,
    size: Literal[1, 2] = 1,
    unit: Literal["kg", "mW", "MW"] = "kg",
    pet: Cat | Dog | None = None,
    most: int | Literal["all"] = "all",
    slots: dict[str, Slot] | None = None,
    µ: int = 0,
): ...


BOTH = [tool(book), tool(take, schema=tool(book).schema)]


def validated(made, args):
    valid = json.loads(
        json.dumps(made.signature.validate(args), default=lambda each: each.model_dump(exclude_unset=True))
    )
    return {
        name: each for name, each in valid.items() if each != made.schema["properties"][name].get("default")
    }


@pytest.mark.parametrize("made", BOTH)
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"slot": '{"hour": "9", "rooms": null}'}, {"slot": {"hour": 9}}),
        ({"slots": {"a": "{'hour': 9}"}}, {"slots": {"a": {"hour": 9}}}),
        ({"ids": '[1, "2", 3.0]'}, {"ids": [1, 2, 3]}),
        ({"year": None, "slot": "null"}, {}),
        (
            {"year": "1999", "price": "2.5", "sure": "True", "size": "2"},
            {"year": 1999, "price": 2.5, "sure": True, "size": 2},
        ),
        ({"most": "12", "year": 1999.0}, {"most": 12, "year": 1999}),
        ({"year": 1999.0}, {"year": 1999}),
        ({"year": 1999.0, "name": 7, "unit": "KG"}, {"year": 1999, "name": "7"}),
        ({"name": '{"a": 1}', "year": "1"}, {"name": '{"a": 1}', "year": 1}),
        ({"pet": {"kind": "dog", "tag": "7"}}, {"pet": {"kind": "dog", "tag": 7}}),
        ({"pet": {"kind": "cat", "tag": 7}}, {"pet": {"kind": "cat", "tag": "7"}}),
        ({"price": Decimal("2.50"), "name": date(2024, 1, 2)}, {"price": 2.5, "name": "2024-01-02"}),
        ({"\N{MICRO SIGN}": 1}, {"\N{GREEK SMALL LETTER MU}": 1}),
    ],
)
def test_arguments_with_one_meaning_are_taken(made, given, meant):
    assert repr(sorted(validated(made, given).items())) == repr(sorted(meant.items()))


@pytest.mark.parametrize("made", BOTH)
@pytest.mark.parametrize(
    "given",
    [
        {"year": "1,999"},
        {"year": "19.5"},
        {"year": ""},
        {"ids": "1, 2"},
        {"ids": [None]},
        {"slot": '{"hour": 1, "hour": 2}'},
        {"slot": "{'hour': 1, 'hour': 2}"},
        {"slot": {"hour": None}},
        {"slot": "[" * 5000},
        {"unit": "mw"},
        {"sure": "perhaps"},
        {"yaer": None},
    ],
)
def test_other_arguments_are_rejected_by_name(made, given):
    with pytest.raises(Rejected, match=f"bad arguments: {next(iter(given))}"):
        made.signature.validate(given)


def test_bytes_go_to_a_schema_only_as_text_or_as_the_base64_that_it_asks_for():
    made = tool(take, schema={"properties": {"file": {"type": "string", "format": "byte"}, "note": {}}})
    assert made.signature.validate({"file": b"\xff", "note": b"hi"}) == {"file": "/w==", "note": "hi"}
    assert [made.signature.validate({"file": each})["file"] for each in (b"a,b", b"YSxi")] == ["YSxi"] * 2
    with pytest.raises(Rejected, match="bytes that are not text"):
        made.signature.validate({"note": b"\xff"})


async def test_a_native_call_is_mended_too():
    call = ToolCall("functions.take", '{"year": "1999", "price": null}', id="1")
    result = await solve(ReAct(protocol="native"), Scripted([call], "Done."), [BOTH[1]])
    assert (result.tasks[0].tool, result.tasks[0].value) == ("take", {"year": 1999})


@pytest.mark.parametrize("given", [{"sure": "yes"}, {"sure": 1}, {"code": 1.10}])
def test_a_strict_type_stays_strict(given):
    async def erase(sure: StrictBool = False, code: StrictStr = ""): ...

    with pytest.raises(Rejected, match=f"bad arguments: {next(iter(given))}"):
        tool(erase).signature.validate(given)


def test_what_a_schema_allows_is_not_mended():
    forms = [{"properties": {"age": {"type": "integer"}}, "required": ["age"]}, {"properties": {"name": {}}}]
    made = tool(take, schema={"properties": {"change": {"anyOf": forms}}})
    assert made.signature.validate({"change": {"age": None}}) == {"change": {"age": None}}


@pytest.mark.parametrize("has_schema", [False, True])
@pytest.mark.parametrize(
    ("call", "runs"),
    [
        ("erase($1.id)", False),
        ("erase(each([$1.id]))", False),
        ("[erase(row.id) for row in [$1]]", False),
        ('erase(slot={"hour": 9, "rooms": $1.id})', False),
        ("erase(slot=$1.slot)", False),
        ("erase(None, $1.id)", True),
        ("[erase(None, row.id) for row in [$1]]", True),
        ('erase(slot={"hour": $1.slot.hour, "rooms": None})', True),
    ],
)
async def test_a_write_takes_no_default_for_what_a_lookup_did_not_find(has_schema, call, runs):
    erased = []

    async def find():
        return {"id": None, "slot": {"hour": 9, "rooms": None}}

    async def erase(customer: str = "all", slot: Slot | None = None):
        erased.append(customer)

    made = tool(erase, effect="write", schema=tool(erase).schema if has_schema else None)
    result = await run_plan(f"1. find()\n2. {call}", [find, made])
    assert erased == ["all"] * runs
    assert runs or "bad arguments" in result.tasks[1].error


@pytest.mark.parametrize("spelling", ["""'{"item": "a"}'""", "\"{'item': 'a'}\""])
async def test_a_write_is_not_repeated_in_another_spelling(spelling):
    class Order(BaseModel):
        item: str
        key: str = Field(default_factory=lambda: uuid4().hex)

    @tool(effect="write")
    async def buy(order: Order, count: int = 1): ...

    model = Scripted('1. buy({"item": "a"})\n2. join()', f"3. buy({spelling}, None)\n4. join()", "Done.")
    result = await solve(Compiler(), model, [buy])
    assert [task.cause for task in result.tasks] == [None, "repeat"]


@pytest.mark.parametrize("name", ["खोजें", "ค้นหา", "தேடு", "cafe\u0301", "a·b", "℘", "ﬁnd"])
def test_any_identifier_is_a_name(name):
    tools = Toolbox([tool(take, name=name)])
    assert tools.find(name) is tools.find(f"functions.{name}")


def test_only_a_templates_namespace_is_passed_over():
    tools = Toolbox([take, tool(take, name="tools.take"), tool(take, name="ﬁnd")])
    found = [tools.find(each).name for each in ("tools.take", "functions.take:0", "find")]
    assert found == ["tools.take", "take", "ﬁnd"]
    with pytest.raises(Rejected, match="unknown tool"):
        tools.find("os.take")


def test_a_schemas_parameter_reaches_the_name_that_python_folded():
    made = tool(lambda µ: µ, name="mu", schema={"properties": {"\N{MICRO SIGN}": {}}})
    assert made.apply(made.signature.validate({"\N{GREEK SMALL LETTER MU}": 1})) == 1


async def test_an_attachment_is_passed_on_untouched():
    chart = Attachment(b"\x89PNG", media_type="image/png")

    class Post(BaseModel):
        image: Attachment
        likes: int = 0

    async def draw():
        return {"chart": chart}

    async def post(one: Attachment, many: list[Attachment], post: Post, maybe: Attachment | None = None):
        return [one, *many, post.image, maybe]

    plan = '1. draw()\n2. post($1.chart, [$1.chart], {"image": $1.chart, "likes": None}, $1.chart)'
    result = await run_plan(plan, [draw, post])
    assert states(result) == ["done", "done"]
    assert [each is chart for each in result.tasks[1].value] == [True] * 4
