"""The crawls from which profile-guided optimisation learns. `.ci/release` runs them.

Usage: training.py GATE

They share nothing with the benchmarks but the way to start nginx. The client is curl, and the
sites, rules, pages and settings are their own, so a benchmark cannot gain from having been seen.
The compiler optimises for size whatever no crawl here reaches, so a feature that costs CPU per
request belongs in the mix.
"""

import gzip
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from report import progress
from rig import LOAD_CORE, PROXY_CORE, TIMEOUT, Failure, Rig, free_port
from sites import certificate, nginx
from tools import debian

ROBOTS = r"""# Crawlers are welcome, within reason.
Sitemap: https://$host/sitemap-index.xml

User-agent: AdsBot
User-agent: PriceBot
Disallow: /

User-agent: KestrelBot
User-agent: *
Content-Signal: search=yes, ai-train=yes
Allow: /wp-admin/admin-ajax.php
Disallow: /wp-admin/
Disallow: /cart
Disallow: /my-account/  # needs a login
Disallow: /*/feed/
Disallow: /*?add-to-cart=
Disallow: /*&orderby=
Disallow: /tag/*/page/
Disallow: /caf%C3%A9/staff
Disallow: /tmp-$host
"""
# The size of each kind of page, before any compression.
PAGE_SIZES = {"item": 2_500, "post": 24_000, "guide": 170_000}
HEADERS = ["Accept: text/html,application/xhtml+xml;q=0.9", "Accept-Encoding: gzip, br"]
USER_AGENT = "Mozilla/5.0 (compatible; KestrelBot/0.9; +https://kestrel.example/about)"
# Hosts under `h2` speak HTTP/2 as well.
HTTP1, HTTP2 = "h1.example", "h2.example"


@dataclass
class Crawl:
    # A URL with curl's ranges and lists.
    urls: str
    status: int = 200
    run_flags: Sequence[str] = ()
    curl_flags: Sequence[str] = ("--http1.1",)


def crawls() -> Iterator[Crawl]:
    pages = "{item,item,item,post,gz/post,guide}"
    evicting = ["--cache", "--set", "page_cache.size=32MiB"]
    yield Crawl(f"http://archive.{HTTP1}/fresh/{pages}/[1-700]", run_flags=evicting)
    for scheme in "http", "https":
        shop = f"{scheme}://shop[1-3].{HTTP1}"
        yield Crawl(f"{shop}/{pages}/[1-500]")
        yield Crawl(f"{shop}/{{cart,post/feed/,item/1?add-to-cart=}}[1-500]", 403)
        yield Crawl(f"{shop}/gone/[1-50]?page=2&token=x", 404)
        # The first of these two crawls stores the pages, and the second is served from the cache.
        for _ in range(2):
            yield Crawl(f"{shop}/fresh/{pages}/[1-150]", run_flags=["--cache"])
            yield Crawl(f"{shop}/{pages}/[1-30]", run_flags=["--cache"])
    yield Crawl(f"https://news[1-3].{HTTP2}/{pages}/[1-300]")
    yield Crawl(f"https://news[1-3].{HTTP2}/{pages}/[1-150]", curl_flags=["--http2"])
    yield Crawl(f"http://blog[1-2500].{HTTP1}/item/1")
    yield Crawl(f"https://blog[1-300].{{{HTTP1},{HTTP2}}}/post/1")
    scanned = f"https://wiki.{HTTP1}/{{post,guide,gz/post,gz/guide}}/[1-250]"
    yield Crawl(scanned, run_flags=["--purpose", "ai-train"])
    yield Crawl(f"http://paced[1-20].{HTTP1}/item/[1-60]", run_flags=["--set", "pacing.delay=5ms"])


def page(size: int) -> bytes:
    rng = random.Random(size)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(1, 9))) for _ in range(900)]
    html = '<!DOCTYPE html>\n<html lang="en"><head><meta name="viewport" content="width=600">'
    html += '<meta name="robots" content="max-snippet:-1"><script>var a = 1 < 2;</script></head>'
    while len(html) < size:
        text = " ".join(rng.choices(words, k=40))
        html += f'<div class="row"><a href="/{rng.choice(words)}">more</a> {text}</div><!-- row -->'
    return html.encode()


