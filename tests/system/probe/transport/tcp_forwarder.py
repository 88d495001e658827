"""A TCP tunnel on loopback: `tcp_forwarder.py TARGET_PORT`. It prints its port and what clients send."""

import contextlib
import socket
import sys
import threading


def copy_stream(source, destination, print_data):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            if print_data:
                print(f"Received: {data!r}", flush=True)
            destination.sendall(data)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


def main(target_port):
    listener = socket.create_server(("127.0.0.1", 0))
    print("Port:", listener.getsockname()[1], flush=True)
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", target_port))
        for arguments in ((client, server, True), (server, client, False)):
            threading.Thread(target=copy_stream, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]))
