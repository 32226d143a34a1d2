"""What a tool takes: its JSON schema, and the check that arguments must pass."""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Annotated, Any, NotRequired, Optional, Unpack, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from fanjoin.kernel.errors import Rejected, fault_at, list_faults, validation_faults
from fanjoin.kernel.tools.mending import Expected
from fanjoin.kernel.tools.names import known_name
from fanjoin.kernel.tools.schemas import CLASS_TITLE, offered, with_definitions, with_nulls
from fanjoin.kernel.values.attachment import Attachment
from fanjoin.kernel.values.convert import EXACT, to_json
from fanjoin.kernel.values.foreign import holds_foreign, is_foreign

_SCALARS = frozenset({str, int, float, bool, type(None)})
_STRICT_FAULTS = ("int_type", "float_type", "bool_type")
_WHOLE_FLOAT = re.compile(r"\.0[],}]")
_UNPACK = (Unpack, typing_extensions.Unpack)
_FOR_MENDING = EXACT._replace(keeps=(*EXACT.keeps, Attachment))
_COMPOSITION = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "unevaluatedProperties"}


class Signature(ABC):
    """A tool's parameters, as a JSON schema and a check of arguments."""

    schema: dict[str, Any]
    defaults: dict[str, Any]
    """The constant ones, by parameter name."""

    @cached_property
    def _expected(self) -> Expected:
        return Expected([self.schema], self.schema)

    def check_names(self, names: Set[str]) -> None:
        """Find what is wrong with a call before the values of its references exist."""
        known = self.schema.get("properties", {})
        if names == known.keys():
            return
        names = {known_name(name, known) or name for name in names}
        faults = [f"{name} is missing" for name in self.schema.get("required", ()) if name not in names]
        if self.schema.get("additionalProperties") is False and "patternProperties" not in self.schema:
            choices = ", ".join(known) or "no arguments"
            faults += [
                f"{name} is unknown (it takes {choices})" for name in sorted(names) if name not in known
            ]
        if faults:
            raise _bad_arguments(faults)

    @abstractmethod
    def validate(self, args: Mapping[str, Any], written: Any = None) -> dict[str, Any]:
        """Give the final arguments, or raise `Rejected` with all their faults.

        A null asks for the default, unless `written` has `...` in its place or around it.
        """


class HintedSignature(Signature):
    """A signature that is taken from type hints, and checked by pydantic."""

    def __init__(self, parameters: list[inspect.Parameter], descriptions: Mapping[str, str]) -> None:
        hints: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        takes_any = False
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD and get_origin(parameter.annotation) in _UNPACK:
                hints |= _unpacked(*get_args(parameter.annotation))
            elif parameter.kind is parameter.VAR_KEYWORD:
                takes_any = True
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            hint = parameter.annotation
            if parameter.default is None and hint is not Any:
                hint = Optional[hint]  # noqa: UP045 - not every hint supports `|`
            if parameter.name in descriptions:
                hint = Annotated[hint, Field(description=descriptions[parameter.name])]
            if isinstance(parameter.default, FieldInfo):
                hint = Annotated[hint, parameter.default]
            elif parameter.default is not parameter.empty:
                hint = NotRequired[hint]
                self._defaults[parameter.name] = parameter.default
            hints[parameter.name] = hint

        arguments = TypedDict("arguments", hints)  # type: ignore[misc]
        config = ConfigDict(
            extra="allow" if takes_any else "forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True
        )
        try:
            adapter = TypeAdapter(with_config(config)(arguments))
            self.schema = adapter.json_schema(schema_generator=_PlainSchema)
        except PydanticUserError as error:
            raise TypeError(f"its type hints cannot be checked: {error.message}") from error
        self._validate: Callable[[Any], dict[str, Any]] = adapter.validator.validate_python
        self.defaults = _schema_defaults(self.schema) | self._defaults
        self.schema.pop("title", None)
        for name, default in self._defaults.items():
            self.schema["properties"].get(name, {})["default"] = to_json(default)

    def validate(self, args: Mapping[str, Any], written: Any = None) -> dict[str, Any]:
        try:
            if _SCALARS.issuperset(map(type, args.values())) or not holds_foreign(args):
                valid = self._validate(args)
            else:  # pydantic would take a table for the list of its columns' names
                valid = self._validate_mended(args, (), written)
        except ValidationError as error:
            try:
                valid = self._validate_mended(args, _mendable(error), written)
            except ValidationError as error:
                self.check_names(args.keys())  # its words are clearer than pydantic's
                raise _bad_arguments(validation_faults(error)) from None
        for name, default in self._defaults.items():
            valid.setdefault(name, default)
        return valid

    def _validate_mended(
        self, args: Mapping[str, Any], faulty: Collection[object], written: Any
    ) -> dict[str, Any]:
        odd = {name: each for name, each in args.items() if name in faulty or holds_foreign(each)}
        rest = {name: each for name, each in args.items() if name not in odd}
        try:
            return self._validate(rest | self._expected.mend(odd, written))
        except ValidationError:
            # A type may take more than its schema says, but must not take a table for its columns' names.
            if not any(is_foreign(each) and hasattr(each, "columns") for each in args.values()):
                with suppress(ValidationError):
                    return self._validate(args)
            raise


