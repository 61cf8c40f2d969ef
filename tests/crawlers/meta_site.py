"""Writes a site of open and reserved pages in every encoding: meta_site.py FOLDER.

The files are named CODING/CHARSET/KIND. Beside them, `expected` has a line for each, with its path
and the SHA-256 of its content.
"""

import gzip
import hashlib
import sys
import zlib
from pathlib import Path

import brotli
from backports import zstd

CODINGS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstd.compress,
}
# Python writes a byte-order mark for utf-16 alone.
CHARSETS = ["utf-8", "utf-16", "utf-16be"]
TAGS = {
    "noai": '<meta name="robots" content="noindex, noai">',
    "tdm": "<META CONTENT=1 NAME=tdm-reservation>",
    "open": '<!-- <meta name="robots" content="noai"> --><meta name="robots" content="noindex">',
}
# A browser follows no links by itself. It lists what it gets as digest_spider.py does.
SCRIPT = """<script>(async () => {
    for (const {pathname} of [...document.links]) {
        const response = await fetch(pathname);
        const hash = await crypto.subtle.digest('SHA-256', await response.arrayBuffer());
        const hex = [...new Uint8Array(hash)].map(it => it.toString(16).padStart(2, '0')).join('');
        document.body.append(`\\n${response.status} ${pathname} ${hex}\\n`);
    }
})()</script>"""

root, expected = Path(sys.argv[1]), {}
for coding, compress in CODINGS.items():
    for charset in CHARSETS:
        (root / coding / charset).mkdir(parents=True)
        for kind, tag in TAGS.items():
            path = f"{coding}/{charset}/{kind}"
            links = "".join(f"<link rel=next href=/{n}>" for n in range(500))
            page = f"<head><title>é {path}</title>{links}{tag}</head><body>{links}".encode(charset)
            (root / path).write_bytes(compress(page))
            expected[path] = hashlib.sha256(page).hexdigest()
(root / "expected").write_text("".join(f"/{path} {it}\n" for path, it in expected.items()))
index = "".join(f'<a href="/{path}"></a>' for path in expected)
(root / "index.html").write_text(f"<body>{index}{SCRIPT}")
