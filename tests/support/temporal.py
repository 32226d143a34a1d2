from fanjoin.bench.cases.support import servers
from support.servers import require


def temporal_server():
    """Use it as `with temporal_server() as server:`, which has `.address`."""
    require("temporal")
    return servers.temporal_server()