class SchemaSignature(Signature):
    """A signature that is given as JSON Schema, and checked by jsonschema."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        import referencing  # slow to import, and most programs never need it

        self.given = schema
        whole = with_nulls({"type": "object", **schema})
        if "properties" in schema and not schema.keys() & _COMPOSITION:
            # A misspelt argument would otherwise pass, and its parameter would take its default.
            whole.setdefault("additionalProperties", False)
        validator = checked_validator("its schema", whole)
        if whole.get("type") != "object":
            raise ValueError('its schema must have the type "object"')
        whole = with_definitions(whole)
        self.schema = offered(whole)
        self.defaults = _schema_defaults(self.schema)
        self._validator = validator(whole, registry=referencing.Registry())  # fetches no $ref

    @cached_property
    def _expected(self) -> Expected:
        return Expected([self._validator.schema], self._validator.schema)

    def validate(self, args: Mapping[str, Any], written: Any = None) -> dict[str, Any]:
        self.check_names(args.keys())
        exact = {name: to_json(value, whole=True, style=_FOR_MENDING) for name, value in args.items()}
        if _is_plain_json(exact) and self._validator.is_valid(exact):
            return exact
        plain: dict[str, Any] = self._expected.mend(exact, written, as_json=True)
        if errors := list(self._validator.iter_errors(plain)):
            raise _bad_arguments([fault for error in errors for fault in _schema_faults(error)])
        return plain


def _mendable(error: ValidationError) -> set[int | str]:
    """The arguments at fault, but for those that a strict type has refused to convert."""
    faults = [each for each in error.errors(include_url=False) if each["loc"]]
    strict = {
        each["loc"][0]
        for each in faults
        if type(each["input"]) in (str, int, float)
        and (each["type"] in _STRICT_FAULTS or (each["type"] == "string_type" and len(each["loc"]) == 1))
    }
    return {each["loc"][0] for each in faults} - strict


def _is_plain_json(value: Any) -> bool:
    """Not if it may hold a float such as 2.0, which a schema takes for an integer, and Python does not."""
    with suppress(TypeError):
        return not _WHOLE_FLOAT.search(json.dumps(value))
    return False


def checked_validator(what: str, schema: Any) -> Any:
    """The class of validator for a schema. Raises `ValueError` if the schema is not valid."""
    import jsonschema  # slow to import, and most programs never need it

    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"{what} is not valid at {error.json_path}: {error.message}") from None
    return validator


def _schema_faults(error: Any) -> list[str]:
    """Where no alternative fits, jsonschema says only that. The model needs to know why not."""
    causes = dict.fromkeys(fault for each in error.context for fault in _schema_faults(each))
    return [", or ".join(causes) or fault_at(error.absolute_path, error.message)]


def _unpacked(kind: Any) -> dict[str, Any]:
    """The parameters that `**options: Unpack[kind]` stands for."""
    hints = get_type_hints(kind, include_extras=True).items()
    return {name: hint if name in kind.__required_keys__ else NotRequired[hint] for name, hint in hints}


def _schema_defaults(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties", {}).items()
    return {
        name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each
    }


class _PlainSchema(GenerateJsonSchema):
    """A generator of short schemas, for prompts."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles repeat the names, and every token is sent with every request

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}  # a model cannot write such a value, but it can pass one on by reference

    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        return {"title": CLASS_TITLE + schema["cls"].__name__}

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().dataclass_schema(schema), schema["cls"])

    def named_tuple_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().named_tuple_schema(schema), schema["cls"])

    def call_schema(self, schema: Any) -> dict[str, Any]:  # a named tuple, in earlier versions of pydantic
        return _with_notes(super().call_schema(schema), schema["function"])

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().model_schema(schema), schema["cls"])


def _with_notes(schema: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Pydantic passes over the text in `Annotated[str, "A stop code"]`."""
    with suppress(NameError, TypeError):  # only pydantic can find a class that is local to a function
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            fields = kind.model_fields.items()
            hints = {
                key: each.rebuild_annotation() for name, each in fields for key in (name, each.alias or name)
            }
        else:
            hints = get_type_hints(kind, include_extras=True)
        for name, field in schema.get("properties", {}).items():
            _add_notes(field, hints.get(name))
        for name, item in zip(getattr(kind, "_fields", ()), schema.get("prefixItems", ()), strict=False):
            _add_notes(item, Annotated[hints.get(name, Any), name])
    return schema


def _add_notes(schema: dict[str, Any], hint: Any) -> dict[str, Any]:
    if notes := list(_notes_in(hint)):
        schema["description"] = "; ".join(dict.fromkeys(filter(None, [schema.get("description"), *notes])))
    return schema


def _notes_in(hint: Any) -> Iterator[str]:
    for each in getattr(hint, "__metadata__", ()):
        if isinstance(note := getattr(each, "documentation", each), str):  # as `typing_extensions.Doc` has
            yield note
    for each in get_args(hint):
        yield from _notes_in(each)


def result_schema(hint: Any) -> dict[str, Any]:
    try:
        return _result_schema(hint, repr(hint))
    except TypeError:  # it cannot be hashed
        return _result_schema.__wrapped__(hint, "")


@lru_cache(maxsize=256)
def _result_schema(hint: Any, _spelling: str) -> dict[str, Any]:
    """Many tools have the same hint. Its spelling is in the key, since unions are equal in any order."""
    try:
        schema = TypeAdapter(hint).json_schema(
            by_alias=False, schema_generator=_PlainSchema, mode="serialization"
        )
    except (PydanticUserError, NameError):
        return {}
    return _add_notes(schema, hint)


def _bad_arguments(faults: list[str]) -> Rejected:
    return Rejected(f"bad arguments: {list_faults(faults)}")
