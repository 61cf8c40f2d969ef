"""Like spider.py, but stores the pages in the Redis that `-a redis=URL` names."""

import spider
from redis import Redis
from scrapy.http import Response


class StoredLinks(spider.Links):
    redis: str

    def show(self, response: Response) -> None:
        with Redis.from_url(self.redis) as store:
            store.rpush("pages", response.body)
