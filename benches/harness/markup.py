"""Generated HTML pages."""

import json
import random
import string
from collections.abc import Callable

from report import KIB

HEAD_SIZE, PAGE_SIZE = 10 * KIB, 100 * KIB


class Writer:
    """Markup that compresses about as well as an article does, and is the same in every run."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        lengths = self.random.choices(range(2, 10), k=3000)
        self.vocabulary = ["".join(self.random.sample(string.ascii_lowercase, n)) for n in lengths]
        self.weights = [1 / rank for rank, _ in enumerate(lengths, 1)]

    def words(self, count: int, between: str = " ") -> str:
        return between.join(self.random.choices(self.vocabulary, self.weights, k=count))

    def url(self) -> str:
        return f"https://news.test/{self.words(2, '/')}/{self.words(4, '-')}"

    def head_part(self) -> str:
        data = json.dumps({self.words(1): self.words(6) for _ in range(8)})
        rules = "".join(f".{self.words(2, '-')}>a{{margin:{n}px;color:#{n}a{n}}}" for n in range(9))
        return f"""
            <meta name="{self.words(1)}" content="{self.words(14)} &amp; {self.words(3)}">
            <meta property="og:{self.words(1)}" content="{self.url()}">
            <meta name="twitter:{self.words(1)}" content="{self.words(8)}">
            <link rel="preload" as="font" type="font/woff2" href="{self.url()}.woff2" crossorigin>
            <link rel="stylesheet" href="{self.url()}.css">
            <script defer src="{self.url()}.js"></script>
            <script type="application/ld+json">{data}</script>
            <style>{rules}</style>""".replace(" " * 12, "")

    def page(self, size: Callable[[bytes], int], robots: str) -> bytes:
        """Its robots tag is the last of the head."""
        page = f"<!doctype html><html><head><meta charset=utf-8><title>{self.words(9)}</title>"
        while len(page) < HEAD_SIZE:
            page += self.head_part()
        page += f'<meta name="robots" content="{robots}"></head><body>'
        while size(page.encode()) < PAGE_SIZE:
            page += f'<p>{self.words(200)} <a href="{self.url()}">{self.words(3)}</a></p>\n'
        return page.encode()
