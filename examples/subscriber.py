"""Exact books through the client library: `python examples/subscriber.py [SLUG, URL OR SERIES]`."""

import asyncio
import sys

from polybus.client import connect


async def main(name: str) -> None:
    async with connect() as client:  # $POLYBUS_NATS_URL, else the local NATS
        feed = await client.follow(name)
        async for book in feed.books():
            if not feed.is_current(book):  # a series' ended or next window
                continue
            first = book[0]
            if book.live:
                print(book.source, book.slug, first.name, "mid", first.midpoint, "shares", *first.total_size(5))
            else:
                print(book.source, book.slug, "is", book.status)


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "btc-updown-5m"))
