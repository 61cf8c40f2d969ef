"""A parent proxy, HTTP and SOCKS5, that takes every name for 127.0.0.1."""

import select
import socket
import socketserver
import threading
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

# It dials from here, so a site's log shows what came through it.
PARENT_ADDRESS = "127.0.0.3"
TIMEOUT = 30


class Parent(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.port = self.server_address[1]
        self.served: Counter[str] = Counter()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Relay(socketserver.StreamRequestHandler):
    rbufsize = 0
    disable_nagle_algorithm = True
    server: Parent

    def handle(self) -> None:
        with suppress(OSError, EOFError), socket.socket() as site:
            first = self.read(1)
            protocol, port, read_ahead = self.greet_socks() if first == b"\5" else self.greet(first)
            site.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            site.bind((PARENT_ADDRESS, 0))
            site.connect(("127.0.0.1", port))
            site.sendall(read_ahead)
            self.server.served[protocol] += 1
            relay(self.connection, site)

    def read(self, size: int) -> bytes:
        data: bytes = self.connection.recv(size, socket.MSG_WAITALL)
        if len(data) < size:
            raise EOFError
        return data

    def greet_socks(self) -> tuple[str, int, bytes]:
        """RFC 1928, for a name and without authentication."""
        self.read(self.read(1)[0])
        self.wfile.write(b"\5\0")
        port = int.from_bytes(self.read(self.read(5)[4] + 2)[-2:])
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        return "SOCKS5", port, b""

    def greet(self, head: bytes) -> tuple[str, int, bytes]:
        while b"\r\n\r\n" not in head:
            head += self.connection.recv(65536) or self.read(1)
        method, target, _ = head.split(b" ", 2)
        if method == b"CONNECT":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            return "CONNECT", int(target.split(b":")[1]), b""
        # All plain sites share a port and take absolute URLs, so later requests need no parsing.
        return "HTTP", urlsplit(target).port or 80, head


def relay(gate: socket.socket, site: socket.socket) -> None:
    """Until either side closes."""
    ways = {gate.fileno(): (gate, site), site.fileno(): (site, gate)}
    poll = select.poll()
    for side in gate, site:
        side.settimeout(TIMEOUT)
        poll.register(side, select.POLLIN)
    while True:
        for descriptor, _ in poll.poll():
            source, sink = ways[descriptor]
            data = source.recv(65536)
            if not data:
                return
            sink.sendall(data)
