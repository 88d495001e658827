"""A reverse proxy that serves one local port under a path prefix, and can simulate a network failure."""

import socket
import socketserver
import threading
from contextlib import suppress

PATH_PREFIX = "/tools/debugger"


class _ProxyRequestHandler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        proxy = self.server
        method, _, request_target = self.rfile.readline().partition(b" ")
        headers = list(iter(lambda: self.rfile.readline().rstrip(), b""))
        if not method or proxy.is_disconnected:
            return
        if not request_target.startswith(f"{PATH_PREFIX}/".encode()):
            proxy.unprefixed_requests.append(request_target)
            return
        if not (proxy.forwards_upgrade and b"Upgrade: websocket" in headers):
            headers = [header for header in headers if not header.startswith((b"Connection:", b"Upgrade:"))]
            headers.append(b"Connection: close")  # Forces a rewrite of each request's path.
        with socket.create_connection(("127.0.0.1", proxy.upstream_port)) as upstream:
            proxy.connections.append(self.connection)
            line = method + b" " + request_target[len(PATH_PREFIX) :].rstrip()
            upstream.sendall(b"\r\n".join([line, *headers, b"", b""]))
            threading.Thread(target=_copy_stream, args=(self.connection, upstream), daemon=True).start()
            _copy_stream(upstream, self.connection)


def _copy_stream(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class ReverseProxy(socketserver.ThreadingTCPServer):
    """A proxy on a free loopback port that forwards requests under `PATH_PREFIX` to `broker`."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, broker):
        super().__init__(("127.0.0.1", 0), _ProxyRequestHandler)
        self.upstream_port = broker.port
        self.url = broker.url.replace(f":{broker.port}/", f":{self.server_address[1]}{PATH_PREFIX}/")
        self.forwards_upgrade, self.is_disconnected = True, False
        self.connections, self.unprefixed_requests = [], []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def disconnect_clients(self):
        """Close all connections, and refuse new ones until `is_disconnected` is reset."""
        self.is_disconnected = True
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
