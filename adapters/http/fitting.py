"""A request as one model's API takes it, whichever adapter then writes it out. No I/O."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fanjoin.adapters.attachments import Accepts, Refusals, fit_attachments
from fanjoin.adapters.http.conversation import normalise, with_call_ids
from fanjoin.adapters.http.schemas import with_own_root
from fanjoin.adapters.http.thinking import filter_opaque
from fanjoin.kernel.models.model import Request, ToolSpec


@dataclass(kw_only=True)
class Fitter:
    """What one model takes, and what its provider has refused so far."""

    origin: str
    """Marks the opaque parts that this model wrote, and alone gets back."""
    accepts: Accepts
    refusals: Refusals
    call_ids: re.Pattern[str] | None
    """The ids that it allows, if it does not take any."""
    signs_history: bool
    _refused_schemas: set[str] = field(default_factory=set)

    def fit(self, request: Request) -> tuple[Request, str]:
        """Also gives the origin for the reply's opaque parts."""
        refused = self.refusals.among(request.messages)
        fitted = normalise(fit_attachments(request.messages, self.accepts, refused=refused))
        tools = tuple(map(_with_name_told, request.tools))
        messages, origin = filter_opaque(fitted, tools, self.origin, bound=self.signs_history)
        if self.call_ids is not None:
            messages = with_call_ids(messages, self.call_ids)
        schema = request.output_schema and with_own_root(request.output_schema)
        if schema and (schema.get("type") != "object" or json.dumps(schema) in self._refused_schemas):
            schema = None  # the prompt still asks for it
        return replace(request, messages=tuple(messages), tools=tools, output_schema=schema), origin

    def refuse_schema(self, fitted: Request) -> None:
        """Leave this request's output schema out of later ones."""
        self._refused_schemas.add(json.dumps(fitted.output_schema))


class _Spec(NamedTuple):
    name: str
    description: str
    schema: Mapping[str, Any]


def _with_name_told(tool: ToolSpec) -> ToolSpec:
    """Providers take only ASCII names, so one in another script reaches the model only in the description."""
    if tool.name.isascii():
        return tool
    return _Spec(tool.name, f"{tool.name}: {tool.description}".removesuffix(": "), tool.schema)
