"""The module that conversations pickled by earlier versions name, so that they still load."""

from fanjoin.kernel.models.model import Message as Message
from fanjoin.kernel.models.model import Opaque as Opaque
from fanjoin.kernel.models.model import ToolCall as ToolCall
