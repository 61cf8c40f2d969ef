"""Makes the logs that audit.sh measures.

crawl               fetches one page from a site of its own, through $http_proxy
grow MODEL RECORDS  prints a chained log of that many records, shaped like those in MODEL
"""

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


def records(model: Path) -> Iterator[dict[str, object]]:
    """A hard case for memory: a new host every second request, and one in ten never ends."""
    by_event = {it["event"]: it for it in map(json.loads, model.read_text().splitlines())}
    for n in itertools.count():
        url = f"https://www.host-{n // 2}.example/page/{n}"
        yield by_event["decision"] | {"id": f"{n:016x}", "url": url}
        if n % 10:
            yield by_event["response"] | {"id": f"{n:016x}"}


def grow(model: Path, count: int) -> None:
    start, prev = datetime(2026, 1, 1, tzinfo=UTC), "0" * 64
    for seq, record in enumerate(itertools.islice(records(model), count), start=1):
        time = (start + timedelta(milliseconds=seq)).isoformat()
        line = json.dumps(record | {"seq": seq, "time": time, "prev": prev}, separators=(",", ":"))
        prev = hashlib.sha256(line.encode()).hexdigest()
        print(line)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["crawl"]:
            crawl()
        case ["grow", model_path, size]:
            grow(Path(model_path), int(size))
        case _:
            sys.exit(__doc__)
