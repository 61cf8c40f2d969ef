"""Makes the logs that audit.sh measures.

crawl               fetches one page from a site of its own, through $http_proxy
grow MODEL RECORDS  prints a chained log of that many records, shaped like those in MODEL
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
from urllib.parse import urlsplit

ROBOTS = b"User-agent: *\nAllow: /page\nDisallow: /\nCrawl-delay: 1\n"
START = datetime(2026, 1, 1, tzinfo=UTC)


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


def template(record: dict[str, object], **fields: str) -> bytes:
    """The record as a line, with a % placeholder for its seq, time, id, any fields, and prev."""
    varying = {"seq": "SEQ", "time": "%s.%03d000Z", "id": "%016x", "prev": "%s"}
    line = json.dumps(record | varying | fields, separators=(",", ":"))
    return line.replace('"SEQ"', "%d").encode()


def records(model: Path) -> Iterator[tuple[bytes, tuple[int, ...]]]:
    """A hard case for memory: a new host every second request, and one in ten never ends."""
    by_event = {it["event"]: it for it in map(json.loads, model.read_text().splitlines())}
    decision = template(by_event["decision"], url="https://www.host-%d.example/page/%d")
    response = template(by_event["response"])
    for n in itertools.count():
        yield decision, (n, n // 2, n)
        if n % 10:
            yield response, (n,)


@functools.lru_cache(maxsize=1)
def timestamp(second: int) -> bytes:
    return f"{START + timedelta(seconds=second):%FT%T}".encode()


def grow(model: Path, count: int) -> None:
    prev = b"0" * 64
    with open(sys.stdout.fileno(), "wb", buffering=1 << 20, closefd=False) as out:
        for seq, (form, values) in enumerate(itertools.islice(records(model), count), start=1):
            line = form % (seq, timestamp(seq // 1000), seq % 1000, *values, prev)
            prev = hashlib.sha256(line).hexdigest().encode()
            out.write(line + b"\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["crawl"]:
            crawl()
        case ["grow", model_path, size]:
            grow(Path(model_path), int(size))
        case _:
            sys.exit(__doc__)
