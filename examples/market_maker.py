"""Bids for both outcomes of a series' open window, never above their value by the underlying price.

    polybus run examples/market_maker.py
    polybus backtest examples/market_maker.py --param size=20

One share of Up and one of Down pay $1 together, so the bot earns the spread whenever both of its bids fill. It merges
those pairs back into cash. Its risk is the shares of one outcome that have no opposite, which `max_inventory` caps.
"""

from decimal import Decimal
from statistics import NormalDist

from polybus.client import Bid, Conversion, Fill, Payout, RequestError, Timer, Unavailable

VOLATILITY = 0.00008
"""Of the underlying in one second: about 45% a year."""


async def main(
    client,
    series="btc-updown-5m",
    size=Decimal(10),
    max_inventory=Decimal(30),
    merge_pairs=Decimal(50),
    stop_secs=15,
    account_name="maker",
):
    feed = await client.follow(series)
    account = await client.account(account_name)
    quoted = None

    async for event in feed.events(account, timer_secs=1):
        match event:
            case Timer():
                book = feed.current
                if quoted and quoted is not book:  # the next window has opened
                    await account.quote(quoted, [])
                quoted = book
                if book is None:
                    continue
                is_safe = book.live and book.seconds_left > stop_secs
                await account.quote(book, bids(feed, account, book, size, max_inventory) if is_safe else [])
                if account.pairs(book) >= merge_pairs:
                    await merge(account, book)
            case Fill():
                print(f"{event.slug}: bought {event.size} {event.outcome} at {event.price}")
            case Conversion(state="confirmed"):
                print(f"{event.slug}: {event.kind} brought {event.cash}")
            case Payout():
                print(f"{event.slug}: paid {event.payout} for {event.cost}; profit so far {account.realised}")


def bids(feed, account, book, size, max_inventory):
    """Join the best bid of each outcome, unless that is above its value or would pass the inventory."""
    values = chances(feed, book)
    if values is None:
        return []

    orders = []
    up, down = book.outcomes
    for outcome, other in [(up, down), (down, up)]:
        unpaired = account.position(outcome) - account.position(other)
        if outcome.best_bid is None or unpaired + size > max_inventory:
            continue
        value_on_tick = values[outcome.name] // book.tick_size * book.tick_size
        price = min(outcome.best_bid.price, value_on_tick)
        if price > 0:
            orders.append(Bid(outcome, price, size, post_only=True))
    return orders


def chances(feed, book):
    """The chance of each outcome. Without prices both are 1, which limits no bid. With stale prices there is none."""
    spot, twap = feed.price(book, "spot"), feed.price(book, "twap")
    if not (book.price_to_beat and spot and twap and spot.provider == twap.provider == "chainlink"):
        return {outcome.name: 1 for outcome in book.outcomes}
    if not (spot.live and twap.live):
        return None

    # The window resolves by an average over its last seconds. This share of that average is still to come.
    coming = min(book.seconds_left / twap.window_secs, 1)
    mean = coming * float(spot.value) + (1 - coming) * float(twap.value)
    # An average moves less than the price itself, as if there were less time left.
    effective_secs = book.seconds_left - twap.window_secs * (coming - coming**3 / 3)
    deviation = mean * VOLATILITY * (effective_secs + 1e-9) ** 0.5
    down = NormalDist(mean, deviation).cdf(float(book.price_to_beat))
    return {"Up": Decimal(1 - down), "Down": Decimal(down)}


async def merge(account, book):
    """Pairs that cannot be merged now lose nothing: they are paid when the window resolves."""
    try:
        await account.merge(book)
    except (RequestError, Unavailable) as refusal:
        print(f"{book.slug}: not merged: {refusal}")
