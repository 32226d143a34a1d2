"""Real servers for tests. Each kind is a `Server` with its command line, behind `require`."""

import os
import shutil

import pytest

from fanjoin.bench.cases.support import servers

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def require(program):
    """Skip the test if the program is absent, unless servers are required, as they are in CI."""
    if shutil.which(program) is None:
        absent = pytest.fail if os.environ.get("FANJOIN_REQUIRE_SERVERS") else pytest.skip
        absent(f"{program} is not installed")


def redis_server(*options):
    """Use it as `with redis_server() as server:`, which has `.url`, `.kill()` and `.start()`."""
    require("redis-server")
    return servers.redis_server(*options)
