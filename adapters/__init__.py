"""All outside I/O."""

from fanjoin.adapters.anthropic.model import Anthropic
from fanjoin.adapters.function_model import FunctionModel
from fanjoin.adapters.local.model import local_model
from fanjoin.adapters.mcp.tools import mcp_tools
from fanjoin.adapters.openai_chat.model import OpenAIChat
from fanjoin.adapters.openai_responses.model import OpenAIResponses
from fanjoin.adapters.otel.telemetry import OpenTelemetry
from fanjoin.adapters.redis.journal import RedisJournal
from fanjoin.adapters.redis.limits import RedisLimits
from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.adapters.temporal.client import TemporalRuns
from fanjoin.adapters.temporal.worker import temporal_worker
from fanjoin.kernel.models.model import ToolCall
from fanjoin.kernel.records import Usage

__all__ = [
    "Anthropic",
    "FunctionModel",
    "OpenAIChat",
    "OpenAIResponses",
    "OpenTelemetry",
    "RedisJournal",
    "RedisLimits",
    "SQLiteJournal",
    "TemporalRuns",
    "ToolCall",
    "Usage",
    "local_model",
    "mcp_tools",
    "temporal_worker",
]
