"""Makes the logs that audit.sh measures.

crawl                     fetches one page from a site of its own, through $http_proxy
grow MODEL SHAPE RECORDS  prints a chained log of that many records, like those in MODEL

SHAPE is `ordinary` or `hard`.
"""

import functools
import hashlib
import http.client
import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

ROBOTS = b"User-agent: *\nAllow: /page\nDisallow: /\nCrawl-delay: 1\n"
START = datetime(2026, 1, 1, tzinfo=UTC)


class Shape(NamedTuple):
    hosts: int  # the requests go to these in turn
    open: int  # how many later requests leave before one ends
    never_ends: int  # one request in so many has no response, or none if 0


SHAPES = {
    "ordinary": Shape(hosts=1000, open=100, never_ends=0),
    "hard": Shape(hosts=1_000_000, open=50_000, never_ends=100),
}


class Site(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(ROBOTS)))
        self.end_headers()
        self.wfile.write(ROBOTS)

    def log_message(self, format: str, *args: object) -> None:
        pass


def crawl() -> None:
    site = HTTPServer(("127.0.0.1", 0), Site)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    proxy = urlsplit(os.environ["http_proxy"])
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=30)
    connection.request("GET", f"http://127.0.0.1:{site.server_port}/page")
    response = connection.getresponse()
    response.read()
    if response.status != 200:
        sys.exit(f"the gate answered {response.status}")


def template(record: dict[str, object], **fields: object) -> bytes:
    """The record as a line, with a % placeholder for its seq, time, id, any URL, and prev."""
    varying = {"seq": "SEQ", "time": "%s.%03d000Z", "id": "%016x", "prev": "%s"}
    line = json.dumps(record | varying | fields, separators=(",", ":"))
    return line.replace('"SEQ"', "%d").encode()


def records(model: Path, shape: Shape) -> Iterator[tuple[bytes, tuple[int, ...]]]:
    """One request in four is held before its decision, and one in twenty is answered 429."""
    by_event = {it["event"]: it for it in map(json.loads, model.read_text().splitlines())}
    url = "https://www.host-%d.example/page/%d"
    decision = template(by_event["decision"], url=url, waited_ms=1000, waited_for="crawl_delay")
    held = template(
        {"v": 1, "seq": 0, "time": "", "event": "held", "id": ""}
        | {"method": "GET", "url": url, "waited_ms": 900}
    )
    page, too_fast = (template(by_event["response"], status=it) for it in (200, 429))
    for n in itertools.count():
        if n % 4 == 0:
            yield held, (n, n % shape.hosts, n)
        yield decision, (n, n % shape.hosts, n)
        ended = n - shape.open
        if ended >= 0 and not (shape.never_ends and ended % shape.never_ends == 0):
            yield too_fast if ended % 20 == 1 else page, (ended,)


@functools.lru_cache(maxsize=1)
def timestamp(second: int) -> bytes:
    return f"{START + timedelta(seconds=second):%FT%T}".encode()


def grow(model: Path, shape: Shape, count: int) -> None:
    prev = b"0" * 64
    with open(sys.stdout.fileno(), "wb", buffering=1 << 20, closefd=False) as out:
        for seq, (form, values) in zip(range(1, count + 1), records(model, shape), strict=False):
            line = form % (seq, timestamp(seq // 1000), seq % 1000, *values, prev)
            prev = hashlib.sha256(line).hexdigest().encode()
            out.write(line + b"\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["crawl"]:
            crawl()
        case ["grow", model_path, name, size] if name in SHAPES:
            grow(Path(model_path), SHAPES[name], int(size))
        case _:
            sys.exit(__doc__)
