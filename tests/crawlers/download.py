"""Prints pages, and gives up after 7 s of silence: download.py LIBRARY URL..."""

import asyncio
import sys
import urllib.request

TIMEOUT = 7


def with_urllib(url: str) -> str:
    with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
        return str(response.read(), "utf-8")


def with_requests(url: str) -> str:
    import requests

    return requests.get(url, timeout=TIMEOUT).text


def with_httpx(url: str) -> str:
    import httpx

    return httpx.get(url, timeout=TIMEOUT).text


def with_aiohttp(url: str) -> str:
    import aiohttp

    async def get() -> str:
        timeout = aiohttp.ClientTimeout(sock_read=TIMEOUT)
        session = aiohttp.ClientSession(trust_env=True, timeout=timeout)
        async with session, session.get(url) as response:
            return await response.text()

    return asyncio.run(get())


def main(library: str, *urls: str) -> None:
    get = {
        "urllib": with_urllib,
        "requests": with_requests,
        "httpx": with_httpx,
        "aiohttp": with_aiohttp,
    }[library]
    for url in urls:
        print(get(url))


if __name__ == "__main__":
    main(*sys.argv[1:])
