"""Like spider.py, but prints the status, path and SHA-256 of each page, refused ones included."""

import hashlib
from typing import ClassVar
from urllib.parse import urlsplit

import spider
from scrapy.http import Response


class Digests(spider.Links):
    handle_httpstatus_list: ClassVar = [403]

    def show(self, response: Response) -> None:
        path, digest = urlsplit(response.url).path, hashlib.sha256(response.body).hexdigest()
        print(response.status, path, digest)
