"""Real servers for tests. Each kind is a `Server` with its command line, behind `require`."""

import os

import pytest

from fanjoin.bench.cases.support import servers

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def require(program):
    """Skip the test if the program is absent, unless servers are required, as they are in CI."""
    if servers.find_program(program) is None:
        absent = pytest.fail if os.environ.get("FANJOIN_REQUIRE_SERVERS") else pytest.skip
        absent(f"{program} is not installed")


def redis_server(*options):
    """Use it as `with redis_server() as server:`, which has `.url`, `.kill()` and `.start()`."""
    require("redis-server")
    return servers.redis_server(*options)


def postgres_server():
    """A cluster for one test to stop and start. Other tests share the fixture `postgres`."""
    require("initdb")
    return servers.PostgresServer()


class PgBouncer(servers.Server):
    """In transaction mode. Its clients take turns on two sessions, which it never resets."""

    user = servers.PostgresServer.user

    def __init__(self, postgres):
        require("pgbouncer")
        command = [servers.find_program("pgbouncer"), "pgbouncer.ini"]
        super().__init__("postgresql", lambda _: command, ready="process up")
        self._postgres, self.url = postgres, postgres.url.replace(postgres.address, self.address)

    def prepare(self, folder):
        (folder / "users").write_text(f'"postgres" "{self._postgres.password}"')
        (folder / "pgbouncer.ini").write_text(f"""
[databases]
postgres = host=127.0.0.1 port={self._postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = plain
auth_file = users
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
""")
