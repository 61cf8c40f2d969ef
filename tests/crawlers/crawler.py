"""Prints the pages that a page links to, with crawlee: crawler.py URL."""

import asyncio
import re
import sys
import urllib.parse

from crawlee.crawlers import HttpCrawler, HttpCrawlingContext


async def main(start: str) -> None:
    # crawlee takes a 403 for a ban, and would ask again in ten other sessions.
    crawler = HttpCrawler(use_session_pool=False, retry_on_blocked=False)

    @crawler.router.default_handler
    async def show(context: HttpCrawlingContext) -> None:
        page = str(await context.http_response.read(), "utf-8")
        print(page)
        links = re.findall(r'<a href="([^"]+)"', page)
        await context.add_requests([urllib.parse.urljoin(start, link) for link in links])

    await crawler.run([start])


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
