"""`ggml-rpc-server`s on loopback, which ggml takes for GPUs. scripts/build-rpc builds them."""

import secrets
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.server import wait_until

RPC_FOLDER = Path(sys.prefix) / "rpc"
# Above the ports of Ray's workers, and below those that the system gives to any socket.
_QUIET_PORTS = range(20000, 32768)


def free_port():
    """Returns a port that is likely to stay free while a slow server starts."""
    while True:
        port = secrets.choice(_QUIET_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def answers(port):
    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def rpc_server():
    """It serves one client at a time. Yields its endpoint."""
    port = free_port()
    command = [
        RPC_FOLDER / "ggml-rpc-server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: answers(port))
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


class CountingRelay:
    """Stands between a client and an endpoint, and counts the bytes of each direction."""

    def __init__(self, endpoint):
        self.counts = {"to device": 0, "to host": 0}
        self._port = int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._relay, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _relay(self, host):
        with host, socket.create_connection(("127.0.0.1", self._port)) as device:
            back = threading.Thread(target=self._pump, args=(device, host, "to host"), daemon=True)
            back.start()
            self._pump(host, device, "to device")
            back.join()

    def _pump(self, source, sink, direction):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.counts[direction] += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
