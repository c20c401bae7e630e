"""Bids for both outcomes of a series' open window, never above their value by the underlying price.

polybus run examples/market_maker.py
polybus backtest examples/market_maker.py --param size=20
"""

from decimal import Decimal
from statistics import NormalDist

from polybus.client import Fill, Payout, RequestError, Timer

VOLATILITY = 0.00008  # of the underlying in one second: about 45% a year


async def main(client, series="btc-updown-5m", size=Decimal(10), max_inventory=Decimal(30), stop_secs=15):
    feed = await client.follow(series)
    account = await client.account("maker")
    async for event in feed.events(account, timer_secs=1):
        match event:
            case Timer():
                book = feed.current
                if book and book.live and book.seconds_left > stop_secs and (most := values(feed, book)):
                    await quote(account, book, most, size, max_inventory)
                elif account.open_orders():
                    await account.cancel_all()
            case Fill():
                print(f"{event.slug}: bought {event.size} {event.outcome} at {event.price}")
            case Payout():
                print(f"{event.slug}: paid {event.payout} for {event.cost}; profit so far {account.realised}")


def values(feed, book):
    """The chance of each outcome. Without prices it sets no limit, and with stale ones it is None."""
    spot, twap = feed.price(book, "spot"), feed.price(book, "twap")
    if not (book.price_to_beat and spot and twap and spot.provider == twap.provider == "chainlink"):
        return {outcome.name: 1 for outcome in book.outcomes}
    if not (spot.live and twap.live):
        return None
    left, coming = book.seconds_left, min(book.seconds_left / twap.window_secs, 1)  # its share of the final average
    mean = coming * float(spot.value) + (1 - coming) * float(twap.value)
    deviation = mean * VOLATILITY * (left - twap.window_secs * (coming - coming**3 / 3) + 1e-9) ** 0.5
    down = NormalDist(mean, deviation).cdf(float(book.price_to_beat))
    return {"Up": Decimal(1 - down), "Down": Decimal(down)}


async def quote(account, book, most, size, max_inventory):
    for outcome, other in (book.outcomes, reversed(book.outcomes)):
        price = None
        if outcome.best_bid and account.position(outcome) - account.position(other) + size <= max_inventory:
            price = min(outcome.best_bid.price, most[outcome.name] // book.tick_size * book.tick_size)
        for order in (orders := account.open_orders(outcome)):
            if order.price != price:
                await account.cancel(order)
        if price and not orders:
            try:
                await account.buy(outcome, size=size, price=price, post_only=True)
            except RequestError as refusal:
                print(f"{book.slug}: {refusal.code}: {refusal}")
