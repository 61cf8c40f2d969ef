"""Prints pages as a plain script would, under a name of its own: named.py LIBRARY URL...

It has httpx's default time-out of 5 s, and asks for nothing twice.
"""

import sys

HEADERS = {"User-Agent": "OtterBot/2.0 (+https://otter.test/bot)"}


def main(library: str, *urls: str) -> None:
    if library == "requests":
        import requests

        with requests.Session() as session:
            for url in urls:
                print(session.get(url, headers=HEADERS, timeout=5).text)
    else:
        import httpx

        with httpx.Client(headers=HEADERS) as client:
            for url in urls:
                print(client.get(url).text)


if __name__ == "__main__":
    main(*sys.argv[1:])
