"""The connection to Redis, whose errors never show its password."""

import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from secrets import token_hex
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from fanjoin.adapters.stores.server import ServerFailure
from fanjoin.dispatch.checks import require_instance

OUTAGE_SECONDS = 5.0
"""For how long a Redis that does not answer is retried."""

_SOCKET_SECONDS = 3.0
_BAD_URL = (
    "the URL must be redis://[user:password@]host[:port][/database number], rediss://... or unix://...,"
    " with special characters in the password percent-encoded"
)


class RedisFailure(ServerFailure):
    """An error from Redis."""


def require_name(what: str, name: str) -> None:
    require_instance(what, name, str)
    if not name or not name.isprintable() or "://" in name:
        raise ValueError(f"{what} must be some printable text, and not a URL")


class Connection:
    """A blocking Redis client, and the one Lua script that it runs."""

    def __init__(self, url: str, script: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise ImportError(f'this needs the "redis" extra, fanjoin[redis] ({error})') from error
        require_instance("url", url, str)
        try:
            self.address, self._secrets = _split(url)
            self.client: Any = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=_SOCKET_SECONDS,
                socket_connect_timeout=_SOCKET_SECONDS,
                retry=Retry(NoBackoff(), 0),  # only the caller knows what is safe to send twice
            )
        except (ValueError, TypeError):
            raise ValueError(_BAD_URL) from None
        self._transient_errors = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, OSError)
        self._permanent_errors = redis.AuthenticationError
        self._unknown_script_error = redis.exceptions.NoScriptError
        self._script = self.client.register_script((files(__package__) / script).read_text("utf-8"))
        weakref.finalize(self, self.client.connection_pool.disconnect).atexit = False

    def run(self, keys: Sequence[str | bytes], arguments: Sequence[str | bytes | float]) -> Any:
        with self.translating_errors():
            return self._script(keys, arguments)

    def load_marker(self) -> str:
        """Put a script that no server has had before in the cache, and give its digest."""
        with self.translating_errors():
            return str(self.client.script_load(f"return '{token_hex(16)}'"))

    def has_marker(self, digest: bytes) -> bool:
        with self.translating_errors():
            try:
                self.client.evalsha(digest, 0)  # unlike SCRIPT EXISTS, this needs no further permission
            except self._unknown_script_error:
                return False
        return True

    def close(self) -> None:
        self.client.connection_pool.disconnect(inuse_connections=False)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            transient = isinstance(error, self._transient_errors) and not isinstance(
                error, self._permanent_errors
            )
            detail = re.sub(r" script: \w+, on @user_script.*", "", str(error))
            for secret in self._secrets:
                detail = detail.replace(secret, "***")
            trouble = "cannot be reached" if transient else "refused"
            raise RedisFailure(f"Redis at {self.address} {trouble} ({detail})", transient=transient) from None


def _split(url: str) -> tuple[str, list[str]]:
    """The URL without its credentials, and the passwords to hide in errors."""
    parts = urlsplit(url)
    on_network = parts.scheme != "unix"
    # A stray "/", "?" or "#" would have a part of the password taken for the host.
    if parts.fragment or (
        on_network and (not parts.hostname or "@" in parts.query or not re.fullmatch(r"/?\d*", parts.path))
    ):
        raise ValueError
    options = parse_qs(parts.query)
    secrets = [parts.password or "", *options.get("password", ()), *options.get("ssl_password", ())]
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return address, [form for each in secrets if each for form in (each, unquote(each))]
