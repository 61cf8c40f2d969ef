"""Prints the text of a page, with Playwright: browse.py BROWSER URL."""

import shutil
import sys

from playwright.sync_api import sync_playwright


def main(program: str, url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(program))
        page = browser.new_page()
        page.goto(url, timeout=300_000)
        print(page.inner_text("body"))
        browser.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
