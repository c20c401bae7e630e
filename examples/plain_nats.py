"""One market's books with nats-py alone: `python examples/plain_nats.py SLUG`.

This is the whole join procedure of docs/reference/messages.md, to be carried over to another language.
"""

import asyncio
import json
import os
import sys
import time
from decimal import Decimal

import nats

HEARTBEAT_SECS = 5


async def ask(nc, subject, body=None):
    payload = json.dumps(body).encode() if body else b""
    response = await nc.request(subject, payload, timeout=5)
    reply = json.loads(response.data)
    if "error" in reply:
        raise LookupError(reply["error"])
    return reply


def apply(books, message):
    if message["type"] == "snapshot":
        books.clear()
    for levels in message.get("books", ()):
        book = books.setdefault(levels["token"], {"bids": {}, "asks": {}})
        for side in ("bids", "asks"):
            for price, size in levels[side]:
                if size == "0":
                    book[side].pop(Decimal(price), None)
                else:
                    book[side][Decimal(price)] = Decimal(size)


async def states(nc, subscription, market):
    """Yields each message with the books after it, and ends at a gap. Silence raises TimeoutError.

    Messages of a smaller epoch count as silence. The next call then accepts that epoch, which a cluster has after it
    restarts with an earlier clock.
    """
    books = {}
    last = await ask(nc, f"pm.v1.get.book.{market}")
    apply(books, last)
    deadline = time.monotonic() + HEARTBEAT_SECS
    yield last, books
    while True:
        received = await subscription.next_msg(deadline - time.monotonic())
        message = json.loads(received.data)
        if message["type"] not in ("snapshot", "update", "status"):
            continue
        if message["source"] != last["source"]:
            sys.exit(f"stale: the source is now {message['source']}")
        position, held = (message["epoch"], message["seq"]), (last["epoch"], last["seq"])
        if position < held or (position == held and message["type"] != "status"):
            continue  # the snapshot already has it, or it is of a smaller epoch
        # An update takes the next number, and a status repeats the last one.
        next_seq = last["seq"] + 1 if message["type"] == "update" else last["seq"]
        if message["type"] != "snapshot" and position != (last["epoch"], next_seq):
            return
        apply(books, message)
        last = message
        deadline = time.monotonic() + HEARTBEAT_SECS
        yield message, books


async def main(name):
    nc = await nats.connect(os.environ.get("POLYBUS_NATS_URL", "nats://127.0.0.1:4222"), max_reconnect_attempts=-1)
    record = await ask(nc, "pm.v1.get.market", {"market": name})
    if record["type"] != "market":
        sys.exit(f"{name} names a whole {record['type']}, and this example takes one market")
    market, token = record["market"], record["outcomes"][0]["token"]
    subscription = await nc.subscribe(f"pm.v1.book.*.{market}")  # before the snapshot, so that nothing falls between
    while True:
        try:
            async for message, books in states(nc, subscription, market):
                book = books.get(token, {"bids": {}, "asks": {}})
                best = max(book["bids"], default=None), min(book["asks"], default=None)
                print(message["source"], message["status"], message["seq"], *best)
        except (LookupError, nats.errors.Error) as error:
            print("stale:", error)
            await asyncio.sleep(1)
        else:
            print("stale: a message was missed")


asyncio.run(main(sys.argv[1]))
