"""Takes the orders that the risk manager approves. This one prints them: put your own signing and sending in `place`.

python examples/own_executor.py [nats://127.0.0.1:4222] [sim]
"""

import asyncio
import sys
import time

from polybus.client import Gap, connect
from polybus.wire import subjects
from polybus.wire.orders import Approved


async def place(leg):
    print(f"BUY {leg.size} of {leg.token} at {leg.limit_price}, and cancel what does not fill", flush=True)


async def main(url="nats://127.0.0.1:4222", source="venue"):
    async with connect(url) as client:
        async for order in client.listen(subjects.order(), Approved):
            if isinstance(order, Gap):
                print("approvals may have been missed; `polybus ledger` lists them", flush=True)
            elif order.source != source:
                print(f"skipping {order.id}: its prices are from {order.source}", flush=True)
            elif time.time_ns() // 1000 >= order.expires_us:
                print(f"skipping {order.id}: it has expired", flush=True)
            else:
                # The venue matches each leg by itself. Unwinding those that filled is up to you.
                await asyncio.gather(*map(place, order.legs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
