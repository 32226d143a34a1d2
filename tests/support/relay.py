"""A TCP relay on loopback, before a test's own server, that can lose a reply."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Relay(socketserver.ThreadingTCPServer):
    """The reply to the next request that holds `lose` is dropped, and its connection unless `is_silent`."""

    lose, is_silent, daemon_threads = None, False, True


@contextmanager
def relay(server):
    """Gives the relay, with a `url` to use in place of the server's."""

    def serve(client, *_):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream, suppress(OSError):
            is_losing = False
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(1 << 20):
                if source is client:
                    if made.lose and made.lose in data:
                        made.lose, is_losing = None, True
                    upstream.sendall(data)
                elif not is_losing:
                    client.sendall(data)
                elif not made.is_silent:
                    return

    with _Relay(("127.0.0.1", 0), serve) as made:
        made.url = server.url.replace(server.address, f"127.0.0.1:{made.server_address[1]}")
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        try:
            yield made
        finally:
            made.shutdown()
