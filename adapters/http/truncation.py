"""Warning of a prompt that Ollama has cut. It drops the oldest messages, and reports no error."""

import logging

from fanjoin.kernel.models.model import Request, estimate_input_tokens
from fanjoin.kernel.records import Usage

_DEFAULT_CONTEXT = 4096  # below 24 GiB of video memory
_LEAST_SHARE = 0.6  # of our estimate; no tokenizer differs from it by more

_log = logging.getLogger("fanjoin")


class TruncationWatch:
    """One model's check of the prompt tokens that the server counted against those that were sent."""

    def __init__(self, model: str) -> None:
        self._model, self._has_warned = model, False

    def check(self, request: Request, usage: Usage) -> None:
        if self._has_warned or not (read := usage.input_tokens):
            return
        sent = estimate_input_tokens(request)
        if read <= _DEFAULT_CONTEXT < sent or (sent > _DEFAULT_CONTEXT / 2 and read < _LEAST_SHARE * sent):
            self._has_warned = True
            _log.warning(
                "Ollama read %d tokens of a prompt of about %d for %s, so it has probably dropped the oldest "
                "messages to fit its context. Start it with a larger OLLAMA_CONTEXT_LENGTH.",
                *(read, sent, self._model),
            )
