"""What a tool takes: its JSON schema, and the check that arguments must pass."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from typing import Annotated, Any, NotRequired, Optional

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from fanjoin.kernel.errors import Rejected, fault_at, list_faults, validation_faults
from fanjoin.kernel.values.convert import to_json

_COMPOSITION = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "unevaluatedProperties"}


class Signature(ABC):
    """A tool's parameters, as a JSON schema and a check of arguments."""

    schema: dict[str, Any]
    defaults: dict[str, Any]
    """The constant ones, by parameter name."""

    def check_names(self, names: Set[str]) -> None:
        """Find what is wrong with a call before the values of its references exist."""
        known = self.schema.get("properties", {})
        if names == known.keys():
            return
        faults = [f"{name} is missing" for name in self.schema.get("required", ()) if name not in names]
        if self.schema.get("additionalProperties") is False and "patternProperties" not in self.schema:
            choices = ", ".join(known) or "no arguments"
            faults += [f"{name} is unknown (it takes {choices})" for name in names if name not in known]
        if faults:
            raise _bad_arguments(faults)

    @abstractmethod
    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Give the final arguments, or raise `Rejected` with all their faults."""


class HintedSignature(Signature):
    """A signature that is taken from type hints, and checked by pydantic."""

    def __init__(self, parameters: list[inspect.Parameter], descriptions: Mapping[str, str]) -> None:
        hints: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        for parameter in parameters:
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

        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        arguments = TypedDict("arguments", hints)  # type: ignore[misc]
        config = ConfigDict(
            extra="allow" if takes_any else "forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True
        )
        try:
            adapter = TypeAdapter(with_config(config)(arguments))
            self.schema = adapter.json_schema(schema_generator=_PlainSchema)
        except PydanticUserError as error:
            raise TypeError(f"its type hints cannot be checked: {error.message}") from error
        self._validate = adapter.validator.validate_python
        self.defaults = _schema_defaults(self.schema) | self._defaults
        self.schema.pop("title", None)
        for name, default in self._defaults.items():
            self.schema["properties"].get(name, {})["default"] = to_json(default)

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            valid: dict[str, Any] = self._validate(args)
        except ValidationError as error:
            self.check_names(args.keys())  # its words are clearer than pydantic's
            mended = args  # a nested model has a config of its own, which does not take a number for text
            for fault in error.errors():
                if fault["type"] == "string_type":
                    mended = _as_text(mended, fault["loc"])
            try:
                valid = self._validate(mended)
            except ValidationError as error:
                raise _bad_arguments(validation_faults(error)) from None
        if not self._defaults:
            return valid
        for name, default in self._defaults.items():
            valid.setdefault(name, default)
        return valid


class SchemaSignature(Signature):
    """A signature that is given as JSON Schema, and checked by jsonschema."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        import jsonschema  # slow to import, and most programs never need it
        import referencing

        self.schema = {"type": "object", **schema}
        if "properties" in schema and not schema.keys() & _COMPOSITION:
            # A misspelt argument would otherwise pass, and its parameter would take its default.
            self.schema.setdefault("additionalProperties", False)
        validator = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        try:
            validator.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"its schema is not valid at {error.json_path}: {error.message}") from None
        if self.schema["type"] != "object":
            raise ValueError('its schema must have the type "object"')
        self.defaults = _schema_defaults(self.schema)
        self._validator = validator(self.schema, registry=referencing.Registry())  # fetches no remote $ref

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        self.check_names(args.keys())
        plain = {name: to_json(value, whole=True) for name, value in args.items()}
        if errors := list(self._validator.iter_errors(plain)):
            for error in filter(_wants_text, errors):
                plain = _as_text(plain, list(error.absolute_path))
            if errors := list(self._validator.iter_errors(plain)):
                raise _bad_arguments([fault_at(error.absolute_path, error.message) for error in errors])
        return plain


def _schema_defaults(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties", {}).items()
    return {
        name: each["default"] for name, each in properties if isinstance(each, dict) and "default" in each
    }


def _as_text(value: Any, path: Sequence[Any]) -> Any:
    """A copy of `value` with the number at `path` turned into text."""
    if not path:
        return str(value) if type(value) in (int, float) else value
    key, *rest = path
    if isinstance(value, dict) and key in value:
        return value | {key: _as_text(value[key], rest)}
    if isinstance(value, list) and isinstance(key, int):
        return [*value[:key], _as_text(value[key], rest), *value[key + 1 :]]
    return _as_text(value, rest)  # pydantic's paths also name the members of unions


def _wants_text(error: Any) -> bool:
    return (error.validator == "type" and "string" in error.validator_value) or any(
        map(_wants_text, error.context)
    )


class _PlainSchema(GenerateJsonSchema):
    """A generator of short schemas, for prompts."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles repeat the names, and every token is sent with every request

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}  # a model cannot write such a value, but it can pass one on by reference


def result_schema(hint: Any) -> dict[str, Any]:
    try:
        return _result_schema(hint, repr(hint))
    except TypeError:  # it cannot be hashed
        return _result_schema.__wrapped__(hint, "")


@lru_cache(maxsize=256)
def _result_schema(hint: Any, _spelling: str) -> dict[str, Any]:
    """Many tools have the same hint. Its spelling is in the key, since unions are equal in any order."""
    try:
        return TypeAdapter(hint).json_schema(
            by_alias=False, schema_generator=_PlainSchema, mode="serialization"
        )
    except (PydanticUserError, NameError):
        return {}


def _bad_arguments(faults: list[str]) -> Rejected:
    return Rejected(f"bad arguments: {list_faults(faults)}")
