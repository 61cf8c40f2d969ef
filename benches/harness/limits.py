"""How well the gate learns the limit of nginx's `limit_req`."""

import http.client
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

from report import Goals, number, progress, say, table
from rig import LOAD_CORE, PROXY_CORE, Rig, Server, free_port
from sites import gate_version, nginx

NAMES = ["limits"]
PAGES = 300
GOAL_REFUSED_PERCENT = 3
GOAL_TIME_RATIO = 1.25


@dataclass
class Limit:
    per_minute: int
    burst: int
    status: int

    @property
    def host(self) -> str:
        """The default delay is slow enough for a faster limit, so such a site gets no delay."""
        kind = "slow" if self.per_minute < 60 else "fast"
        return f"{kind}-{self.per_minute}-{self.burst}-{self.status}.test"

    @property
    def least_seconds(self) -> float:
        """The fetch of robots.txt counts against the limit too."""
        return (PAGES - self.burst) * 60 / self.per_minute


LIMITS = [
    Limit(rate, burst, status)
    for rate in [30, 45, 120, 300, 600]
    for burst in [0, 5, 20]
    for status in [429, 503]
]


def run(rig: Rig, _: Namespace) -> None:
    say("## Rate limits")
    say(f"{gate_version(rig)}. {PAGES} pages from each site, one at a time, with no retry logic.")
    port = start_sites(rig)
    gate = start_gate(rig, port)
    progress("The crawls run side by side, and the slowest takes about 12 minutes.")
    with ThreadPoolExecutor(len(LIMITS)) as pool:
        crawls = list(pool.map(lambda limit: crawl(gate, limit), LIMITS))

    answers = (rig.home / "answers").read_text().splitlines()
    refused = [answers.count(f"{limit.host} {limit.status}") for limit in LIMITS]
    ratios = [took / limit.least_seconds for limit, (took, _) in zip(LIMITS, crawls, strict=True)]
    rows = [
        [*map(str, [*astuple(limit), count, lost]), number(ratio)]
        for limit, count, (_, lost), ratio in zip(LIMITS, refused, crawls, ratios, strict=True)
    ]
    head = ["requests a minute", "burst", "status", "refused", "lost", "time ÷ the least possible"]
    table("Crawls", head, rows)
    goals = Goals()
    goals.add("most refused, % of pages", max(refused) / PAGES * 100, GOAL_REFUSED_PERCENT)
    goals.add("longest time ÷ the least possible", max(ratios), GOAL_TIME_RATIO)
    goals.add("pages lost", sum(lost for _, lost in crawls), 0)
    goals.print()


def start_sites(rig: Rig) -> int:
    port = free_port()
    (rig.home / "page").write_text("page")
    settings = 'log_format answer "$host $status"; access_log answers answer;'
    for index, limit in enumerate(LIMITS):
        burst = f"burst={limit.burst} nodelay" if limit.burst else ""
        settings += f"""
            limit_req_zone $host zone=z{index}:1m rate={limit.per_minute}r/m;
            server {{
                listen 127.0.0.1:{port};
                server_name {limit.host};
                limit_req zone=z{index} {burst};
                limit_req_status {limit.status};
                root .;
                location = /robots.txt {{ }}
                location / {{ try_files /page =404; }}
            }}"""
    return nginx(rig, settings, port, LOAD_CORE).port


def start_gate(rig: Rig, sites_port: int) -> Server:
    port = free_port()
    fast = [limit.host for limit in LIMITS if limit.host.startswith("fast")]
    (rig.home / "crawlgate.toml").write_text(f"""
        listen = "127.0.0.1:{port}"
        state_dir = "state"
        site = [{{ hosts = {fast}, delay = "0s" }}]
        upstream.allow = ["127.0.0.1/32"]
        upstream.hosts = {{ "*.test:80" = "127.0.0.1:{sites_port}" }}
    """)
    return rig.start([rig.gate, "serve", "--config", "crawlgate.toml"], port, PROXY_CORE)


def crawl(gate: Server, limit: Limit) -> tuple[float, int]:
    """The seconds that the crawl took, and the number of pages that it did not get."""
    connection = http.client.HTTPConnection("127.0.0.1", gate.port, timeout=120)
    start, lost = time.monotonic(), 0
    for page in range(PAGES):
        connection.request("GET", f"http://{limit.host}/{page}")
        lost += connection.getresponse().read() != b"page"
    connection.close()
    return time.monotonic() - start, lost
