"""All outside I/O: models, journals, limits and telemetry, and the types for writing more of them."""

from fanjoin.adapters.ag_ui.events import AGUIEvents, ag_ui_events
from fanjoin.adapters.anthropic.model import Anthropic
from fanjoin.adapters.function_model import FunctionModel
from fanjoin.adapters.local.model import local_model
from fanjoin.adapters.mcp.tools import mcp_tools
from fanjoin.adapters.openai_chat.model import OpenAIChat
from fanjoin.adapters.openai_responses.model import OpenAIResponses
from fanjoin.adapters.otel.telemetry import OpenTelemetry
from fanjoin.adapters.postgres.journal import PostgresJournal
from fanjoin.adapters.pydantic_ai.model import PydanticAIModel
from fanjoin.adapters.recorded.model import RecordedModel
from fanjoin.adapters.redis.journal import RedisJournal
from fanjoin.adapters.redis.limits import RedisLimits
from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.adapters.temporal.client import TemporalRuns
from fanjoin.adapters.temporal.worker import temporal_worker
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.journal.store import Journal, Lease, StoredRun
from fanjoin.kernel.models.model import (
    Accepted,
    LogProbs,
    Model,
    ModelOptions,
    Opaque,
    Part,
    Reasoning,
    Request,
    ResponseInfo,
    TokenCap,
    ToolCall,
    ToolSpec,
    WrapperModel,
)
from fanjoin.kernel.models.pieces import CallPiece
from fanjoin.kernel.records import Usage
from fanjoin.kernel.replay.stored_runs import RunState
from fanjoin.kernel.trace.observer import Observer, Watch

__all__ = [
    "AGUIEvents",
    "Accepted",
    "Anthropic",
    "CallPiece",
    "Fault",
    "FunctionModel",
    "Journal",
    "Lease",
    "LogProbs",
    "Model",
    "ModelOptions",
    "Observer",
    "Opaque",
    "OpenAIChat",
    "OpenAIResponses",
    "OpenTelemetry",
    "Part",
    "PostgresJournal",
    "PydanticAIModel",
    "Reasoning",
    "RecordedModel",
    "RedisJournal",
    "RedisLimits",
    "Request",
    "ResponseInfo",
    "RunState",
    "SQLiteJournal",
    "StoredRun",
    "TemporalRuns",
    "TokenCap",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "Watch",
    "WrapperModel",
    "ag_ui_events",
    "local_model",
    "mcp_tools",
    "temporal_worker",
]
