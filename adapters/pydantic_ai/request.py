"""A request in pydantic-ai's types. No I/O."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from fanjoin.adapters.attachments import IMAGES, Accepts, Refusals, labelled
from fanjoin.adapters.http.conversation import wire_name
from fanjoin.adapters.http.fitting import Fitter
from fanjoin.adapters.http.schemas import strict_schema
from fanjoin.adapters.http.thinking import ordered_parts
from fanjoin.adapters.http.tool_schemas import tool_schema
from fanjoin.kernel.models.model import Message, Request, ToolCall
from fanjoin.kernel.values.attachment import PDF, Attachment, is_image

_CALL_IDS = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NO_SAMPLING = (
    "anthropic_disallows_sampling_settings",
    "bedrock_disallows_sampling_settings",
    "google_ignores_sampling_params",
)

# For each kind of file: the profile's flag, its list of types, and the types to assume without such a list.
_FILE_KINDS = (
    ("supports_image_input", "supported_image_media_types", IMAGES),
    ("supports_document_input", "supported_document_media_types", (PDF,)),
    ("supports_audio_file_input", "supported_audio_media_types", ()),
    ("supports_video_input", "supported_video_media_types", ()),
)
_TAKE_SMALL_IMAGES = ("AnthropicModel", "BedrockConverseModel")
_SMALL_IMAGE_BYTES = 5 * 2**20  # of base64

# The URLs that each class hands to its provider. pydantic-ai would download any other, on this machine.
_URL_TYPES = {
    "AnthropicModel": ("image/*", PDF),
    "GroqModel": ("image/*",),
    "MistralModel": ("image/*", PDF),
    "OpenAIChatModel": ("image/*",),
    "OpenAIResponsesModel": ("image/*", PDF),
}


class SentRequest(NamedTuple):
    """The arguments of one request, and the origin of its reply's opaque parts."""

    messages: list[ai.ModelMessage]
    settings: ModelSettings
    parameters: ModelRequestParameters
    origin: str
    fitted: Request


class RequestWriter:
    """The writer of requests that every one of `members` can take."""

    def __init__(
        self, model: Model, members: list[Model], settings: dict[str, Any], media_types: Iterable[str] | None
    ) -> None:
        self._members, self._settings = members, settings
        types = set.intersection(*(set(_types(each)) for each in members))
        url_types = set.intersection(*(set(_url_types(each)) for each in members))
        is_strict = any(is_a(each, name) for each in members for name in _TAKE_SMALL_IMAGES)
        accepts = Accepts(
            types=sorted(types),
            url_types=sorted(url_types),
            max_image_bytes=_SMALL_IMAGE_BYTES if is_strict else math.inf,
        )
        self._fitter = Fitter(
            origin=f"{model.model_name} through pydantic-ai's {model.system}",
            accepts=accepts.with_types(media_types),
            refusals=Refusals(model.model_name),
            call_ids=_CALL_IDS,
            signs_history=any(each.profile.get("anthropic_binds_thinking_blocks") for each in members),
        )
        self._takes_schemas = all(each.profile.get("supports_json_schema_output") for each in members)
        self._takes_temperature = not all(any(map(each.profile.get, _NO_SAMPLING)) for each in members)

    def write(self, request: Request, cap: int | None) -> SentRequest:
        request, origin = self._fitter.fit(request)
        tools = [
            ToolDefinition(
                name=wire_name(tool.name),
                description=tool.description or None,
                parameters_json_schema=tool_schema(tool.schema),
            )
            for tool in request.tools
        ]
        parameters = ModelRequestParameters(function_tools=tools)
        # Only a strict schema is sent: Bedrock and Anthropic would make any other so, and empty its dicts.
        if self._takes_schemas and request.output_schema and (schema := strict_schema(request.output_schema)):
            parameters.output_mode, parameters.output_object = "native", OutputObjectDefinition(schema)
            parameters.prompted_output_template = False  # our prompt has the schema already
        settings = self._settings_for(request, cap)
        return SentRequest(_messages(request.messages), settings, parameters, origin, request)

    def learn(self, refused: SentRequest, reason: str) -> bool:
        """Tell whether the next request would differ from this one."""
        if self._fitter.refusals.learn(refused.fitted.messages, reason):
            return True
        if has_schema := refused.parameters.output_object is not None:
            self._fitter.refuse_schema(refused.fitted)  # each provider has its own limits, and words for them
        return has_schema

    def _settings_for(self, request: Request, cap: int | None) -> ModelSettings:
        # A request's settings override those of a FallbackModel's members.
        chosen = {name for each in self._members for name in each.settings or {}} | self._settings.keys()
        # Writing to a cache costs extra, and only a conversation with tools is sure to be continued.
        settings: dict[str, Any] = {} if "cache" in chosen else {"cache": {"messages": bool(request.tools)}}
        if request.pieces_of:
            settings["anthropic_eager_input_streaming"] = True
        settings |= self._settings
        if request.temperature and "seed" in chosen:
            settings["seed"] = None  # or every sample would be the same
        asked = {
            "max_retries": 0,
            "max_tokens": cap,
            "temperature": request.temperature if self._takes_temperature else None,
            "parallel_tool_calls": False if request.tools and not request.parallel_tool_calls else None,
        }
        for name, value in asked.items():
            if value is not None and any(name not in each.unsupported_settings for each in self._members):
                settings[name] = value
        return cast(ModelSettings, settings)


