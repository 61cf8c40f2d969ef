"""Prints the pages that a page links to: scrapy runspider spider.py -a url=URL."""

from collections.abc import AsyncIterator, Iterator

import scrapy
from scrapy.http import Response


class Links(scrapy.Spider):
    name = "links"
    url: str

    async def start(self) -> AsyncIterator[scrapy.Request]:
        yield scrapy.Request(self.url)

    def parse(self, response: Response) -> Iterator[scrapy.Request]:
        yield from response.follow_all(response.css("a::attr(href)").getall(), self.show)

    def show(self, response: Response) -> None:
        print(response.body.decode())
