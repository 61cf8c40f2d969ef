"""Prints a site's pages, with one of LangChain's loaders: load.py web|recursive|sitemap URL."""

import sys

from langchain_community.document_loaders import RecursiveUrlLoader, SitemapLoader, WebBaseLoader


def main(kind: str, site: str) -> None:
    pages = [f"{site}{folder}/{number}" for folder in ("open", "private") for number in (1, 2, 3)]
    loader = {
        "web": lambda: WebBaseLoader(pages),
        "recursive": lambda: RecursiveUrlLoader(site, timeout=300, check_response_status=True),
        "sitemap": lambda: SitemapLoader(f"{site}sitemap.xml"),
    }[kind]()
    for document in loader.load():
        print(document.page_content)


if __name__ == "__main__":
    main(*sys.argv[1:])
