"""Prints each page of a list of URLs: scrapy runspider list_spider.py -a urls=FILE."""

from collections.abc import AsyncIterator
from pathlib import Path

import scrapy
from scrapy.http import Response


class Listed(scrapy.Spider):
    name = "listed"
    urls: str

    async def start(self) -> AsyncIterator[scrapy.Request]:
        for url in Path(self.urls).read_text().split():
            yield scrapy.Request(url)

    def parse(self, response: Response) -> None:
        print(response.text, flush=True)
