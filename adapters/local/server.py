"""The process that serves a GGUF file on loopback: `python server.py FILE PORT`.

It ends when its standard input closes. So it goes when its parent does, even if that was killed.
"""

import os
import shutil
import subprocess
import sys
import threading

CONTEXT_TOKENS = 8192
SLOTS = 4


def serve_with_program(program: str, weights: str, port: str) -> int:
    options = ["--host", "127.0.0.1", "--port", port, "-c", str(CONTEXT_TOKENS), "-np", str(SLOTS)]
    command = [program, "-m", weights, *options, "--kv-unified", "--jinja", "--no-webui"]
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.kill()  # it holds nothing that needs saving

    threading.Thread(target=stop_with_parent, daemon=True).start()
    return server.wait()


def serve_with_binding(weights: str, port: str) -> int:
    import xllamacpp

    settings = xllamacpp.CommonParams()
    settings.model.path = weights
    settings.hostnames, settings.port = ["127.0.0.1"], int(port)
    settings.n_ctx, settings.n_parallel, settings.kv_unified = CONTEXT_TOKENS, SLOTS, True
    settings.api_keys = [os.environ["LLAMA_API_KEY"]]
    settings.use_jinja, settings.ui = True, False
    _server = xllamacpp.Server(settings)  # it serves for as long as this name holds it
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)  # without waiting for replies that nobody will read


if __name__ == "__main__":
    _, weights, port = sys.argv
    program = shutil.which("llama-server")
    sys.exit(serve_with_program(program, weights, port) if program else serve_with_binding(weights, port))
