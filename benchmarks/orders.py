"""From a bot's request to its order's arrival at the simulated venue, through real processes and the real SDK.

    python -m benchmarks.orders

The time includes NATS, the checks, signing, and Redis syncing the journal to the disk of --folder. It leaves out
the network to a real venue, and each market's first order, which also fetches the market's rules.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import nats

from polybus.runtime.cluster import membership
from polybus.wire import accounts
from polybus.wire.accounts import AccountReport, Cancelling, CancelOrders, OpenAccount, Order, PlaceOrder
from tests.live.cluster import LiveCluster
from tests.support.waiting import until

BURST = 45
VALUES = {"sim.markets": 3, "sim.rate": 20, "sim.series": [], "live.reconcile_secs": 15}


async def measure(cluster: LiveCluster, count: int) -> None:
    async with cluster.bot() as client:
        await cluster.ready(client)
        market = (await cluster.sim("markets"))[0]
        await (await client.follow(market["slug"])).book(market["slug"], timeout=60)
        await client.request(accounts.OPEN_ACCOUNT, OpenAccount(account="maker", cancel_after_secs=None), AccountReport)
        asked: dict[str, float] = {}
        orders: dict[str, PlaceOrder] = {}

        async def place(name: str) -> None:
            where = {"market": market["market"], "token": market["tokens"][0]}
            orders[name] = PlaceOrder(
                account="maker", client_id=name, side="BUY", price=Decimal("0.01"), size=Decimal(5), **where
            )
            asked[name] = time.time() * 1000
            await client.request(accounts.PLACE, orders[name], Order)

        async def cancel_all() -> None:
            await client.request(accounts.CANCEL, CancelOrders(account="maker"), Cancelling)

        async def arrivals(names: list[str]) -> list[float]:
            received = {order["id"]: order["received_ms"] for order in (await cluster.at_venue())["orders"]}
            ids = {name: (await client.request(accounts.PLACE, orders[name], Order)).venue_id for name in names}
            return sorted(received[ids[name]] - asked[name] for name in names if ids[name] in received)

        for number in range(-10, count):
            await place(str(number))
            await asyncio.sleep(0.04)
            await cancel_all()
            await asyncio.sleep(0.02)
        single = await arrivals([str(number) for number in range(count)])
        print(f"request to venue, {len(single)} of {count} orders:", end=" ")
        print(f"median {statistics.median(single):.2f} ms, p99 {single[int(0.99 * len(single))]:.2f} ms")

        beats: list[float] = []

        async def heard(message: object) -> None:
            beats.append(time.monotonic() * 1000)

        async def longest_gap(work: object) -> float:
            await until(lambda: beats)
            del beats[:-1]
            await asyncio.gather(work, asyncio.sleep(2))
            return max(later - earlier for earlier, later in pairwise(beats))

        async def burst() -> None:
            await asyncio.gather(*(place(f"burst-{number}") for number in range(BURST)))

        listener = await nats.connect(cluster.nats.url, user="polybus", password=cluster.passwords["polybus"])
        await listener.subscribe(f"{membership.SUBJECT}.trader", cb=heard)
        idle, busy = await longest_gap(asyncio.sleep(0)), await longest_gap(burst())
        together = await arrivals([f"burst-{number}" for number in range(BURST)])
        print(f"{len(together)} of {BURST} orders at once: the last arrived after {together[-1]:.0f} ms")
        print(f"longest time between the trader's heartbeats: {idle:.0f} ms idle, {busy:.0f} ms during those")
        await listener.close()


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.orders", description=__doc__)
    parser.add_argument("--orders", type=int, default=300)
    parser.add_argument("--folder", help="where Redis keeps the journal; by default a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, LiveCluster(Path(folder), VALUES) as cluster:
        cluster.start_all()
        asyncio.run(measure(cluster, args.orders))


if __name__ == "__main__":
    main()
