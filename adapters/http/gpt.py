"""What the name of an OpenAI model tells about the requests that it takes."""

import re
from collections.abc import Mapping

from fanjoin.adapters.http.endpoint import Endpoint

_GPT = re.compile(r"(?:ft:|openai/|azure/)?gpt-(?P<major>[5-9]|[12]\d)(?:\.(?P<minor>\d+))?(?!\d)")
_REASONS = re.compile(r"(?:ft:)?(?:o\d|gpt-[5-9])")
_REASONS_ON_REQUEST = re.compile(r"(?:ft:)?gpt-5\.(?!1-codex)[1-4](?!\d|-pro|-chat)")
_TOOLS_WITHOUT_REASONING = re.compile(r"(?:ft:)?gpt-(?:5\.6|6-luna|6-sol|6\.1-terra)")

BREAKPOINT = "prompt_cache_breakpoint"
BREAKPOINT_REFUSAL = (
    r"prompt_cache|breakpoint|extra input|additional propert|unknown (?:field|key)|be a string"
)


def can_reason(name: str) -> bool:
    return bool(_REASONS.match(name.lower()))


def takes_sampling(name: str, effort: object) -> bool:
    """A model refuses a temperature and log-probabilities while it reasons."""
    is_off = effort == "none" or (effort is None and _REASONS_ON_REQUEST.match(name.lower()))
    return bool(is_off) or not can_reason(name)


def stops_reasoning_for_tools(name: str) -> bool:
    """Whether it reasons by default, and over chat takes tools only if it is told not to."""
    return bool(_TOOLS_WITHOUT_REASONING.match(name.lower()))


def has_phases(name: str) -> bool:
    return _version(name) >= (5, 3)


def needs_breakpoints(name: str, endpoint: Endpoint, options: Mapping[str, object]) -> bool:
    """Whether its cache serves only marked prefixes, at a server that may be expected to know the mark."""
    if options.get("prompt_cache_options"):  # how the user says so of a renamed deployment
        return True
    is_dated_azure = endpoint.provider == "azure" and "/v1/" not in endpoint.url.path
    return (
        _version(name) >= (5, 6)
        and endpoint.provider in ("openai", "azure", "openrouter")
        and not is_dated_azure
    )


def _version(name: str) -> tuple[int, int]:
    found = _GPT.match(name.lower())
    return (int(found["major"]), int(found["minor"] or 0)) if found else (0, 0)
