"""`RedisJournal`: runs as hashes in Redis."""

from fanjoin.adapters.redis import connection
from fanjoin.adapters.redis.store import Store
from fanjoin.adapters.stores.server import ServerJournal, require_lease


class RedisJournal(ServerJournal):
    """A journal that many machines share. Redis needs `appendonly yes` and `appendfsync always`.

    Args:
        url: `redis://`, `rediss://` or `unix://`, as redis-py takes it.
        prefix: What its keys begin with. Journals with different prefixes are apart.
        lease_seconds: How long after its owner's death a run can be resumed.
        trust_restarts: Resume runs from before a restart or failover of Redis, even if it may have lost
            writes. A run that is known to have lost some is still refused.
    """

    def __init__(
        self, url: str, *, prefix: str = "fanjoin", lease_seconds: float = 15, trust_restarts: bool = False
    ) -> None:
        connection.require_name("prefix", prefix)
        require_lease(lease_seconds)
        self._store, self._prefix = Store(url, prefix, lease_seconds, trust_restarts), prefix
        super().__init__(self._store)

    def __repr__(self) -> str:
        return f"RedisJournal({self._store.connection.address!r}, prefix={self._prefix!r})"