def is_a(value: object, class_name: str) -> bool:
    """By name, since importing a provider's class needs its SDK."""
    return any(each.__name__ == class_name for each in type(value).__mro__)


def _types(model: Model) -> Iterator[str]:
    """Text documents are left out: any model reads them as a part of its message."""
    # Gemini's profile lists Office documents, of which its API takes none.
    left_out = ("text/", "application/msword", "application/vnd.") if is_a(model, "GoogleModel") else "text/"
    profile: Mapping[str, Any] = model.profile
    for flag, listing, usual in _FILE_KINDS:
        if profile.get(flag, True):
            listed = profile.get(listing)
            yield from (it for it in (usual if listed is None else listed) if not it.startswith(left_out))


def _url_types(model: Model) -> Sequence[str]:
    if is_a(model, "GoogleModel") and model.provider and model.provider.client.vertexai:
        return ("image/*", PDF)
    return next((types for name, types in _URL_TYPES.items() if is_a(model, name)), ())


def _messages(messages: Iterable[Message]) -> list[ai.ModelMessage]:
    sent: list[ai.ModelMessage] = []
    called: dict[str | None, str] = {}
    for is_reply, turns in groupby(messages, lambda each: each.role == "assistant"):
        if not is_reply:
            sent.append(ai.ModelRequest([_request_part(it, called.get(it.tool_call_id)) for it in turns]))
            continue
        for reply in turns:
            called |= {call.id: wire_name(call.name) for call in reply.tool_calls}
            sent.append(_response(reply))
    return sent


def _request_part(message: Message, tool_name: str | None) -> ai.ModelRequestPart:
    if message.role == "system":
        return ai.SystemPromptPart(_encodable(message.text))
    content: str | list[ai.UserContent] = _encodable(message.text)
    if message.attachments:
        content = [_encodable(each) if isinstance(each, str) else _file(each) for each in labelled(message)]
    if message.role == "user" or tool_name is None or message.tool_call_id is None:
        return ai.UserPromptPart(content)
    return ai.ToolReturnPart(
        tool_name, content, message.tool_call_id, outcome="failed" if message.is_error else "success"
    )


def _file(attachment: Attachment) -> ai.UserContent:
    kind = attachment.media_type
    if not attachment.url:
        return ai.BinaryContent(attachment.data, media_type=kind, identifier=attachment.id)
    if not is_image(attachment):
        return ai.DocumentUrl(attachment.url, media_type=kind, identifier=attachment.id)
    # A URL may not tell the image's type. Vertex wants one all the same.
    return ai.ImageUrl(attachment.url, media_type=kind.replace("*", "jpeg"), identifier=attachment.id)


def _response(message: Message) -> ai.ModelResponse:
    """An earlier reply, with the signatures that `EventReader` noted for its parts."""
    parts: list[ai.ModelResponsePart] = []
    source: dict[str, Any] = {}
    for piece, noted in ordered_parts(message):
        source, fields = noted.get("response", source), noted.get("part", {})
        if piece is None:
            parts.append(ai.ThinkingPart(**fields))
        elif isinstance(piece, ToolCall):
            parts.append(
                ai.ToolCallPart(wire_name(piece.name), _encodable(piece.arguments), piece.id, **fields)
            )
        else:
            parts.append(ai.TextPart(_encodable(piece), **fields))
    return ai.ModelResponse(parts=parts, **source)


def _encodable(text: str) -> str:
    """A lone surrogate in some result must not fail the request."""
    return text if text.isascii() else text.encode(errors="replace").decode()
