"""Clients that stay to the end, and clients that vanish at each stage of a request."""

import http.client
import itertools
import random
import socket
import ssl
import struct
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from sites import DEAF, DOMAIN, HEAD_BOMB, PAGE, PAGES, RESERVING, ROBOTS, WITH_RULES, reset

# Far above every time-out in the gate's settings.
SOCKET_TIMEOUT = 30
HOSTS_PER_KIND = 2
OPEN = ["/open", "/open/" + "a" * 2000]
PRIVATE = ["/private", "/%70rivate", "/open/../private", "//private", "/open/..%2Fprivate"]


@dataclass
class Crawl:
    """What all clients share."""

    gate_port: int
    site_ports: dict[str, int]
    http1: ssl.SSLContext
    http2: ssl.SSLContext
    serial: "itertools.count[int]" = field(default_factory=itertools.count)
    # Connections whose client has fallen silent. The gate must drop them by itself.
    silent: list[socket.socket] = field(default_factory=list)
    stages: Counter[str] = field(default_factory=Counter)
    unanswered: list[str] = field(default_factory=list)
    garbled: list[str] = field(default_factory=list)
    reserved: list[str] = field(default_factory=list)


class Client:
    """One connection to the gate, for one origin."""

    def __init__(self, crawl: Crawl, scheme: str) -> None:
        self.crawl, self.scheme, self.url = crawl, scheme, ""
        self.set_host(random.choice([*ROBOTS, *WITH_RULES, *["plain"] * 10]))
        self.socket = socket.create_connection(("127.0.0.1", crawl.gate_port), SOCKET_TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def set_host(self, kind: str, number: int | None = None) -> "Client":
        number = random.randrange(HOSTS_PER_KIND) if number is None else number
        self.host = f"{kind}{number}.{DOMAIN}"
        self.authority = f"{self.host}:{self.crawl.site_ports[self.scheme]}"
        return self

    def send(self, data: bytes) -> "Client":
        self.socket.sendall(data)
        return self

    def send_part(self, data: bytes) -> None:
        self.send(data[: random.randrange(1, len(data))])

    def connect_head(self) -> bytes:
        return f"CONNECT {self.authority} HTTP/1.1\r\nHost: {self.authority}\r\n\r\n".encode()

    def connect(self) -> "Client":
        self.send(self.connect_head())
        http.client.HTTPResponse(self.socket, method="HEAD").begin()
        return self

    def open(self, tls: ssl.SSLContext | None = None) -> "Client":
        if self.scheme == "https":
            tls = tls or self.crawl.http1
            self.socket = tls.wrap_socket(self.connect().socket, server_hostname=self.host)
        return self

    def hello(self) -> bytes:
        hello = ssl.MemoryBIO()
        with suppress(ssl.SSLWantReadError):
            self.crawl.http1.wrap_bio(ssl.MemoryBIO(), hello, False, self.host).do_handshake()
        return hello.read()

    def path(self, page: str = "", folder: str = "") -> str:
        """A path that no other request has."""
        folder = folder or random.choice(OPEN * 5 + PRIVATE)
        page = page or random.choice([*PAGES, *["whole"] * 10])
        path = f"{folder}/{page}/{next(self.crawl.serial)}"
        self.url = f"{self.scheme}://{self.authority}{path}"
        return path

    def head(self, page: str = "", folder: str = "", upload: int = 0) -> bytes:
        path = self.path(page, folder)
        return (
            f"{'POST' if upload else 'GET'} {self.url if self.scheme == 'http' else path} "
            f"HTTP/1.1\r\nHost: {self.authority}\r\nUser-Agent: SoakBot/1\r\n"
            + (f"Content-Length: {upload}\r\n\r\n" if upload else "\r\n")
        ).encode()

    def fetch(self, page: str = "", folder: str = "", upload: int = 0) -> int | None:
        """The status, if the connection is fit for another request."""
        self.send(self.head(page, folder, upload) + b"u" * upload)
        with http.client.HTTPResponse(self.socket) as response:
            response.begin()
            page = self.url.split("/")[-2]
            if page in RESERVING and response.status == 200:
                self.crawl.reserved.append(self.url)
            if "endless" in page:
                response.read(1 << 20)
                return None
            if response.read() not in (PAGE, HEAD_BOMB) and response.status == 200:
                self.crawl.garbled.append(self.url)
            return None if response.will_close else response.status

    def vanish(self) -> None:
        time.sleep(random.choice([0, 0.001, 0.02, 0.2]))
        way = random.choice(["close", "close", "reset", "reset", "half close", "silence"])
        if way == "half close":
            socket.socket.shutdown(self.socket, socket.SHUT_WR)
        if way == "reset":
            reset(self.socket)
        elif way != "close":
            self.crawl.silent.append(socket.socket(fileno=self.socket.detach()))


def to_the_end(client: Client) -> None:
    client.open()
    for _ in range(20):
        if not client.fetch(upload=random.choice([0, 0, 0, 100_000])):
            break


def in_upload(client: Client) -> None:
    client.open().send(client.head(upload=200_000)).send_part(b"u" * 200_000)


def in_unread_upload(client: Client) -> None:
    """Uploads until every buffer on the way is full."""
    head = client.set_host("plain").head(random.choice(list(DEAF)), "/open", upload=1 << 30)
    client.open().send(head).socket.settimeout(0.3)
    with suppress(TimeoutError):
        for _ in range(1000):
            client.send(PAGE)


def in_response(client: Client) -> None:
    page = random.choice(["endless", "drip", "halfstall"])
    client.set_host("plain").open().send(client.head(page, "/open")).socket.recv(100)


def in_scan(client: Client) -> None:
    page = random.choice(["endlesshead", "headdrip", "headstall", "headbomb"])
    client.set_host("plain").open().send(client.head(page, "/open"))


def in_http2(client: Client) -> None:
    """Opens eight streams, some with an upload that never ends, and cancels some."""

    def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
        return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload

    def literal(text: str) -> bytes:
        return bytes([len(text)]) + text.encode()

    headers, rst_stream, settings, end_stream, end_headers, cancel = 1, 3, 4, 1, 4, b"\0\0\0\x08"
    client.scheme = "https"
    client.set_host(random.choice(list(WITH_RULES))).open(client.crawl.http2)
    client.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings, 0, 0))
    streams = range(1, 17, 2)
    for stream in streams:
        method, flags = random.choice([("GET", end_stream)] * 3 + [("POST", 0)])
        path = client.path(folder=random.choice(["/open"] * 10 + PRIVATE))
        fields = {"method": method, "scheme": "https", "authority": client.authority, "path": path}
        # RFC 7541, section 6.2.2.
        block = b"".join(b"\0" + literal(f":{k}") + literal(v) for k, v in fields.items())
        client.send(frame(headers, flags | end_headers, stream, block))
    time.sleep(random.choice([0, 0.1]))
    for stream in random.sample(streams, 3):
        client.send(frame(rst_stream, 0, stream, cancel))


