"""Prints the pages that a page links to, with the library named: crawl.py LIBRARY URL."""

import asyncio
import re
import sys
import urllib.error
import urllib.parse
import urllib.request


def with_urllib(url: str) -> str:
    try:
        with urllib.request.urlopen(url) as response:
            return str(response.read(), "utf-8")
    except urllib.error.HTTPError as refusal:
        return str(refusal.read(), "utf-8")


def with_urllib3(url: str) -> str:
    import urllib3

    return str(urllib3.request("GET", url, timeout=300).data, "utf-8")


def with_requests(url: str) -> str:
    import requests

    return requests.get(url, timeout=300).text


def with_httpx(url: str) -> str:
    import httpx

    return httpx.get(url, timeout=300).text


def with_aiohttp(url: str) -> str:
    import aiohttp

    async def get() -> str:
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            return await response.text()

    return asyncio.run(get())


def with_trafilatura(url: str) -> str:
    import trafilatura

    return trafilatura.fetch_url(url) or ""


def main(library: str, start: str) -> None:
    get = {
        "urllib": with_urllib,
        "urllib3": with_urllib3,
        "requests": with_requests,
        "httpx": with_httpx,
        "aiohttp": with_aiohttp,
        "trafilatura": with_trafilatura,
    }[library]
    for link in re.findall(r'<a href="([^"]+)"', get(start)):
        print(get(urllib.parse.urljoin(start, link)))


if __name__ == "__main__":
    main(*sys.argv[1:])
