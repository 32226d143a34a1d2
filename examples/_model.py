"""The examples' model: the one that MODEL names at OPENAI_BASE_URL, or else the demo-grade local one."""

import os
from contextlib import nullcontext

from fanjoin.adapters import OpenAIChat, local_model


def example_model():
    return nullcontext(OpenAIChat(os.environ["MODEL"])) if "MODEL" in os.environ else local_model()