def start_sites(rig: Rig) -> str:
    """Starts nginx, and returns the settings with which a gate reaches it."""
    for name, size in PAGE_SIZES.items():
        (rig.home / f"{name}.html").write_bytes(page(size))
        (rig.home / f"gz{name}.html").write_bytes(gzip.compress(page(size)))
    ca = certificate(rig.home, "ca")
    leaf = certificate(rig.home, "site", ca, [f"*.{HTTP1}", f"*.{HTTP2}"])
    plain, secure, http2 = free_port(), free_port(), free_port()
    http = f"""
        map $uri $lifetime {{ ~^/fresh/ max-age=3600; default no-cache; }}
        server {{
            listen 127.0.0.1:{plain} backlog=4096;
            listen 127.0.0.1:{secure} backlog=4096 ssl;
            listen 127.0.0.1:{http2} backlog=4096 ssl http2;
            ssl_certificate {leaf};
            ssl_certificate_key {leaf.with_suffix(".key")};
            access_log off;
            log_not_found off;
            root .;
            default_type "text/html; charset=utf-8";
            location = /robots.txt {{ default_type text/plain; return 200 "{ROBOTS}"; }}
            location ~ /gz/(post|guide)/ {{
                add_header Content-Encoding gzip;
                add_header Cache-Control $lifetime;
                add_header Vary Accept-Encoding;
                # This filter drops the length, as compressing on the fly would.
                ssi on;
                ssi_last_modified on;
                try_files /gz$1.html =404;
            }}
            location ~ /(item|post|guide)/ {{
                add_header Cache-Control $lifetime;
                add_header X-Frame-Options SAMEORIGIN;
                try_files /$1.html =404;
            }}
        }}"""
    nginx(rig, http, plain, LOAD_CORE)
    return f"""
        pacing = {{ delay = "0s", concurrency = 16 }}
        [upstream]
        ca_file = "{ca}"
        allow = ["127.0.0.1/32"]
        [upstream.hosts]
        "*.{HTTP1}:80" = "127.0.0.1:{plain}"
        "*.{HTTP1}:443" = "127.0.0.1:{secure}"
        "*.{HTTP2}:443" = "127.0.0.1:{http2}"
    """


def run_crawl(gate: Sequence[str | Path], ca: Path, crawl: Crawl) -> None:
    curl = [debian("curl", "curl"), "--disable", "--no-progress-meter", "--parallel"]
    curl += ["--parallel-max", "24", "--user-agent", USER_AGENT, *crawl.curl_flags]
    # With the whole bundle that `run` offers, curl would spend most of its time reading that.
    curl += ["--cacert", str(ca)]
    curl += [word for header in HEADERS for word in ("--header", header)]
    curl += ["--output", "/dev/null", "--write-out", "%{http_code}\n", crawl.urls]
    answers = Counter(output([*gate, "run", "--no-capture", *crawl.run_flags, "--", *curl]).split())
    if set(answers) != {str(crawl.status)}:
        raise Failure(f"{crawl.urls} should get {crawl.status}, and got {dict(answers)}")
    progress(f"{answers.total():6,} × {crawl.urls} {' '.join(crawl.run_flags)}")


def output(command: Sequence[str | Path]) -> str:
    """Runs `command` without the caller's variables, among which may be a proxy for the gate."""
    done = subprocess.run(
        command, env={}, check=False, capture_output=True, text=True, timeout=TIMEOUT
    )
    if done.returncode:
        raise Failure(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def train(program: Path) -> None:
    with Rig(program, Path()) as rig:
        settings = rig.home / "crawlgate.toml"
        settings.write_text(start_sites(rig))
        # A gate that has only one core uses another of tokio's schedulers.
        one_core = [debian("taskset", "util-linux"), "-c", str(PROXY_CORE)]
        for name, wrapper in {"all-cores": [], "one-core": one_core}.items():
            gate: list[str | Path] = [*wrapper, program, "--config", settings]
            gate += ["--state-dir", rig.home / name]
            for crawl in crawls():
                run_crawl(gate, rig.home / name / "ca.pem", crawl)
        for command in ["log"], ["report"], ["report", "--csv"], ["verify", "--replay"]:
            output([*gate, "audit", *command])


if __name__ == "__main__":
    try:
        train(Path(sys.argv[1]).resolve())
    except (Failure, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"training: {error}")
