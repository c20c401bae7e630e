"""What the trading engine costs as orders pile up, in one process and on a virtual clock.

    python -m benchmarks.ledger

It fails if placing or cancelling an order costs over twice as much with 2,400 orders open as with 10, if a step of
`halt` takes over 50 ms, or if memory grows with the number of orders that have ended.
"""

import gc
import statistics
import sys
import time
from decimal import Decimal

import psutil

from tests.support.arbitrage import START_US, View
from tests.support.trading import Harness

ACCOUNTS = [f"ladder-{number}" for number in range(5)]
LIMITS = {"max_event_cost": 10**6, "max_total_cost": 10**6, "max_daily_loss": 10**6}
ROUNDS, ORDERS_PER_ROUND = 15, 100


def ladders(orders: int) -> tuple[Harness, View]:
    """All in one market, which is the dearest case, and each account's at prices of its own."""
    view = View(1, yes={"0.51": "100"}, no={"0.51": "100"}, tick_size="0.001")
    paper = Harness(view, **LIMITS)
    for account in ACCOUNTS:
        paper.open(account)
        for rung in range(orders // len(ACCOUNTS)):
            paper.place(view, "BUY", "5", Decimal(rung + 1) / 1000, account=account)
    paper.wait()
    return paper, view


def one_round(paper: Harness, view: View) -> tuple[float, float]:
    """Microseconds until an order rests, and until it is cancelled, with its journal entries encoded."""
    placing = cancelling = 0.0
    for _ in range(ORDERS_PER_ROUND):
        began = time.process_time()
        order = paper.place(view, "BUY", "5", "0.25", account=ACCOUNTS[0])
        paper.wait()
        rested = time.process_time()
        paper.cancel(order)
        paper.wait()
        placing, cancelling = placing + rested - began, cancelling + time.process_time() - rested
        assert paper.order(order).state == "cancelled"
    return placing / ORDERS_PER_ROUND * 1e6, cancelling / ORDERS_PER_ROUND * 1e6


def compare_costs() -> bool:
    few, many = ladders(10), ladders(2400)
    rounds = [(one_round(*few), one_round(*many)) for _ in range(ROUNDS)]
    ratios = []
    for index, name in enumerate(("placing", "cancelling")):
        with_few, with_many = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        ratios.append(with_many / with_few)
        print(f"{name}: {with_few:.0f} µs with 10 orders open, {with_many:.0f} µs with 2,400: {ratios[-1]:.2f} times")
    return max(ratios) <= 2


def time_a_halt() -> bool:
    paper, view = ladders(2400)
    advance, steps = paper.system.advance, []

    def timed(step: object) -> None:
        began = time.process_time()
        step()
        steps.append(time.process_time() - began)

    timed(lambda: paper.system.paper_executor.observe(view.record.market, view))
    print(f"a change of the book with 2,400 orders in it: {steps.pop() * 1000:.0f} ms")
    gc.collect()
    gc.freeze()  # as the services do
    paper.system.advance = lambda: timed(advance)
    paper.system.halt("benchmark")
    paper.wait()
    assert not paper.ledgers.snapshot.paper.open
    print(f"halt with 2,400 orders: {sum(steps) * 1000:.0f} ms in all, the longest step {max(steps) * 1000:.0f} ms")
    return max(steps) <= 0.05


def measure_memory() -> bool:
    paper, view = ladders(10)
    fields = {"account": ACCOUNTS[0], "time_in_force": "GTD", "expires_ms": START_US // 1000 + 10**9}

    def megabytes_after(orders: int) -> float:
        for _ in range(orders):
            paper.cancel(paper.place(view, "BUY", "5", "0.25", **fields))
            paper.wait(500)
            paper.entries.clear()
            paper.updates.clear()
        return psutil.Process().memory_info().rss / 2**20

    before, after = megabytes_after(10_000), megabytes_after(100_000)
    print(f"100,000 more GTD orders, each cancelled: memory grew by {after - before:.1f} MB")
    return after - before < 5


if __name__ == "__main__":
    sys.exit(not all([measure_memory(), compare_costs(), time_a_halt()]))