# How far a client gets before it vanishes.
STAGES: dict[str, Callable[[Client], object]] = {
    "before any byte": lambda client: None,
    "in CONNECT": lambda client: client.send_part(client.connect_head()),
    "before the answer to CONNECT": lambda client: client.send(client.connect_head()),
    "after CONNECT": Client.connect,
    "in the hello": lambda client: client.connect().send_part(client.hello()),
    "after the hello": lambda client: client.connect().send(client.hello()),
    "in the head": lambda client: client.open().send_part(client.head()),
    "after the head": lambda client: client.open().send(client.head()),
    "in a pipeline": lambda client: client.open().send(client.head() + client.head()),
    "in the robots.txt fetch": lambda client: (
        client.set_host(random.choice(["slow", "stall"])).open().send(client.head())
    ),
    "in the queue": lambda client: (
        client.set_host("paced").open().send(client.head("whole", "/open"))
    ),
    "in the upload": in_upload,
    "in an upload that the site does not read": in_unread_upload,
    "while the page is held": in_scan,
    "in the response": in_response,
    "in HTTP/2": in_http2,
    "at the end": to_the_end,
}


def visit(crawl: Crawl, scheme: str, stage: str, act: Callable[[Client], object]) -> None:
    client = Client(crawl, scheme)
    try:
        act(client)
        crawl.stages[stage] += 1
        client.vanish()
    except TimeoutError:
        crawl.unanswered.append(f"{stage}: {client.url or client.authority}")
    except (OSError, http.client.HTTPException):
        # The gate passes a site's error on by closing the connection.
        pass
    finally:
        client.socket.close()
